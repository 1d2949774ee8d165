"""A run at work, as a graph's nodes see it.

Nodes change the turn in memory. A checkpoint commits all of it before anything slow or
irreversible: before each model call and each side effect. So a node changes nothing before its
first such call, and after a crash or a pause it is simply entered again.
"""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from sayso.runtime.approvals import call_audit, grants
from sayso.runtime.core import clock, provenance
from sayso.runtime.core.errors import Forbidden, NotFound, StoreUnavailable
from sayso.runtime.core.records import (
    Agent,
    Checkpoint,
    Entry,
    EntryKind,
    Fact,
    Outcome,
    Plan,
    Policy,
    Run,
    Session,
    Step,
)
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.states import WORKING, Status
from sayso.runtime.core.values import (
    OPERATOR,
    File,
    Json,
    Message,
    ToolCall,
    Usage,
    joined,
    well_formed,
)
from sayso.runtime.deps import Deps
from sayso.runtime.execution import model_calls, request_log
from sayso.runtime.models import compaction, projection, system_prompt
from sayso.runtime.models.router import Attempt, Silent
from sayso.runtime.node.hub import Draft
from sayso.runtime.people import identity
from sayso.runtime.ports.model import Listener, ModelError, Request
from sayso.runtime.ports.tool import Tool, ToolContext, ToolSpec
from sayso.runtime.runs import budget, decisions, lifecycle, plans, results, run_files
from sayso.runtime.tools import catalog
from sayso.runtime.unit_of_work import UnitOfWork, insist, write

log = logging.getLogger(__name__)

T = TypeVar("T")
Deferred = Callable[[UnitOfWork, Run], None]


class Released(Exception):
    """This worker no longer holds the run: it rests, was ended from outside, or was taken over."""


@dataclass(frozen=True, slots=True)
class Claim:
    """What a worker is given when a run takes its session."""

    run: Run
    session: Session
    agent: Agent
    checkpoint: Checkpoint
    entries: list[Entry]
    resumed: bool
    tools: Mapping[str, Tool]
    colleagues: Sequence[Agent]  # Those that it can delegate to.
    facts: Sequence[Fact]
    agents: Sequence[Agent]  # Its own and those above it, whose rules all apply.


