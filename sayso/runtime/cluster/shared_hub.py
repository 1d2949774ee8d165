"""Live events across nodes. A node says which sessions it watches, and is sent only theirs."""

import contextlib
import time
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field

from sayso.runtime.cluster.signals import Signals
from sayso.runtime.core.records import LAST_EVENTS, Event, EventType
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import Json
from sayso.runtime.node.hub import Hub, Mailbox, SoFar

REMIND_SECONDS = 5  # A watch is announced this often, and forgotten after three times that.


@dataclass(slots=True)
class _Echo:
    """A draft on another node."""

    tenant: str
    run_id: str
    length: int = 0
    pieces: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)


class SharedHub(Hub):
    def __init__(self, secrets: Secrets, signals: Signals) -> None:
        super().__init__(secrets)
        self._send = signals.send
        signals.handlers |= {"watch": self._watch, "unwatch": self._unwatch, "event": self._event}
        self._watchers: dict[str, dict[str, float]] = {}  # By session: when each node last asked.
        self._echoes: dict[str, _Echo] = {}
        self._asked: set[str] = set()  # For the whole draft, as a piece of it was missed.
        self._last_events: dict[str, int] = {}  # The newest that each session's mailboxes know of.
        self._reminded = 0.0

    def watched(self, session_id: str) -> bool:
        return session_id in self.mailboxes or session_id in self._watchers

    def publish(self, event: Event) -> None:
        self._deliver(event)
        for node in self._watchers.get(event.session_id, ()):
            draft = self.drafts.get(event.session_id)
            self._send("event", event, draft.length if draft else 0, to=node)

    @contextlib.contextmanager
    def subscribe(
        self, session_id: str, only: Container[EventType] | None = None
    ) -> Iterator[Mailbox]:
        if session_id not in self.mailboxes:
            self._send("watch", [session_id], True)
        try:
            with super().subscribe(session_id, only) as mailbox:
                yield mailbox
        finally:
            if session_id not in self.mailboxes:
                self._send("unwatch", session_id)
                self._echoes.pop(session_id, None)
                self._last_events.pop(session_id, None)

    def so_far(self, session_id: str) -> SoFar | None:
        if session_id in self.drafts or (echo := self._echoes.get(session_id)) is None:
            return super().so_far(session_id)
        echo.pieces[:] = ["".join(echo.pieces)]
        return SoFar(echo.tenant, session_id, echo.run_id, echo.pieces[0], "".join(echo.thoughts))

    def reconcile(self, last_events: Mapping[str, int]) -> None:
        """Send the watchers who have missed stored events to the store, and renew the watches."""
        self._asked.clear()
        for session_id, last in last_events.items():
            afar = session_id in self.mailboxes and session_id not in self.drafts
            if afar and last > self._last_events.get(session_id, 0):
                if session_id in self._last_events:
                    self._echoes.pop(session_id, None)
                self._last_events[session_id] = last
                for mailbox in self.mailboxes[session_id]:
                    mailbox.missed()
        if (now := time.monotonic()) - self._reminded > REMIND_SECONDS:
            self._reminded = now
            if self._echoes:
                self._send("watch", [*self._echoes], False)
            if unheard := self.mailboxes.keys() - self._echoes.keys():
                self._send("watch", [*unheard], True)  # All of a draft may have been missed.
            for session_id, nodes in list(self._watchers.items()):
                for node in [n for n, at in nodes.items() if now - at > 3 * REMIND_SECONDS]:
                    self._unwatch(node, session_id)

    def _deliver(self, event: Event) -> None:
        if event.seq and (session_id := event.session_id) in self.mailboxes:
            self._last_events[session_id] = max(event.seq, self._last_events.get(session_id, 0))
            echo = self._echoes.get(session_id)
            if event.type in LAST_EVENTS and echo and echo.run_id == event.run_id:
                del self._echoes[session_id]
        super().publish(event)

    def _watch(self, node: str, sessions: list[str], anew: bool) -> None:
        for session_id in sessions:
            nodes = self._watchers.setdefault(session_id, {})
            if (anew or node not in nodes) and (so_far := super().so_far(session_id)):
                self._send("event", so_far.snapshot, len(so_far.text), to=node)
            nodes[node] = time.monotonic()

    def _unwatch(self, node: str, session_id: str) -> None:
        (nodes := self._watchers.get(session_id, {})).pop(node, None)
        if not nodes:
            self._watchers.pop(session_id, None)

    def _event(self, node: str, fields: Json, length: int) -> None:
        """`length` is that of the draft's text, with this event."""
        event = Event(**fields)
        if event.session_id in self.mailboxes and (event.seq or self._follow(event, length)):
            self._deliver(event)

    def _follow(self, event: Event, length: int) -> bool:
        """Bring the echo up to date. False for a piece that does not fit on to it."""
        session_id, echo = event.session_id, self._echoes.get(event.session_id)
        if echo is None or echo.run_id != event.run_id or event.type == "snapshot":
            echo = _Echo(event.tenant, event.run_id)
        if event.type == "thinking_delta":
            echo.thoughts.append(event.data["delta"])
        else:
            piece = event.data["content" if event.type == "snapshot" else "delta"]
            if echo.length + len(piece) != length:
                if session_id not in self._asked:
                    self._asked.add(session_id)
                    self._send("watch", [session_id], True)
                return False
            echo.pieces.append(piece)
            echo.length = length
        self._echoes[session_id] = echo
        return True
