"""Judges a coding agent's permission requests, and keeps its calls in the journal.

Sayso runs none of these calls. An approved step therefore stays in the journal until the agent
makes exactly that call again, which uses the approval up.
"""

from dataclasses import replace
from functools import partial

from sayso.runtime.approvals import call_audit
from sayso.runtime.core.records import Outcome, Run, Step
from sayso.runtime.core.values import Message, ToolCall, join_paragraphs, new_id
from sayso.runtime.execution import permission
from sayso.runtime.execution.coding import prompts
from sayso.runtime.execution.turn import Released, Turn
from sayso.runtime.ports.coding_process import AgentCall
from sayso.runtime.ports.tool import Tool
from sayso.runtime.runs import results
from sayso.runtime.runs.decisions import Question
from sayso.runtime.unit_of_work import UnitOfWork

MAX_SHOWN_RUNNING = 20  # Further calls that are made without asking are recorded when they end.
_ASKED_MIDWAY = Outcome(False, "The coding agent stopped to ask for permission.", failure="unknown")


class Calls:
    """The calls of one process of a coding agent."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._ids: dict[str, str] = {}  # The id of each call's step, by the agent's own id.
        self._unasked: set[str] = set()  # The running steps for which the agent has not asked.
        self.have_ended = False  # Whether a call has ended since the driver last cleared this.

    @property
    def running(self) -> list[str]:
        return [key for key, step in self._turn.journal.items() if step.attempts]

    def report_open_calls(self) -> None:
        """Tell the agent about the calls that were open when its last process ended."""
        for step in list(self._turn.journal.values()):
            if step.approved and not (step.attempts or step.outcome):
                prompts.tell(self._turn, prompts.about_approval(step))
                continue
            if outcome := step.outcome:
                self._move_to_ledger(step.call.id)
            else:
                outcome = results.CUT_SHORT if step.attempts else results.NOT_RUN
                self._close(step.call.id, outcome)
            call = step.call
            prompts.tell(self._turn, prompts.about_result(call.tool, call.arguments, outcome))
        self.have_ended = False

    async def judge(self, call: AgentCall) -> Outcome | Question | None:
        """Judge a request. Returns None if the call may run, and its start has been committed."""
        turn = self._turn
        step = self._step_to_judge(call)
        checked = permission.check(turn, step)
        if isinstance(checked, Question):
            checked = await permission.apply_existing_approval(turn, checked)
        if isinstance(checked, Outcome):
            self._close(step.call.id, checked)
        if not isinstance(checked, Tool):
            return checked
        await turn.checkpoint(starting=[step.call.id])
        if not turn.services.node.may_act:
            raise Released
        return None

    def note_running(self, call: AgentCall) -> None:
        """Record a call that the agent has started without asking. It uses up any approval."""
        has_room = len(self.running) < MAX_SHOWN_RUNNING
        if call.id not in self._ids and (has_room or self._approved_step(call)):
            self._record_unasked(call)

    def note_end(self, call: AgentCall, outcome: Outcome) -> None:
        if call.id not in self._ids:
            self._record_unasked(call)
        if (call_id := self._ids.pop(call.id)) in self.running:
            self._close(call_id, outcome)

    def cut_short(self) -> None:
        """Close the calls that are still running, because the process has ended."""
        for call_id in self.running:
            self._close(call_id, results.CUT_SHORT)

    def _record_unasked(self, call: AgentCall) -> None:
        step = replace(self._step_for(call), attempts=1)
        self._turn.journal[step.call.id] = step
        self._unasked.add(step.call.id)

        def announce(work: UnitOfWork, run: Run) -> None:
            work.emit(run, "tool_call_start", results.call_started(work, step))
            call_audit.record_call(work, run, step, "execution", asked=False)

        self._turn.write_at_checkpoint(announce)

    def _step_to_judge(self, call: AgentCall) -> Step:
        """An agent may report a call as running before it asks. That call keeps its approval."""
        if (call_id := self._ids.get(call.id, "")) not in self.running:
            return self._step_for(call)
        early, was_unasked = self._turn.journal[call_id], call_id in self._unasked
        self._close(call_id, _ASKED_MIDWAY)
        step = self._step_for(call)
        if was_unasked and early.approved and _is_for(early, call):
            step = self._turn.journal[step.call.id] = replace(early, call=step.call, attempts=0)
        return step

    def _step_for(self, call: AgentCall) -> Step:
        """Return the approved step for exactly this call, or else add a new one to the journal."""
        turn = self._turn
        if step := self._approved_step(call):
            send_text(turn)
        else:
            new = ToolCall(f"call_{new_id()[-20:]}", call.tool, call.arguments)
            turn.record_calls(Message("assistant", take_text(turn), calls=(new,)))
            step = turn.journal[new.id]
        self._ids[call.id] = step.call.id
        return step

    def _approved_step(self, call: AgentCall) -> Step | None:
        unused = (
            step for step in self._turn.journal.values() if step.approved and not step.attempts
        )
        return next((step for step in unused if _is_for(step, call)), None)

    def _close(self, call_id: str, outcome: Outcome) -> None:
        self._turn.finish_call(call_id, outcome)
        self._move_to_ledger(call_id)
        self._unasked.discard(call_id)
        self.have_ended = True

    def _move_to_ledger(self, call_id: str) -> None:
        step = self._turn.journal.pop(call_id)
        self._turn.write_at_checkpoint(partial(results.close_journal, journal=[step]))


def _is_for(step: Step, call: AgentCall) -> bool:
    return (step.call.tool, step.call.arguments) == (call.tool, call.arguments)


def take_text(turn: Turn) -> str:
    """Return what the agent has said since its last call, and start a new draft."""
    turn.draft.flush()
    text = turn.draft.text.strip()
    turn.draft.restart()
    return text


def send_text(turn: Turn) -> None:
    """Keep what the agent has said since its last call, for the history and the next reply."""
    if text := take_text(turn):
        turn.record(Message("assistant", text))
        turn.unsent_text = join_paragraphs(turn.unsent_text, text)
