"""Makes two transactions on PostgreSQL overlap in a chosen way, the same on every run."""

import asyncio
import inspect
import re
from dataclasses import replace

import psycopg
import pytest
from sqlalchemy.util import await_only

from sayso.adapters.store.postgres.sql import READ_WRITE, PostgresSql
from sayso.runtime.core.errors import Refused
from sayso.runtime.core.values import OPERATOR, WEB, Address, Person
from sayso.runtime.runs.submissions import Submission, submit_local
from tests.fakes.model import call

ANN, BOB, CAT = (Person(WEB, name, name, "approver") for name in ("ann", "bob", "cat"))
MAX = Person(WEB, "max", "max")  # A member, who sends most of the messages.
# The channel `chat` has an admin and a member. No platform is connected to it.
CHAT_ADMIN, CHAT_MEMBER = Person("chat", "1", "Ada", "admin"), Person("chat", "2", "Mel")
GROUP = Address("chat", "group")

both_orders = pytest.mark.parametrize("swapped", [False, True], ids=["in order", "swapped"])


def message(content="hello", sender=MAX, **fields):
    """A job that accepts a message and returns its run."""
    submission = replace(Submission(sender=sender, agent=1, content=content), **fields)
    return lambda work: submit_local(work, submission)


def kinds(*outcomes):
    """The class of each outcome that is a refusal, and None for each that succeeded."""
    return tuple(type(one) if isinstance(one, Refused) else None for one in outcomes)


class Races:
    """A gateway that writes only what a test gives it. Its workers run only inside `work_off`."""

    def __init__(self, world, monkeypatch, watcher):
        self.world, self._monkeypatch, self._watcher = world, monkeypatch, watcher

    async def start(self, **settings):
        await self.world.start(ready=False, **settings)
        self.engine = engine = self.world.engine
        self.config, self.store, self.node = engine.config, engine.store, engine.node
        self.guard, self.transactions = engine.guard, engine.transactions
        self.write, self.read = engine.write, engine.read
        self.node.dispatcher._started = False
        for source in [*self.config.tools.starting]:  # Or the first run would wait for them.
            self.config.tools.supply(source, ())

    def limit(self, **limits):
        object.__setattr__(self.config, "limits", replace(self.config.limits, **limits))

    async def run(self, one, other, *, swapped=False, before=None):
        """Start `one`, hold it just before its COMMIT, and run `other` meanwhile.

        `one` goes on as soon as `other` has finished or waits for a lock. With `before`, it is
        held before its first statement that matches this pattern instead. `swapped` makes the two
        change places. Each is a job or a coroutine. Returns the result or the refusal of `one`,
        and that of `other`.

        Afterwards, `waited` says whether the second had to wait. `collided` says whether a job was
        run again for a duplicate key, which can hide that a lock is missing.
        """
        first, second = (other, one) if swapped else (one, other)
        self.collided = False
        held, release = asyncio.Event(), asyncio.Event()

        def pause(sql):
            if not held.is_set() and (sql._begin_sql or "").startswith(READ_WRITE):
                held.set()
                await_only(release.wait())

        def commit(sql, original=PostgresSql.commit):
            if before is None:
                pause(sql)
            original(sql)

        def execute(sql, how, text, *more, original=PostgresSql._execute):
            if before and re.search(before, text, re.DOTALL):
                pause(sql)
            try:
                original(sql, how, text, *more)
            except psycopg.errors.UniqueViolation:
                self.collided = True
                raise

        with self._monkeypatch.context() as patch:
            patch.setattr(PostgresSql, "commit", commit)
            patch.setattr(PostgresSql, "_execute", execute)
            tasks = [asyncio.create_task(self.outcome(first))]
            try:
                while not held.is_set():
                    assert not tasks[0].done(), f"It ended before it was held: {tasks[0].result()}"
                    await asyncio.sleep(0.001)
                tasks.append(asyncio.create_task(self.outcome(second)))
                while not (tasks[1].done() or await self._is_anyone_blocked()):
                    await asyncio.sleep(0.001)
                self.waited = not tasks[1].done()
            finally:
                release.set()
            outcomes = await asyncio.gather(*tasks)
        return tuple(reversed(outcomes) if swapped else outcomes)

    async def outcome(self, act):
        try:
            return await (act if inspect.isawaitable(act) else self.write(act))
        except Refused as refusal:
            return refusal

    async def _is_anyone_blocked(self):
        waiting = await self._watcher.execute("SELECT FROM pg_locks WHERE NOT granted")
        return waiting.rowcount > 0

    async def find(self, table, **where):
        return await self.read(lambda tx: getattr(tx, table).find(**where))

    async def fresh(self, table, record):
        """The record as it is stored now."""
        [found] = await self.find(table, id=record.id)
        return found

    async def change(self, table, where, **values):
        assert await self.write(lambda work: getattr(work.tx, table).update(where, **values))

    async def audited(self, kind):
        return await self.engine.read_audit(lambda tx: tx.audit.find(kind=kind, order="seq"))

    async def work_off(self):
        """Let the workers run until every run has ended or rests."""
        dispatcher = self.node.dispatcher
        dispatcher.start(dispatcher._worker, dispatcher._give_up)
        while dispatcher._working:
            await asyncio.wait([lane.task for lane in dispatcher._working.values()])
        dispatcher._started = False

    async def answered(self, content="hello", **fields):
        """The run of a message, once it has ended or rests."""
        run = await self.write(message(content, **fields))
        await self.work_off()
        return await self.fresh("runs", run)

    async def request(self, reply=None, **fields):
        """A run that rests on a request, and the request. By default it is about `remember`."""
        self.world.model.on("go", reply or call("remember", fact="Tea."), "done")
        run = await self.answered("go", **fields)
        [decision] = await self.find("decisions", id=run.decision_id)
        return run, decision

    async def reserved_tokens(self):
        return sum(row.reserved_tokens for row in await self.find("spending", holder="tenant"))

    def erase(self, person):
        return self.engine.erase(person.id, OPERATOR)
