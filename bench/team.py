"""What rules, waiting approvals and the audit log cost.

.venv/bin/python -m bench.team
"""

import asyncio
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import uvloop

from sayso.adapters.store import database
from sayso.adapters.store.sqlite import SqliteStore
from sayso.adapters.tools.files import ListFiles, WriteFile
from sayso.runtime.approvals.guard import Asker, Guard, Rule, scope_key
from sayso.runtime.audit import chain, reports
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.values import OPERATOR, Message, ToolCall, Usage, new_id
from sayso.runtime.ports.model import Completion
from sayso.runtime.ports.tool import CallInfo
from tests.support.engines import bare_engine, chat

ROUNDS, TURNS, RULES = 9, 100, 1000
PENDING, IDLE_SECONDS = 10_000, 20
ARGUMENTS = {"list_files": {"path": "."}, "write_file": {"path": "a.txt", "content": "a"}}


class Model:
    """Calls the tool that the message names, if it names one."""

    name, context_tokens = "instant", 128_000

    async def complete(self, request, listener):
        if (said := request.messages[-1].content) in ARGUMENTS:
            calls = (ToolCall(new_id(), said, ARGUMENTS[said]),)
            return Completion(Message("assistant", calls=calls), Usage(10, 5))
        return Completion(Message("assistant", "Done."), Usage(10, 5))


async def engine_in(folder, rules=()):
    folder.mkdir()
    database.prepare(path := folder / "sayso.db")
    engine = bare_engine(
        SqliteStore(path),
        Model(),
        [ListFiles(), WriteFile()],
        folder,
        Limits(messages_per_minute=None),
        rules,
    )
    await engine.start()
    return engine


def rules_for_one_tool():
    """None fits, so each must be ruled out: by a prefix, an inner stretch, a suffix or a person."""
    shapes = ("team-{}/*", "*/secret-{}/*", "*.ext{}")
    rules = [Rule("list_files", "deny", {"path": shapes[n % 3].format(n)}) for n in range(900)]
    people = (frozenset({scope_key("person", f"web:{n}")}) for n in range(RULES - len(rules)))
    return rules + [Rule("list_files", "deny", scope=(keys,)) for keys in people]


async def turn_ms(engine, message):
    began = time.process_time()
    for _ in range(TURNS):
        assert (await chat(engine, message)).answer == "Done."
    return (time.process_time() - began) * 1000 / TURNS


def verdict_ms(guard):
    spec, call = ListFiles().spec, CallInfo({"path": "src/service/handlers"})
    began = time.process_time()
    for _ in range(2000):
        assert guard.judge(spec, call, Asker(OPERATOR, 1, "assistant")).action == "allow"
    return (time.process_time() - began) / 2


async def rules(folder):
    """The difference is too small to see between whole turns, so the verdict is timed alone."""
    engine, none, many = await engine_in(folder / "rules"), Guard(), Guard(rules_for_one_tool())
    calls, added = [], []
    for _ in range(ROUNDS):
        calls.append(await turn_ms(engine, "list_files") - await turn_ms(engine, "hi"))
        added.append(verdict_ms(many) - verdict_ms(none))
    call, extra = statistics.median(calls), statistics.median(added)
    print(f"A tool call adds {call:.2f} ms of CPU to a turn")
    print(f"{RULES:,} rules for that tool add {extra:.3f} ms, which is {extra / call:.1%}")


async def idle(folder):
    engine = await engine_in(folder / "idle")
    standing = asyncio.create_task(engine.run())
    for waiting in (0, PENDING):
        for _ in range(waiting // 100):
            await asyncio.gather(*(chat(engine, "write_file") for _ in range(100)))
        assert await engine.read(lambda tx: tx.decisions.count(status="pending")) == waiting
        await asyncio.sleep(1)
        began = time.process_time()
        await asyncio.sleep(IDLE_SECONDS)
        used = (time.process_time() - began) * 1000
        print(f"{waiting:,} pending approvals: {used:.1f} ms of CPU in {IDLE_SECONDS} s")
    standing.cancel()


def audit(folder):
    database.prepare(path := folder / "audit.db")
    written = 0
    for size in (100_000, 1_000_000):
        with database.transaction(path, write=True) as tx:
            for n in range(written, written := size):
                facts = {"run": new_id(), "tool": "shell"}
                chain.append(tx, "default", "execution", f"web:{n % 500}", facts, f"command {n}")
        with database.transaction(path, write=False) as tx:
            began = time.process_time()
            assert reports.verify(reports.entries(tx)).startswith(f"{size}:")
            seconds = time.process_time() - began
            tracemalloc.start()
            reports.verify(reports.entries(tx))
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
        print(f"Verifying {size:,} entries: {seconds:.1f} s of CPU, {peak:.1f} MiB at most")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(rules(Path(scratch)))
        uvloop.run(idle(Path(scratch)))
        audit(Path(scratch))
