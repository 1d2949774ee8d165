"""A run in words, for a client that knows only text and cannot take any of it back."""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from functools import partial

from sayso.runtime.approvals import cards, voters
from sayso.runtime.core import views
from sayso.runtime.core.records import Run
from sayso.runtime.core.safe_text import disarmed
from sayso.runtime.core.states import ENDED, RESTING, Status
from sayso.runtime.core.values import Json
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import lookup
from sayso.runtime.runs import transcripts
from sayso.runtime.runs.transcripts import Transcript
from sayso.web.openai_api import commands

Deltas = AsyncGenerator[Json, None]


class Unanswered(Exception):
    def __init__(self, status: int, message: str, code: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass
class Reply:
    engine: Engine
    transcript: Transcript
    run: Run | None
    origin: str  # Our own address, for links.
    opening: str = ""
    live: bool = False  # Whether words go out as the model writes them.
    _sent: list[str] = field(default_factory=list)
    _draft: list[str] = field(default_factory=list)  # Those of the model's current reply.

    async def deltas(self) -> Deltas:
        """Raises `Unanswered`. Once it has ended, the client's next message finds this session."""
        for delta in self._paragraph(self.opening):
            yield delta
        if (run := self.run) is None:
            await self._note([])
            return
        owed = await self.engine.read(partial(transcripts.owed, session_id=run.session_id))
        late = [other for other in owed if other.status in ENDED and other.id != run.id]
        for other in late:
            about = cards.escape(other.content[:80])
            words = f"About “{about}”: {disarmed(other.error or other.answer)}"
            for delta in self._paragraph("\n\n".join([words, *self._links(other), "---"])):
                yield delta
        notices, acted = [], False
        async with contextlib.aclosing(self.engine.streams.turn(run)) as events:
            async for event in events:
                acted |= event.type == "tool_call_start"
                if event.type == "notice":
                    notices.append(cards.escape(event.data["text"]))
                elif event.type == "approval_resolved":  # Those came with its card.
                    notices.clear()
                elif self.live:
                    for delta in self._follow(event.type, event.data):
                        yield delta
        self.run = run = await self.engine.streams.result(run)
        if run.status == Status.COMPLETED:
            for delta in self._rewrite(run.answer):
                yield delta
        standing = await self.engine.read(partial(_standing, run))
        for delta in self._paragraph("\n\n".join([*notices, *self._links(run), standing])):
            yield delta
        if run.status not in (*ENDED, *RESTING) or run.pause_reason == "delegation":
            again = "Sayso is stopping. The same request gets this run's answer once it is back."
            raise Unanswered(503, again, "stopping")
        failed = run.status == Status.FAILED
        await self._note([*late, run] if self.live or not failed else [run])
        if failed:  # Clients try a 5xx again, which must not repeat what a tool has done.
            raise Unanswered(424 if acted else 502, run.error or "", "run_failed")

    async def _note(self, told: list[Run]) -> None:
        text = "".join(self._sent)
        await self.engine.write(lambda work: transcripts.replied(work, self.transcript, text, told))

    def _follow(self, kind: str, data: Json) -> Iterator[Json]:
        if kind == "thinking_delta":
            yield {"reasoning_content": data["delta"]}
        elif kind == "content_delta":
            yield self._write(data["delta"])
        elif kind == "snapshot":
            yield from self._rewrite(data["content"])

    def _rewrite(self, content: str) -> Iterator[Json]:
        """What was sent stays, so a reply that starts over comes after it."""
        draft = "".join(self._draft)
        if content.strip() == draft.strip():
            return
        if not content.startswith(draft):
            self._draft, draft = [], ""
        if more := content[len(draft) :]:
            yield self._write(more)

    def _write(self, words: str) -> Json:
        gap = "\n\n" if self._sent and not self._draft else ""
        self._draft.append(words)
        self._sent.append(gap + disarmed(words))
        return {"content": self._sent[-1]}

    def _paragraph(self, words: str) -> Iterator[Json]:
        if words := words.strip():
            self._draft = []
            self._sent.append("\n\n" * bool(self._sent) + words)
            yield {"content": self._sent[-1]}

    def _links(self, run: Run) -> list[str]:
        return [f"[{cards.escape(f['name'])}]({self.origin}{f['url']})" for f in views.files(run)]


def _standing(run: Run, tx: Tx) -> str:
    """Why a run has no answer, or none yet."""
    if decision := lookup.awaited_decision(tx, run):
        voted = any(vote.person_id == run.sender_id for vote in decision.votes)
        may_decide = voters.may_decide(run.sender, decision) and not voted
        return f"{cards.markdown(decision)}\n\n{commands.hint(decision, may_decide=may_decide)}"
    if run.pause_reason == "user":
        return "This run was paused. Once it is resumed, `!status` gets the result."
    return cards.escape(run.error or "") if run.status == Status.CANCELLED else ""
