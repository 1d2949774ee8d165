"""`Turn` is a running run's state in memory, which the graph's nodes read and change.

A checkpoint commits all of those changes before anything slow or irreversible, which means before
each model call and each side effect. After a crash or a pause, the current graph node runs again
from its start. Changes that it made to the turn or the graph state before that checkpoint would be
made twice, so it must make none until its first model call or side effect.
"""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

from sayso.runtime.approvals import call_audit, grants
from sayso.runtime.approvals.guard import Asker, Guard
from sayso.runtime.core import clock, provenance
from sayso.runtime.core.errors import Forbidden, NotFound, StoreUnavailable
from sayso.runtime.core.i18n import Text, sentences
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
    Address,
    Exposure,
    File,
    Json,
    Message,
    ToolCall,
    Usage,
    fix_surrogates,
    join_paragraphs,
)
from sayso.runtime.core.workspaces import WorkArea, steered_files
from sayso.runtime.execution.work_area import AreaInUse
from sayso.runtime.models import projection
from sayso.runtime.node.hub import Draft
from sayso.runtime.node.local import LocalNode
from sayso.runtime.people import identity
from sayso.runtime.ports.services import Unpacked, Unpacker
from sayso.runtime.ports.store import Store
from sayso.runtime.ports.tool import Tool, ToolContext, ToolSpec
from sayso.runtime.runs import budget, decisions, lifecycle, progress, results
from sayso.runtime.tools import catalog
from sayso.runtime.unit_of_work import Configuration, Transactions, UnitOfWork

log = logging.getLogger(__name__)

T = TypeVar("T")
Write = Callable[[UnitOfWork, Run], None]  # A change to the stored run, made inside a commit.


class Released(Exception):
    """This worker no longer holds the run, which was suspended, stopped or taken over."""


class ChannelMoved(Exception):
    """The run's channel has moved to another node, and only that node can download its files."""


@dataclass(frozen=True, slots=True)
class Claim:
    """Everything that is loaded for a worker when it claims a run."""

    run: Run
    session: Session
    agent: Agent
    checkpoint: Checkpoint
    entries: list[Entry]  # The ledger entries that model requests are built from.
    resumed: bool  # Whether the run had already begun.
    tools: Mapping[str, Tool]
    delegates: Sequence[Agent]  # The agents that it can delegate to.
    facts: Sequence[Fact]  # What is remembered about the sender.
    agents: Sequence[Agent]  # Its agent and those that delegated to it. All their rules apply.
    chat: Address | None  # Where the person's own run answers, even if this is a sub-agent's run.
    config_version: int = 0  # The `Configuration.version` with which it was loaded.


@dataclass(frozen=True, slots=True)
class Services:
    """The node's shared objects that every turn uses."""

    store: Store
    transactions: Transactions
    config: Configuration
    node: LocalNode
    guard: Guard
    unpacker: Unpacker | None


@dataclass(slots=True)
class ModelCallState:
    """State that the model calls of one turn share. None of it is stored."""

    system_prompt: str | None = None
    has_tried_compaction: bool = False
    has_failed_summary: bool = False
    warnings_given: set[str] = field(default_factory=set)


