"""Turns a run into a plain text reply, for a client that can only append to what it has shown."""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from functools import partial

from sayso.runtime.approvals import cards, voters
from sayso.runtime.core import views
from sayso.runtime.core.records import Run
from sayso.runtime.core.safe_text import disarm_fake_cards
from sayso.runtime.core.states import ENDED, SUSPENDED, Status
from sayso.runtime.core.values import Json
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import lookup
from sayso.runtime.runs import transcripts
from sayso.runtime.runs.transcripts import Transcript
from sayso.web.openai_api import commands

Deltas = AsyncGenerator[Json, None]


class CompletionFailed(Exception):
    """An error that is sent to the client in OpenAI's format."""

    def __init__(self, status: int, message: str, code: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass
class Reply:
    engine: Engine
    transcript: Transcript
    run: Run | None
    origin: str  # The gateway's address, for links to files.
    opening: str = ""
    live: bool = False  # Whether text is sent while the model writes it.
    _sent: list[str] = field(default_factory=list)  # All text sent to the client.
    _draft: list[str] = field(default_factory=list)  # The model's current reply so far.

    async def deltas(self) -> Deltas:
        """Yield the reply as chat completion deltas. Raises `CompletionFailed`.

        At the end the reply is recorded, so that the client's next message finds this session.
        """
        for delta in self._paragraph(self.opening):
            yield delta
        if (run := self.run) is None:
            await self._record_reply([])
            return
        unreported = await self.engine.read(
            partial(transcripts.undelivered_runs, session_id=run.session_id)
        )
        # Report runs that ended while the client was away, for example after an approval elsewhere.
        late = [other for other in unreported if other.status in ENDED and other.id != run.id]
        for other in late:
            about = cards.escape(other.content[:80])
            text = f"About “{about}”: {disarm_fake_cards(other.error or other.answer)}"
            for delta in self._paragraph("\n\n".join([text, *self._links(other), "---"])):
                yield delta
        notices, ran_tool = [], False
        async with contextlib.aclosing(self.engine.streams.turn(run)) as events:
            async for event in events:
                ran_tool |= event.type == "tool_call_start"
                if event.type == "notice":
                    notices.append(cards.escape(event.data["text"]))
                elif event.type == "approval_resolved":
                    notices.clear()  # The earlier notices were sent with the card.
                elif self.live:
                    for delta in self._follow(event.type, event.data):
                        yield delta
        self.run = run = await self.engine.streams.result(run)
        if run.status == Status.COMPLETED:
            for delta in self._rewrite(run.answer):
                yield delta
        status_text = await self.engine.read(partial(_status_text, run, self.origin))
        for delta in self._paragraph("\n\n".join([*notices, *self._links(run), status_text])):
            yield delta
        if run.status not in (*ENDED, *SUSPENDED) or run.pause_reason == "delegation":
            message = "Sayso is stopping. The same request gets this run's answer once it is back."
            raise CompletionFailed(503, message, "stopping")
        failed = run.status == Status.FAILED
        await self._record_reply([*late, run] if self.live or not failed else [run])
        if failed:  # Clients retry after a 5xx, so use 424 if a retry would run a tool again.
            raise CompletionFailed(424 if ran_tool else 502, run.error or "", "run_failed")

    async def _record_reply(self, reported: list[Run]) -> None:
        text = "".join(self._sent)
        await self.engine.write(
            lambda work: transcripts.record_reply(work, self.transcript, text, reported)
        )

    def _follow(self, kind: str, data: Json) -> Iterator[Json]:
        if kind == "thinking_delta":
            yield {"reasoning_content": data["delta"]}
        elif kind == "content_delta":
            yield self._write(data["delta"])
        elif kind == "snapshot":
            yield from self._rewrite(data["content"])

    def _rewrite(self, content: str) -> Iterator[Json]:
        """Bring the client up to `content`. Sent text stays, so a different draft follows it."""
        draft = "".join(self._draft)
        if content.strip() == draft.strip():
            return
        if not content.startswith(draft):
            self._draft, draft = [], ""
        if more := content[len(draft) :]:
            yield self._write(more)

    def _write(self, text: str) -> Json:
        gap = "\n\n" if self._sent and not self._draft else ""
        self._draft.append(text)
        self._sent.append(gap + disarm_fake_cards(text))
        return {"content": self._sent[-1]}

    def _paragraph(self, text: str) -> Iterator[Json]:
        if text := text.strip():
            self._draft = []
            self._sent.append(f"\n\n{text}" if self._sent else text)
            yield {"content": self._sent[-1]}

    def _links(self, run: Run) -> list[str]:
        return [f"[{cards.escape(f['name'])}]({self.origin}{f['url']})" for f in views.files(run)]


def _status_text(run: Run, origin: str, tx: Tx) -> str:
    """Explain why a run has no answer: it waits for a decision, is paused or was cancelled."""
    if decision := lookup.awaited_decision(tx, run):
        voted = any(vote.person_id == run.sender_id for vote in decision.votes)
        in_groups = voters.groups_for(tx, run.sender, decision)
        may_decide = voters.may_decide(run.sender, decision, in_groups) and not voted
        card = cards.markdown(decision, has_buttons=False)
        return f"{card}\n\n{commands.hint(decision, origin, may_decide=may_decide)}"
    if run.pause_reason == "user":
        return "This run was paused. Once it is resumed, `!status` gets the result."
    return cards.escape(run.error or "") if run.status == Status.CANCELLED else ""