class Turn:
    def __init__(self, deps: Deps, claim: Claim, save_state: Callable[[], Json]) -> None:
        self.deps, self.run, self.agent = deps, claim.run, claim.agent
        self.tools, self.model = claim.tools, claim.session.model or claim.agent.model
        self.agents = claim.agents
        self.plan, self.permits = claim.run.plan, list(claim.checkpoint.permits)
        self.journal = {step.call.id: step for step in claim.checkpoint.journal}
        self.node, self.visits = claim.checkpoint.node, claim.checkpoint.visits
        self.draft = Draft(deps.hub, claim.run, resumed=claim.resumed)
        self._claim, self._save_state = claim, save_state
        self._entries, self._tried_compaction = claim.entries, False
        self._system: str | None = None
        # A commit takes a waiting instruction and checks the budget, so one must come first.
        self._commit_due = bool(claim.run.steering or claim.resumed)
        self._deferred: list[Deferred] = []
        self._unsaved_usage, self._context = Usage(), 0
        self._saved_tokens = claim.run.usage.total
        self.said, self._steered_files = claim.checkpoint.said, claim.checkpoint.steered_files
        # What the model had seen when it made its present calls, and what it will see next.
        self._seen = self._exposure = claim.session.exposure
        self._warned: set[str] = set()

    @property
    def tool_context(self) -> ToolContext:
        session, run, workspaces = self._claim.session, self.run, self.deps.workspaces
        return ToolContext(
            session.id,
            self.agent.id,
            run.sender,
            workspaces.path(session),
            mask=self.mask,
            keep=partial(workspaces.keep, session.folder),
            links=provenance.vouched_links(self._entries),
            exposure=self._seen,
            typed="" if run.callers or run.schedule_id else run.content,
            scheduled=bool(run.schedule_id),
            downstream_token=self._downstream_token,
        )

    @property
    def offered(self) -> list[ToolSpec]:
        useful = {
            name: tool for name, tool in self.tools.items() if tool.is_offered_to(self.agent.id)
        }
        return catalog.offered(useful, self._entries)

    @cached_property
    def _downstream_token(self) -> str | None:
        stored = self.run.downstream_token
        return stored and self.deps.cipher.decrypt(stored)

    def mask(self, text: str) -> str:
        if token := self._downstream_token:
            text = Secrets([token]).mask(text)
        return self.deps.secrets.mask(text)

    def enter(self, node: str) -> None:
        self.node, self.visits = node, self.visits + 1
        now = clock.now()
        self._deferred.append(lambda work, run: work.emit(run, "phase", {"phase": node}, at=now))

    def record(self, message: Message, kind: EntryKind = "message") -> None:
        self._deferred.append(lambda work, run: work.record(run, message, kind))

    async def record_with_files(
        self,
        text: str,
        files: Sequence[Json],
        links: tuple[str, ...] = (),
        kind: EntryKind = "message",
    ) -> None:
        unpacked = await run_files.unpack(self.deps, self.run, files, self.tool_context)
        content = f"{text}\n\n{unpacked.text}".strip()
        self.record(Message("user", content, images=unpacked.images, links=links), kind)
        for notice in unpacked.notices:
            self.warn(notice)

    def warn(self, text: str) -> None:
        """Tell the person something of our own, in the chat and as an event."""
        self._deferred.append(lambda work, run: results.warn(work, run, text))

    def send_file(self, file: File) -> None:
        self._deferred.append(lambda work, run: results.send_file(work, run, file))

    def plan_calls(self, message: Message) -> None:
        """Record a model's request for tools, and enter its calls in the journal."""
        self.record(message)
        self.said = joined(self.said, self.deps.secrets.mask(message.content.strip()))
        for call in message.calls:
            step = self.step_for(call)
            if permit := next((p for p in self.permits if grants.key(p) == grants.key(step)), None):
                self.permits.remove(permit)
                step = replace(step, approved=permit.approved, basis=permit.basis, pins=permit.pins)
            self.journal[call.id] = step

    def step_for(self, call: ToolCall) -> Step:
        tool = self.tools.get(call.tool)
        return Step(call, tool.identity if tool else None)

    def finish_call(self, call_id: str, outcome: Outcome, *, ran: bool = False) -> None:
        step = self.journal[call_id]
        # Masked before anything cuts it short, since half a secret would no longer match.
        outcome = replace(outcome, text=self.mask(well_formed(outcome.text)))
        log.debug("%s %s: %.120r", step.call.tool, "ok" if outcome.ok else "failed", outcome.text)
        self.journal[call_id] = replace(step, outcome=outcome)
        self._deferred.append(
            partial(results.announce_result, step=step, outcome=outcome, at=clock.now())
        )
        self._deferred.append(partial(call_audit.ended, step=step, ok=outcome.ok, ran=ran))
        if ran:
            self._exposure |= self.tools[step.call.tool].exposure

    def drop_calls(self) -> None:
        """Give the journal's calls their results as they stand, and run no more of them."""
        steps, self.journal = tuple(self.journal.values()), {}
        self._deferred.append(lambda work, run: results.close_journal(work, run, steps))

    def set_plan(self, plan: Plan) -> None:
        self.plan = plan
        self._deferred.append(lambda work, run: plans.store(work, run, plan))

    async def ask_model(
        self,
        *,
        tools: Sequence[ToolSpec] | None = None,
        guidance: str = "",
        instruction: str | None = None,
        schema: Json | None = None,
        aloud: bool = True,
    ) -> Message:
        """Ask with the session's history, and the agent's tools unless others are given.

        `guidance` joins the system message, and `instruction` comes last; neither is kept.
        The reply streams to the user if `aloud`.
        """
        await self.checkpoint()
        while files := run_files.steered_files(self.run)[self._steered_files :]:
            await self.record_with_files("", files, kind="aside")
            self._steered_files += len(files)
            await self.checkpoint()
        self._seen = self._exposure
        if not self._tried_compaction:
            with contextlib.suppress(ModelError):  # Then the oldest turns are left out instead.
                await self.compact(everything=False)
        # Where no call is wanted, the usual tools are still sent, so that the cached prefix holds.
        specs, may_call = tools or self.offered, tools is None or bool(tools)
        if self._system is None:
            context, claim = self.tool_context, self._claim
            briefings = [tool.briefing(context) for tool in self.tools.values()]
            self._system = system_prompt.system(
                claim.agent, claim.session, claim.colleagues, briefings
            )
        system = self.deps.secrets.mask(f"{self._system}\n\n{guidance}".rstrip())
        entries, facts = list(self._entries), self._claim.facts
        recipe = request_log.Recipe(
            self.run.id, entries, system, specs, facts, instruction, schema, may_call
        )
        known = {} if tools else {name: tool.spec for name, tool in self.tools.items()}
        known |= {spec.name: spec for spec in specs}
        listener = self.draft if aloud else Silent()
        message = await model_calls.usable(self._complete, recipe, listener, known)
        self.draft.flush()
        return message

    async def compact(self, *, everything: bool) -> bool:
        """Summarise the old turns: all, or those that crowd the window. Says if there were any."""
        self._tried_compaction = True
        for rounds in range(compaction.MAX_ROUNDS):
            window = self.deps.models.window(self.model)
            old = compaction.due(self._entries, self.run.id, window, everything=everything)
            if not old:
                return rounds > 0
            await self._summarize(old)
        return True

    async def _summarize(self, old: list[Entry]) -> None:
        summary = await self._complete(request_log.Recipe(self.run.id, old), Silent())
        if not summary.content.strip():
            raise ModelError("The model's summary was empty, so it was not kept.")
        note, through = compaction.note(summary.content), compaction.reach(old)
        self._deferred.append(lambda work, run: work.record(run, note, "compaction", through))
        await self.checkpoint()

    async def _complete(self, recipe: request_log.Recipe, listener: Listener) -> Message:
        def note(attempt: Attempt) -> None:
            self._unsaved_usage += attempt.usage
            if not isinstance(listener, Silent):
                attempt = replace(attempt, first_word_at=self.draft.first_word_at)
            self._deferred.append(partial(request_log.record, recipe=recipe, attempt=attempt))

        def build(window: int) -> Request:
            requests[:] = [recipe.request(self.deps.workspaces.root, window)]
            return requests[0]

        requests: list[Request] = []
        completion = await self.deps.models.ask(self.model, build, listener, note)
        self._context = completion.usage.total
        self._warn_of_omissions(requests[0])
        return completion.message

    def _warn_of_omissions(self, request: Request) -> None:
        """The sender is told, once a turn, of people's words that the model was not shown."""
        if request.characters_left_out and "characters" not in self._warned:
            self._warned.add("characters")
            self.warn(
                f"Your message is too long for the model, so {request.characters_left_out:,} "
                "characters in its middle were left out. Send it in parts, or as a file."
            )
        if request.messages_left_out and "messages" not in self._warned:
            self._warned.add("messages")
            self.warn(
                "This conversation no longer fits the model, so it was not shown the oldest "
                f"{request.messages_left_out:,} of its messages."
            )

    async def checkpoint(self, starting: Sequence[str] = ()) -> None:
        """Commit, with the intent to start these calls. Raises `Released` to rest or drain."""
        if not (self._deferred or starting or self._commit_due):
            return
        steps = [self.journal[call_id] for call_id in starting]
        started = {step.call.id: replace(step, attempts=step.attempts + 1) for step in steps}

        def go_on(work: UnitOfWork, run: Run, values: dict[str, Any]) -> None:
            if not (self._deferred or steps):  # It has got no further than before a crash.
                del values["crashes"]
            if self.deps.dispatcher.draining:
                work.move(run, Status.QUEUED, **values)
                return
            if not steps and (question := _over_budget(work, run, self.agent)):
                decisions.ask(work, run, question, **values)
                return
            # A removal cannot see, and so cannot stop, a run that is accepted at the same instant.
            if steps and identity.removed(work.tx, run.tenant, run.sender_id):
                raise Forbidden(f"{run.sender.name} no longer has access.")
            for step in steps:
                work.emit(run, "tool_call_start", results.call_started(work, step))
                call_audit.call(work, run, step, "execution")
            journal = tuple((self.journal | started).values())
            values["checkpoint"] = replace(values["checkpoint"], journal=journal)
            if not journal:
                values |= results.take_steering(work, run)
            work.move(run, Status.RUNNING, **values)

        if await self.commit(go_on) != Status.RUNNING:
            raise Released
        self.journal |= started

    async def commit(self, then: Callable[[UnitOfWork, Run, dict[str, Any]], None]) -> Status:
        """Store the turn under the fence, and let `then` move the run with the given values.

        A requested pause comes before whatever `then` would do.
        """
        checkpoint = replace(
            self._claim.checkpoint,
            node=self.node,
            state=self._save_state(),
            visits=self.visits,
            journal=tuple(self.journal.values()),
            permits=tuple(self.permits),
            said=self.said,
            steered_files=self._steered_files,
        )

        def job(work: UnitOfWork) -> tuple[Run, Session, list[Entry]]:
            run = self._store_deferred(work)
            values = {"checkpoint": checkpoint, "usage": run.usage, "crashes": 0}
            if run.status == Status.PAUSE_REQUESTED:
                lifecycle.suspend(work, run, None, **values)
            else:
                run.checkpoint = checkpoint
                then(work, run, values)
            return run, work.session(run.session_id), work.entries

        stored, session, entries = await self.write(job)
        self.run.attachments, self._exposure = stored.attachments, session.exposure
        self._entries += entries
        self._saved_tokens += self._unsaved_usage.total
        self._deferred, self._unsaved_usage, self._commit_due = [], Usage(), False
        return stored.status

    async def fail(self, error: str) -> None:
        def job(work: UnitOfWork) -> None:
            run = self._store_deferred(work)
            last = run.checkpoint or self._claim.checkpoint
            # Calls have moved on since that commit, so a retry could not start at its node.
            node = "" if last.journal else last.node
            journal = tuple(self.journal.values())
            run.checkpoint = replace(last, node=node, journal=journal, said=self.said)
            lifecycle.fail(work, run, error, usage=run.usage)

        try:
            await self.write(job)
        except Released:
            raise
        except Exception:  # What the turn had not stored yet may be the very thing that failed.
            log.exception("The run's last step could not be stored")
            await self.write(lambda work: lifecycle.fail(work, self.hold(work), error))

    async def record_remaining_usage(self) -> None:
        """What a run had spent when it was stopped counts too. A stale worker books nothing."""

        def job(work: UnitOfWork) -> None:
            run = work.run(self.run.id, self.run.session_id)
            held = work.session(run.session_id).run_version == self.run.run_version
            if held and run.usage.total == self._saved_tokens:  # Else a commit has booked it.
                budget.spend(work, run.sender, self.agent, self._unsaved_usage)
                work.tx.runs.update({"id": run.id}, usage=run.usage + self._unsaved_usage)

        if self._unsaved_usage.total:
            with contextlib.suppress(NotFound, StoreUnavailable):
                await write(self.deps, job, order_key=self.run.session_id)

    async def write(self, job: Callable[[UnitOfWork], T]) -> T:
        """Commit a job after this worker's earlier ones, which a cancellation leaves running."""
        return await insist(self.deps, job, order_key=self.run.session_id)

    def hold(self, work: UnitOfWork) -> Run:
        """The stored run, if this worker still holds its session. This is the fence."""
        try:
            run = work.run(self.run.id, self.run.session_id)
        except NotFound:
            raise Released from None
        held = work.session(run.session_id).run_version == self.run.run_version
        if not held or run.status not in WORKING:
            raise Released
        return run

    def _store_deferred(self, work: UnitOfWork) -> Run:
        run = self.hold(work)
        for deferred in self._deferred:
            deferred(work, run)
        budget.spend(work, run.sender, self.agent, self._unsaved_usage)
        session = work.session(run.session_id)
        session.context = self._context or session.context
        session.exposure |= self._exposure
        run.usage += self._unsaved_usage
        return run


def _over_budget(work: UnitOfWork, run: Run, agent: Agent) -> decisions.Question | None:
    budgets = budget.budgets(work, run.sender, agent)
    if (short := budget.shortage(work, budgets)) is None:
        return None
    policy = Policy((OPERATOR.id,) if budget.needs_operator(budgets) else ())
    task = f"It is answering “{projection.clip(run.content, 200)}”."
    offer = "Extend adds half of the daily limit, for today."
    return decisions.Question("budget", f"{short} {task} {offer}", policy)