class Turn:
    """One worker's hold on a run, from the claim until the run ends or is suspended.

    Most methods only change memory, or queue a write for the next commit. `checkpoint` and `commit`
    store everything, and raise `Released` if the worker has lost the run.
    """

    def __init__(
        self,
        services: Services,
        claim: Claim,
        save_state: Callable[[], Json],
        *,
        is_working: bool = True,
    ) -> None:
        """Without `is_working`, the turn only serves to judge a call of a run that is waiting."""
        self.services, self.config = services, services.config
        self.claim, self.run, self.agent = claim, claim.run, claim.agent
        self.tools, self.model = claim.tools, claim.session.model or claim.agent.model
        self.entries = claim.entries  # The session's history, as of the last commit.
        self.plan = claim.run.plan
        self.permits = list(claim.checkpoint.permits)  # Calls that were approved with the plan.
        self.journal = {step.call.id: step for step in claim.checkpoint.journal}
        self.graph_node, self.visits = claim.checkpoint.node, claim.checkpoint.visits
        self.unsent_text = claim.checkpoint.said
        self.draft = Draft(
            services.node.hub, claim.run, resumed=claim.resumed, is_current=is_working
        )
        self.model_calls = ModelCallState()
        self.private_texts: dict[
            str, list[str]
        ] = {}  # What each running call will send, by its id.
        self.missing_sign_ins: dict[
            str, str
        ] = {}  # The service that each call waits for, by its id.
        self.instructions_key = claim.checkpoint.instructions_key
        area = self.config.workspaces.area(claim.session.folder, claim.session.workspace)
        is_new_task = claim.run.uses_model and not (claim.resumed or claim.run.callers)
        self.workspace = AreaInUse(area, may_update=is_new_task)
        self._save_state = save_state
        # A commit delivers steering instructions and checks the budget, so these cases need one
        # before the first model call.
        self._commit_due = bool(claim.run.steering or claim.resumed)
        self._pending_writes: list[Write] = []
        self._unsaved_usage, self._context_tokens = Usage(), 0
        self._saved_tokens = claim.run.usage.total
        self._steered_files = claim.checkpoint.steered_files
        # The exposure when the model made its current calls, and the exposure at its next call.
        self._exposure_at_call = self._exposure = claim.session.exposure

    @property
    def area(self) -> WorkArea:
        return self.workspace.area

    @property
    def is_outdated(self) -> bool:
        """Whether the settings have been reloaded since the turn was given its tools."""
        return self.claim.config_version != self.config.version

    @property
    def askers(self) -> list[Asker]:
        """The sender with each agent whose rules apply."""
        sender, chat = self.run.sender, self.claim.chat
        return [Asker(sender, agent.id, agent.name, chat) for agent in self.claim.agents]

    @property
    def tool_context(self) -> ToolContext:
        session, run, workspaces = self.claim.session, self.run, self.config.workspaces
        return ToolContext(
            session.id,
            self.agent.id,
            run.sender,
            self.area.path,
            agent_name=self.agent.name,
            area=self.area,
            task_id=run.root.run_id,
            mask=self.mask,
            keep=partial(workspaces.keep, session.folder),
            links=provenance.trusted_links(self.entries),
            exposure=self._exposure_at_call,
            typed="" if run.callers or run.schedule_id else run.content,
            scheduled=bool(run.schedule_id),
            downstream_token=self._downstream_token,
            address=run.address,
        )

    @property
    def offered_tools(self) -> list[ToolSpec]:
        """The tool definitions to send with the next model request."""
        offered = {
            name: tool
            for name, tool in self.tools.items()
            if tool.is_offered_to(self.agent) and tool.is_offered_in(self.area)
        }
        names = (spec.name for spec in catalog.offered_specs(offered, self.entries))
        return [spec for name in names if (spec := offered[name].spec_at(self.run.address))]

    @cached_property
    def _downstream_token(self) -> str | None:
        stored = self.run.downstream_token
        return stored and self.config.cipher.decrypt(stored)

    def mask(self, text: str) -> str:
        """Mask the known secrets, and the caller's downstream token."""
        if token := self._downstream_token:
            text = Secrets([token]).mask(text)
        return self.config.secrets.mask(text)

    def write_at_checkpoint(self, write: Write) -> None:
        """Queue a change to the stored run for the turn's next commit."""
        self._pending_writes.append(write)

    def require_commit(self) -> None:
        """Make the next checkpoint commit, and so check the budgets, even if nothing is new."""
        self._commit_due = True

    def count_usage(self, usage: Usage, *, is_context: bool) -> None:
        """Count a model call's usage.

        With `is_context`, the call's token count is also kept as the estimated size of the next
        request.
        """
        self._unsaved_usage += usage
        if is_context:
            self._context_tokens = usage.counted

    def expose(self, exposure: Exposure) -> None:
        """Count text that the next model request holds besides the history."""
        self._exposure |= exposure
        self._exposure_at_call |= exposure

    async def prepare_for_model(self) -> None:
        """Commit, and unpack the files of any steering instructions that have arrived."""
        await self.checkpoint()
        while files := steered_files(self.run)[self._steered_files :]:
            await self.record_with_files("", files, kind="aside")
            self._steered_files += len(files)
            await self.checkpoint()
        self._exposure_at_call = self._exposure

    def enter(self, node: str) -> None:
        """Move to another graph node."""
        self.graph_node, self.visits = node, self.visits + 1
        now = clock.now()
        self.write_at_checkpoint(lambda work, run: work.emit(run, "phase", {"phase": node}, at=now))

    def record(self, message: Message, kind: EntryKind = "message") -> None:
        """Append a message to the ledger at the next commit."""
        self.write_at_checkpoint(lambda work, run: work.record(run, message, kind))

    async def record_with_files(
        self,
        text: str,
        files: Sequence[Json],
        links: tuple[str, ...] = (),
        kind: EntryKind = "message",
    ) -> None:
        """Unpack attachments, and record them with this text as a message from the user."""
        unpacked = await self._unpack(files)
        content = f"{text}\n\n{unpacked.text}".strip()
        self.record(Message("user", content, images=unpacked.images, links=links), kind)
        for notice in unpacked.notices:
            self.warn(notice)

    def warn(self, text: str) -> None:
        """Show the sender a warning from Sayso itself, in the chat and as an event."""
        self.write_at_checkpoint(lambda work, run: results.warn(work, run, text))

    def send_file(self, file: File) -> None:
        self.write_at_checkpoint(lambda work, run: results.send_file(work, run, file))

    def record_calls(self, message: Message) -> None:
        """Record a model's message with tool calls, and add its calls to the journal."""
        self.record(message)
        self.write_at_checkpoint(partial(progress.add_remark, text=message.content))
        self.unsent_text = join_paragraphs(
            self.unsent_text, self.config.secrets.mask(message.content.strip())
        )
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
        """Set a call's outcome. `ran` is False if the call was refused before it started."""
        step = self.journal[call_id]
        if outcome.status == "failed" and not (ran or step.attempts):
            outcome = replace(outcome, failure="not_run")
        # Mask before any clipping, because half a secret would no longer be recognised.
        outcome = replace(outcome, text=self.mask(fix_surrogates(outcome.text)))
        log.debug("%s %s: %.120r", step.call.tool, "ok" if outcome.ok else "failed", outcome.text)
        self.journal[call_id] = replace(step, outcome=outcome)
        self.write_at_checkpoint(
            partial(results.announce_result, step=step, outcome=outcome, at=clock.now())
        )
        self.write_at_checkpoint(
            partial(call_audit.record_result, step=step, outcome=outcome, ran=ran)
        )
        if ran:
            self._exposure |= self.tools[step.call.tool].exposure

    def drop_calls(self) -> None:
        """Run no more of the journal's calls, and record a result for each."""
        steps, self.journal = tuple(self.journal.values()), {}
        self.write_at_checkpoint(lambda work, run: results.close_journal(work, run, steps))

    def set_plan(self, plan: Plan) -> None:
        self.plan = plan
        self.write_at_checkpoint(lambda work, run: results.store_plan(work, run, plan))

    async def checkpoint(self, starting: Sequence[str] = ()) -> None:
        """Commit the turn, and mark the calls in `starting` as started.

        Raises `Released` if the run was suspended or stopped instead, if the node is draining, or
        if the settings have been reloaded. The next claim then goes on with the new settings.
        """
        if not (self._pending_writes or starting or self._commit_due or self.is_outdated):
            return
        steps = [self.journal[call_id] for call_id in starting]
        started = {step.call.id: replace(step, attempts=step.attempts + 1) for step in steps}

        def continue_run(work: UnitOfWork, run: Run) -> None:
            if work.node.dispatcher.draining or self.is_outdated:
                work.move(run, Status.QUEUED)
                work.wake(run.session_id)
                return
            if not steps and run.uses_model and (question := _over_budget(work, run, self.agent)):
                decisions.ask(work, run, question)
                return
            # Removing a person stops their runs, but can miss one that was accepted at the same
            # moment. So check again before starting a call.
            if steps and identity.is_removed(work.tx, run.tenant, run.sender_id):
                raise Forbidden(Text("{name} no longer has access.", name=run.sender.name))
            for step in steps:
                work.emit(run, "tool_call_start", results.call_started(work, step))
                call_audit.record_call(work, run, step, "execution")
            if started and run.checkpoint:
                journal = tuple((self.journal | started).values())
                work.change(run, checkpoint=replace(run.checkpoint, journal=journal))
            if not self.journal:
                results.take_steering(work, run)
            work.move(run, Status.RUNNING)

        has_progressed = bool(self._pending_writes or steps)
        if await self.commit(continue_run, has_progressed=has_progressed) != Status.RUNNING:
            raise Released
        self.journal |= started

    async def commit(self, then: Write, *, has_progressed: bool = True) -> Status:
        """Store the turn, and call `then` in the same transaction to set the run's next status.

        If a pause was requested, the run is suspended and `then` is not called. Progress resets the
        run's count of crashes. Returns the new status.
        """
        checkpoint = replace(
            self.claim.checkpoint,
            node=self.graph_node,
            state=self._save_state(),
            visits=self.visits,
            journal=tuple(self.journal.values()),
            permits=tuple(self.permits),
            said=self.unsent_text,
            awaits_workspace=False,
            steered_files=self._steered_files,
            instructions_key=self.instructions_key,
        )

        def job(work: UnitOfWork) -> tuple[Run, Session, list[Entry]]:
            run = self._store_pending(work)
            work.change(run, checkpoint=checkpoint, crashes=0 if has_progressed else run.crashes)
            if run.status == Status.PAUSE_REQUESTED:
                lifecycle.suspend(work, run)
            else:
                then(work, run)
                progress.show_if_due(work, run)
            return run, work.lock_session(run.session_id), work.entries

        stored, session, entries = await self.write(job)
        self.run.attachments, self._exposure = stored.attachments, session.exposure
        self.unsent_text = progress.without_remarks(stored, self.unsent_text)
        self.entries += entries
        self._saved_tokens += self._unsaved_usage.total
        self._pending_writes, self._unsaved_usage, self._commit_due = [], Usage(), False
        return stored.status

    async def fail(self, error: str) -> None:
        """Store the turn's pending changes, and end the run with this error."""

        def job(work: UnitOfWork) -> None:
            run = self._store_pending(work)
            last = run.checkpoint or self.claim.checkpoint
            # If the last checkpoint had pending calls, some may have run since then. An empty node
            # name makes a retry start the graph over.
            node = "" if last.journal else last.node
            journal = tuple(self.journal.values())
            run.checkpoint = replace(last, node=node, journal=journal, said=self.unsent_text)
            lifecycle.fail(work, run, error)

        try:
            await self.write(job)
        except Released:
            raise
        except Exception:  # The pending changes may themselves be the cause of the failure.
            log.exception("The run's last step could not be stored")
            await self.write(lambda work: lifecycle.fail(work, self.lock_run(work), error))

    async def record_remaining_usage(self) -> None:
        """Record usage that no commit has stored, as when a run is stopped during a model call.

        A worker that has lost the fence records nothing.
        """

        def job(work: UnitOfWork) -> None:
            run = work.lock_run(self.run.id, self.run.session_id)
            has_fence = work.lock_session(run.session_id).run_version == self.run.run_version
            # If the stored total differs, a commit that was under way at the cancellation has
            # already recorded this usage.
            if has_fence and run.usage.total == self._saved_tokens:
                budget.spend(work, run.sender, self.agent, self._unsaved_usage)
                work.tx.runs.update({"id": run.id}, usage=run.usage + self._unsaved_usage)

        if self._unsaved_usage.total:
            with contextlib.suppress(NotFound, StoreUnavailable):
                await self.services.transactions.write(job, order_key=self.run.session_id)

    async def write(self, job: Callable[[UnitOfWork], T]) -> T:
        """Commit a job after this worker's earlier jobs.

        Those may still be running, because cancelling a caller does not cancel its job.
        """
        return await self.services.transactions.write_with_retry(job, order_key=self.run.session_id)

    def lock_run(self, work: UnitOfWork) -> Run:
        """Lock and return the stored run. Raises `Released` if this worker no longer holds it."""
        try:
            run = work.lock_run(self.run.id, self.run.session_id)
        except NotFound:
            raise Released from None
        has_fence = work.lock_session(run.session_id).run_version == self.run.run_version
        if not has_fence or run.status not in WORKING:
            raise Released
        return run

    async def _unpack(self, files: Sequence[Json]) -> Unpacked:
        """Fetch and unpack attachments. A message is stored before its files are downloaded."""
        unpacker, node = self.services.unpacker, self.services.node
        if unpacker is None:
            return Unpacked("[Files were attached, but you cannot open any. Say so.]")
        await self.workspace.open(self.config.snapshots)
        if (channel := self.run.channel) is None:
            return await unpacker.unpack(files, self.tool_context, None)
        if (channel_sender := node.senders.get(channel)) is None:
            raise ChannelMoved
        node.downloads[channel] += 1
        try:
            return await unpacker.unpack(files, self.tool_context, channel_sender.download)
        finally:
            node.downloads[channel] -= 1

    def _store_pending(self, work: UnitOfWork) -> Run:
        run = self.lock_run(work)
        for write in self._pending_writes:
            write(work, run)
        budget.spend(work, run.sender, self.agent, self._unsaved_usage)
        session = work.lock_session(run.session_id)
        session.context = self._context_tokens or session.context
        session.exposure |= self._exposure
        work.change(run, usage=run.usage + self._unsaved_usage)
        return run


def _over_budget(work: UnitOfWork, run: Run, agent: Agent) -> decisions.Question | None:
    """Return the question whether to extend a budget, if one is used up."""
    budgets = budget.budgets(work, run.sender, agent)
    if (reason := budget.why_exhausted(work, budgets)) is None:
        return None
    policy = Policy((OPERATOR.id,) if budget.needs_operator(budgets) else ())
    task = Text("It is answering “{task}”.", task=projection.clip(run.content, 200))
    offer = "Extend adds half of the daily limit, for today."
    return decisions.Question("budget", sentences(reason, task, offer), policy)
