"""Keeps a channel's progress messages up to date, by reading their runs and editing them in place.

These edits are not stored. Like previews, they are made only when no stored message waits and the
platform's rate allows. A message whose run waits for a person costs nothing: it is looked at again
when its chat gets another message, such as the decided card, or when its run is resumed.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sayso.channels.outbound.writer import MessageWriter
from sayso.channels.port import Undeliverable
from sayso.runtime.chats import progress_messages
from sayso.runtime.core import clock
from sayso.runtime.core.i18n import use_language
from sayso.runtime.core.records import OutboxMessage
from sayso.runtime.core.safe_text import disarm_fake_cards
from sayso.runtime.core.values import Address
from sayso.runtime.engine import Engine
from sayso.runtime.runs import progress, progress_text
from sayso.runtime.runs.progress_text import Progress

MIN_SECONDS = 2  # The least time between two edits of a message.
PREVIEW_FACTOR = 1.5  # A message is also edited this many times more slowly than a preview.
# If only the time has changed: up to which elapsed time the message is edited how often.
TICK_SECONDS = ((30, 3), (300, 10), (math.inf, 30))


@dataclass(slots=True)
class _Watched:
    slot: str
    is_active: bool = True  # False while its run waits for a person.
    due_at: float = 0  # When its run is read next.
    edited_at: float = 0
    shown: Progress | None = None


class ProgressEditor:
    def __init__(
        self, engine: Engine, channel: str, writer: MessageWriter, may_edit: Callable[[int], bool]
    ) -> None:
        """`may_edit` takes one edit from the channel's allowance, if so many others then remain."""
        self._engine, self._channel = engine, channel
        self._writer, self._may_edit = writer, may_edit
        self._chats: dict[str, dict[str, _Watched]] = {}  # By address key, and then by run id.

    async def load(self) -> list[Address]:
        """Take over the messages that an earlier start or another node left. Return their chats."""
        rows = await self._engine.read(partial(progress_messages.standing, channel=self._channel))
        for row in rows:
            self._watch(row, _Watched(row.slot))
        return [row.address for row in rows]

    def delivered(self, message: OutboxMessage, preview_seconds: float) -> None:
        """Start to watch a progress message that has been sent, or forget one that was closed."""
        if progress.is_open_message(message):
            now = time.monotonic()
            due_at = now + _pause(preview_seconds)
            self._watch(message, _Watched(message.slot, due_at=due_at, edited_at=now))
        elif watched := self._chats.get(message.lane):
            run_id = progress_messages.run_id_of(message)
            if run_id in watched and watched[run_id].slot == message.slot:
                self._forget(message.address, run_id)

    def has_message(self, address: Address, run_id: str) -> bool:
        return run_id in self._chats.get(address.key, ())

    def is_active(self, address: Address) -> bool:
        return any(watched.is_active for watched in self._chats.get(address.key, {}).values())

    def wake(self, address: Address) -> None:
        """Look at a chat's messages again, since their runs may have stopped waiting."""
        for watched in self._chats.get(address.key, {}).values():
            watched.is_active = True

    async def update(self, address: Address, preview_seconds: float) -> bool:
        """Edit at most one of a chat's messages that is due. Return whether one was edited."""
        in_chat = self._chats.get(address.key, {})
        for run_id, watched in sorted(in_chat.items(), key=lambda item: item[1].edited_at):
            if not (watched.is_active and watched.due_at <= time.monotonic()):
                continue
            # This is cleared first, so that a `wake` during the update is not lost.
            watched.is_active = False
            try:
                if await self._update(address, run_id, watched):
                    return True
            except Undeliverable:  # The summary is a stored message, and reports the problem.
                self._forget(address, run_id)
            except BaseException:
                watched.is_active = True
                raise
            finally:
                watched.due_at = time.monotonic() + _pause(preview_seconds)
        return False

    async def _update(self, address: Address, run_id: str, watched: _Watched) -> bool:
        engine = self._engine
        found = await engine.read(partial(progress_messages.read, slot=watched.slot))
        if found is None or found.row.lane != address.key:
            self._forget(address, run_id)
            return False
        if found.run is None:
            await engine.write(partial(progress.close_abandoned, watched.slot))
            self._forget(address, run_id)
            return False
        elapsed = clock.now() - found.run.created_at
        with use_language(engine.config.languages.get(self._channel, "en")):
            current = progress_text.current(found.run, found.sub_agents, engine.config.secrets)
            text = disarm_fake_cards(current.with_time(elapsed))
        has_changed = current != watched.shown
        tick = next(seconds for until, seconds in TICK_SECONDS if elapsed < until)
        is_late = not current.is_resting and time.monotonic() - watched.edited_at >= tick
        # Previews come first, then news, and the time last.
        edits = (has_changed or is_late) and self._may_edit(1 if has_changed else 2)
        if edits:
            await self._writer.update(found.row, text, is_lasting=current.is_resting)
            watched.shown, watched.edited_at = current, time.monotonic()
        watched.is_active |= not current.is_resting or current != watched.shown
        return edits

    def _watch(self, message: OutboxMessage, watched: _Watched) -> None:
        self._chats.setdefault(message.lane, {})[progress_messages.run_id_of(message)] = watched

    def _forget(self, address: Address, run_id: str) -> None:
        del self._chats[address.key][run_id]
        if not self._chats[address.key]:
            del self._chats[address.key]


def _pause(preview_seconds: float) -> float:
    return max(MIN_SECONDS, PREVIEW_FACTOR * preview_seconds)
