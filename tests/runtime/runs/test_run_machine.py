"""Any order of messages, decisions, controls and crashes keeps the engine's promises.

The engine and SQLite are real. The model and the tool wait until the test lets them go on, so
each rule meets runs in every state, and a failing sequence can be replayed.
"""

import asyncio
import contextlib
import shutil
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from sayso.adapters.store import database
from sayso.adapters.store.sqlite import SqliteStore
from sayso.runtime.approvals import cards
from sayso.runtime.core.errors import Refused
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.records import LAST_EVENTS
from sayso.runtime.core.states import ACTIVE, ENDED, SUSPENDED, WORKING, Status
from sayso.runtime.core.values import OPERATOR, Message, ToolCall, new_id
from sayso.runtime.models import projection
from sayso.runtime.ports.model import Completion, ModelError
from sayso.runtime.ports.tool import CallInfo, Tool, ToolSpec
from sayso.runtime.runs.submissions import Submission
from tests.support.engines import bare_engine


@cache
def empty_database():
    with tempfile.TemporaryDirectory() as folder:
        database.prepare(path := Path(folder, "sayso.db"))
        return path.read_bytes()


class Outside(Tool):
    """The model and the one tool: all that the engine can wait for."""

    name, context_tokens = "puppet", 100_000
    spec = ToolSpec("act", "Has a side effect.", {})

    def __init__(self):
        self.waiting, self.effects = [], Counter()

    async def _turn(self):
        self.waiting.append(future := asyncio.get_running_loop().create_future())
        try:
            return await future
        finally:
            self.waiting.remove(future)

    async def complete(self, request, listener):
        owed = []
        for message in request.messages:
            assert message.call_id == (owed.pop(0) if owed else None)
            owed += [call.id for call in message.calls]
        assert not owed and projection.tokens(request)
        if (calls := await self._turn()) is None:
            raise ModelError("It is down.")
        made = tuple(ToolCall(id_ := new_id(), "act", {"id": id_}) for _ in range(calls))
        return Completion(Message("assistant", "words", made))

    def describe_call(self, arguments, context):
        return CallInfo(arguments)

    async def run(self, arguments, context):
        self.effects[arguments["id"]] += 1
        await self._turn()
        return "done"


class RunMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        (self.folder / "sayso.db").write_bytes(empty_database())
        self.loop, self.outside = asyncio.new_event_loop(), Outside()
        self.accepted, self.ended, self.permits = {}, {}, Counter()
        self.boot()

    def boot(self):
        self.store = SqliteStore(self.folder / "sayso.db")
        self.engine = bare_engine(
            self.store, self.outside, [self.outside], self.folder, Limits(max_queued_per_session=3)
        )
        self.do(self.engine.start())

    def do(self, action):
        """Act, and let the engine go on until it waits only for the outside. None if refused."""

        async def act_and_settle():
            result = None
            with contextlib.suppress(Refused):
                result = await action
            while True:
                for _ in range(8):
                    await asyncio.sleep(0)
                lanes = self.engine.node.dispatcher._working
                if not self.store._flusher and len(lanes) == len(self.outside.waiting):
                    return result
                if self.store._flusher:  # Spinning would take the CPU from the commit's thread.
                    await asyncio.wait([self.store._flusher])

        return self.loop.run_until_complete(asyncio.wait_for(act_and_settle(), 30))

    def rows(self, table, **where):
        return self.loop.run_until_complete(
            self.store.read(lambda tx: getattr(tx, table).find(**where))
        )

    def die(self):
        """Nothing more is written from here on, as after `kill -9`."""

        async def never(job, **_):
            raise asyncio.CancelledError

        async def die():
            self.store.write = never
            self.engine.node.dispatcher._started = False
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self.store.close()

        self.loop.run_until_complete(die())

    def pick(self, items, index):
        return items[index % len(items)]

    @rule(chat=st.sampled_from("ab"), number=st.integers(0, 20), edit=st.integers(0, 30))
    def send(self, chat, number, edit):
        earlier = [run for (c, _), run in self.accepted.items() if c == chat]
        submission = Submission(
            sender=OPERATOR,
            agent=1,
            content="hello",
            conversation=chat,
            client_message_id=str(number),
            replaces=earlier[edit].turn_id if 0 < edit < min(len(earlier), 3) else None,
        )
        run = self.do(self.engine.submit_local(submission))
        first = self.accepted.setdefault((chat, number), run)
        if first.id != run.id:  # Only a message that was refused is taken again.
            assert self.rows("runs", id=first.id)[0].refused
            self.accepted[chat, first.id], self.accepted[chat, number] = first, run

    @precondition(lambda self: self.outside.waiting)
    @rule(index=st.integers(0, 1), calls=st.sampled_from([1, 1, 2, 2, 0, None]))
    def let_the_outside_answer(self, index, calls):
        self.pick(self.outside.waiting, index).set_result(calls)
        self.do(asyncio.sleep(0))

    @precondition(lambda self: self.rows("decisions"))
    @rule(index=st.integers(0, 3), choice=st.sampled_from([0, 0, 0, 1, 2]), pending=st.booleans())
    def decide(self, index, choice, pending):
        asked = (pending and self.rows("decisions", status="pending")) or self.rows("decisions")
        decision = self.pick(asked[::-1], index)
        choice = self.pick(list(cards.CHOICES[decision.kind]), choice)
        settled = self.do(self.engine.decide(decision.id, OPERATOR, choice))
        assert bool(settled) == (decision.status == "pending")
        if settled and choice in ("approve", "retry"):
            self.permits[decision.call.id] += 1

    @precondition(lambda self: self.accepted)
    @rule(index=st.integers(0, 5), action=st.sampled_from(["pause", "resume", "cancel", "steer"]))
    def control(self, index, action):
        run = self.pick(list(self.accepted.values()), index)
        detail = "faster" if action == "steer" else run.client_message_id if index > 2 else None
        self.do(getattr(self.engine, action)(run.session_id, OPERATOR, detail))

    @precondition(lambda self: self.outside.waiting)
    @rule()
    def crash(self):
        self.die()
        self.boot()

    @invariant()
    def no_effect_runs_without_a_say_so_of_its_own(self):
        assert all(count <= self.permits[call] for call, count in self.outside.effects.items())

    @invariant()
    def every_run_is_kept_and_is_ended_at_work_or_waiting_for_someone(self):
        runs = self.rows("runs")
        assert {run.id for run in runs} == {run.id for run in self.accepted.values()}
        pending = {decision.id for decision in self.rows("decisions", status="pending")}
        assert pending == {run.decision_id for run in runs if run.decision_id}
        working = Counter(run.session_id for run in runs if run.status in WORKING)
        assert set(working.values()) <= {1} and len(working) == len(self.outside.waiting)
        for run in runs:
            assert self.ended.get(run.id, run.status) == run.status
            if run.status in ENDED:
                self.ended[run.id] = run.status
            assert run.status != Status.QUEUED or working[run.session_id]
            assert (run.status in SUSPENDED) == bool(run.decision_id or run.pause_reason)

    @invariant()
    def ledgers_and_traces_have_no_gap_and_no_repeat(self):
        for session in self.rows("sessions"):
            entries = self.rows("entries", session_id=session.id, order="seq")
            events = self.rows("events", session_id=session.id, order="seq")
            assert [entry.seq for entry in entries] == list(range(1, session.last_entry + 1))
            assert [event.seq for event in events] == list(range(1, session.last_event + 1))
            results = Counter(entry.message.call_id for entry in entries)
            for entry in entries:
                for call in entry.message.calls:
                    assert results[call.id] == 1 or (
                        not results[call.id] and entry.run_id not in self.ended
                    )
            ends = Counter(e.run_id for e in events if e.type in LAST_EVENTS and e.type != "paused")
            assert ends == {r.id: 1 for r in self.rows("runs", session_id=session.id, status=ENDED)}

    def teardown(self):
        try:
            while self.outside.waiting:
                self.let_the_outside_answer(0, 0)
            assert not self.rows("runs", status=ACTIVE)
            assert not [run for run in self.rows("runs") if "Sayso itself" in (run.error or "")]
        finally:
            self.die()
            self.loop.close()
            shutil.rmtree(self.folder)


TestRunMachine = RunMachine.TestCase
TestRunMachine.settings = settings(
    derandomize=True,
    deadline=None,
    max_examples=40,
    stateful_step_count=50,
    suppress_health_check=list(HealthCheck),
)
