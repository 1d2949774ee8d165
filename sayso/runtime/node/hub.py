"""Passes live events and streamed text to subscribers, in this node's memory.

Delivery is best effort. A subscriber that misses events reads them from the store.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from sayso.runtime.core import clock
from sayso.runtime.core.records import Decision, Event, EventType, Run
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import Json, fix_surrogates

MAILBOX_SIZE = 256


class Mailbox:
    """One subscriber's events. If it fills up, they are dropped and `behind` is set."""

    def __init__(self, only: Container[EventType] | None) -> None:
        self._only = only
        self.events: deque[Event] = deque()
        self.behind = True  # Whether the subscriber must catch up from the store.
        self.closed = False
        self.changed = asyncio.Event()

    def put(self, event: Event) -> None:
        if self._only is not None and event.type not in self._only:
            return
        if len(self.events) >= MAILBOX_SIZE:
            self.events.clear()
            self.behind = True
        self.events.append(event)
        self.changed.set()

    def missed(self) -> None:
        """Tell the subscriber that it has missed stored events."""
        self.behind = True
        self.changed.set()

    def close(self) -> None:
        self.closed = True
        self.changed.set()


@dataclass(frozen=True, slots=True)
class PartialAnswer:
    """The text that a run has streamed so far, for a subscriber who joins late."""

    tenant: str
    session_id: str
    run_id: str
    text: str
    thinking: str

    @property
    def snapshot(self) -> Event:
        ids: Json = {"tenant": self.tenant, "session_id": self.session_id, "run_id": self.run_id}
        return Event(type="snapshot", data={"content": self.text}, **ids)


# Called with each event that this node commits, its run, and the decision that it reports.
EventListener = Callable[[Event, Run, Decision | None], None]


class Hub:
    """Routes each session's events to its subscribers, and holds the drafts of running runs."""

    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets
        self.drafts: dict[str, Draft] = {}  # By session.
        self.mailboxes: dict[str, set[Mailbox]] = {}  # By session.
        self.listeners: list[EventListener] = []
        self._closed = False

    def watched(self, session_id: str) -> bool:
        return session_id in self.mailboxes

    def partial_answer(self, session_id: str) -> PartialAnswer | None:
        draft = self.drafts.get(session_id)
        if draft is None or not (draft.begun or draft.thinking):
            return None
        return PartialAnswer(draft.run.tenant, session_id, draft.run.id, draft.text, draft.thinking)

    def committed(self, event: Event, run: Run, decision: Decision | None) -> None:
        """Publish an event that this node has just stored, and call the listeners."""
        self.publish(event)
        for listener in self.listeners:
            listener(event, run, decision)

    def publish(self, event: Event) -> None:
        for mailbox in self.mailboxes.get(event.session_id, ()):
            mailbox.put(event)

    @contextlib.contextmanager
    def subscribe(
        self, session_id: str, only: Container[EventType] | None = None
    ) -> Iterator[Mailbox]:
        mailbox = Mailbox(only)
        mailbox.closed = self._closed
        self.mailboxes.setdefault(session_id, set()).add(mailbox)
        try:
            yield mailbox
        finally:
            self.mailboxes[session_id].discard(mailbox)
            if not self.mailboxes[session_id]:
                del self.mailboxes[session_id]

    def draft_of(self, run: Run) -> "Draft | None":
        draft = self.drafts.get(run.session_id)
        return draft if draft and draft.run.id == run.id else None

    def close_session(self, session_id: str) -> None:
        """End the streams that watch this session."""
        for mailbox in self.mailboxes.get(session_id, ()):
            mailbox.close()

    def close(self) -> None:
        self._closed = True
        for session_id in self.mailboxes:
            self.close_session(session_id)


class Draft:
    """The answer that a run is streaming. It masks secrets, and publishes each piece to the hub."""

    def __init__(self, hub: Hub, run: Run, *, resumed: bool, is_current: bool = True) -> None:
        self.run, self.open, self.length = run, True, 0
        self.begun = resumed  # Whether a subscriber may already have some text from this run.
        self.on_close: Callable[[], object] | None = None
        self.first_word_at: float | None = None  # When the current reply's first text arrived.
        self._hub = hub
        self._pieces: list[str] = []
        self._thoughts: list[str] = []
        self._held = self._held_thought = ""
        if is_current:  # The session shows one draft at a time.
            hub.drafts[run.session_id] = self

    @property
    def text(self) -> str:
        self._pieces[:] = ["".join(self._pieces)]
        return self._pieces[0]

    @property
    def thinking(self) -> str:
        return "".join(self._thoughts)

    def write(self, delta: str) -> None:
        delta, self._held = self._split(self._held + delta)
        self._append(delta)

    def think(self, delta: str) -> None:
        delta, self._held_thought = self._split(self._held_thought + delta)
        self._append_thought(delta)

    def flush(self) -> None:
        """Publish the text that was held back, because the reply has ended."""
        self._append_thought(fix_surrogates(self._held_thought))
        self._append(fix_surrogates(self._held))
        self._held = self._held_thought = ""

    def restart(self) -> None:
        """Discard the text so far, because a new reply replaces it."""
        self._held = self._held_thought = ""
        self._thoughts.clear()
        self.first_word_at = None
        if self.begun:
            self._pieces, self.length = [], 0
            self._publish("snapshot", {"content": ""})

    def close(self) -> None:
        if self.open:
            self.open = False
            if self._hub.drafts.get(self.run.session_id) is self:
                del self._hub.drafts[self.run.session_id]
            if self.on_close:
                self.on_close()

    def _split(self, text: str) -> tuple[str, str]:
        """Split off a tail that may start a secret or a surrogate pair, and must be held back."""
        self.first_word_at = self.first_word_at or clock.now()
        high_surrogate = ""
        if not text.isascii():
            cut = len(text) - 1 if "\ud800" <= text[-1] <= "\udbff" else len(text)
            text, high_surrogate = fix_surrogates(text[:cut]), text[cut:]
        shown, held = self._hub.secrets.split(text)
        return shown, held + high_surrogate

    def _append(self, delta: str) -> None:
        if delta:
            self.begun = True
            self._pieces.append(delta)
            self.length += len(delta)
            self._publish("content_delta", {"delta": delta})

    def _append_thought(self, delta: str) -> None:
        if delta:
            self._thoughts.append(delta)
            self._publish("thinking_delta", {"delta": delta})

    def _publish(self, kind: EventType, data: Json) -> None:
        if self.open and self._hub.watched(self.run.session_id):
            self._hub.publish(self._event(kind, data))

    def _event(self, kind: EventType, data: Json) -> Event:
        run = self.run
        return Event(
            tenant=run.tenant, session_id=run.session_id, run_id=run.id, type=kind, data=data
        )
