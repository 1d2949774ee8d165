"""Shares live events between nodes.

Each node announces the sessions that it watches, and is sent only those sessions' events.
"""

import contextlib
import time
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field

from sayso.runtime.cluster.signals import Signals
from sayso.runtime.core.records import LAST_EVENTS, Event, EventType
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import Json
from sayso.runtime.node.hub import Hub, Mailbox, PartialAnswer

RENEW_SECONDS = 5  # A watch is renewed this often, and expires after three times as long.


@dataclass(slots=True)
class _RemoteDraft:
    """This node's copy of a draft that another node is streaming."""

    tenant: str
    run_id: str
    length: int = 0
    pieces: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)


class SharedHub(Hub):
    def __init__(self, secrets: Secrets, signals: Signals) -> None:
        super().__init__(secrets)
        self._send = signals.send
        signals.handlers |= {
            "watch": self._on_watch,
            "unwatch": self._on_unwatch,
            "event": self._on_event,
        }
        # For each session, when each watching node last renewed its watch.
        self._watchers: dict[str, dict[str, float]] = {}
        self._remote_drafts: dict[str, _RemoteDraft] = {}
        # Sessions whose whole draft was requested after a piece was missed.
        self._resync_requested: set[str] = set()
        # The latest event that each session's mailboxes know of.
        self._last_events: dict[str, int] = {}
        self._renewed_at = 0.0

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
                self._remote_drafts.pop(session_id, None)
                self._last_events.pop(session_id, None)

    def partial_answer(self, session_id: str) -> PartialAnswer | None:
        if session_id in self.drafts or (remote := self._remote_drafts.get(session_id)) is None:
            return super().partial_answer(session_id)
        remote.pieces[:] = ["".join(remote.pieces)]
        return PartialAnswer(
            remote.tenant, session_id, remote.run_id, remote.pieces[0], "".join(remote.thoughts)
        )

    def reconcile(self, last_events: Mapping[str, int]) -> None:
        """After a poll, have subscribers catch up on missed events, and renew the watches."""
        self._resync_requested.clear()
        for session_id, last in last_events.items():
            is_remote = session_id in self.mailboxes and session_id not in self.drafts
            if is_remote and last > self._last_events.get(session_id, 0):
                if session_id in self._last_events:
                    self._remote_drafts.pop(session_id, None)
                self._last_events[session_id] = last
                for mailbox in self.mailboxes[session_id]:
                    mailbox.missed()
        if (now := time.monotonic()) - self._renewed_at > RENEW_SECONDS:
            self._renewed_at = now
            if self._remote_drafts:
                self._send("watch", [*self._remote_drafts], False)
            if without_draft := self.mailboxes.keys() - self._remote_drafts.keys():
                # Their whole draft may have been missed.
                self._send("watch", [*without_draft], True)
            for session_id, nodes in list(self._watchers.items()):
                for node in [n for n, at in nodes.items() if now - at > 3 * RENEW_SECONDS]:
                    self._on_unwatch(node, session_id)

    def _deliver(self, event: Event) -> None:
        if event.seq and (session_id := event.session_id) in self.mailboxes:
            self._last_events[session_id] = max(event.seq, self._last_events.get(session_id, 0))
            remote = self._remote_drafts.get(session_id)
            if event.type in LAST_EVENTS and remote and remote.run_id == event.run_id:
                del self._remote_drafts[session_id]
        super().publish(event)

    def _on_watch(self, node: str, sessions: list[str], wants_snapshot: bool) -> None:
        for session_id in sessions:
            nodes = self._watchers.setdefault(session_id, {})
            if (wants_snapshot or node not in nodes) and (
                so_far := super().partial_answer(session_id)
            ):
                self._send("event", so_far.snapshot, len(so_far.text), to=node)
            nodes[node] = time.monotonic()

    def _on_unwatch(self, node: str, session_id: str) -> None:
        (nodes := self._watchers.get(session_id, {})).pop(node, None)
        if not nodes:
            self._watchers.pop(session_id, None)

    def _on_event(self, node: str, fields: Json, length: int) -> None:
        """Handle another node's event. `length` is the draft's length including this event."""
        event = Event(**fields)
        if event.session_id in self.mailboxes and (
            event.seq or self._update_remote_draft(event, length)
        ):
            self._deliver(event)

    def _update_remote_draft(self, event: Event, length: int) -> bool:
        """Update the copy of a remote draft. Returns False if an earlier piece is missing."""
        session_id, remote = event.session_id, self._remote_drafts.get(event.session_id)
        if remote is None or remote.run_id != event.run_id or event.type == "snapshot":
            remote = _RemoteDraft(event.tenant, event.run_id)
        if event.type == "thinking_delta":
            remote.thoughts.append(event.data["delta"])
        else:
            piece = event.data["content" if event.type == "snapshot" else "delta"]
            if remote.length + len(piece) != length:
                if session_id not in self._resync_requested:
                    self._resync_requested.add(session_id)
                    self._send("watch", [session_id], True)
                return False
            remote.pieces.append(piece)
            remote.length = length
        self._remote_drafts[session_id] = remote
        return True
