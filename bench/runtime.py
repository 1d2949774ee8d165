"""The engine's own CPU for a durably stored turn with one tool call, beside LangGraph's.

    .tools/bin/uv run --inexact --group bench python -m bench.runtime

Both get an instant model and an instant tool, a SQLite file, and a new conversation each turn.
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import uvloop
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from sayso.adapters.store import database
from sayso.adapters.store.sqlite import SqliteStore
from sayso.adapters.telemetry.metrics import Metrics
from sayso.adapters.telemetry.spans import SpanBuilder
from sayso.adapters.tools.clock import CurrentTime
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.values import Message, ToolCall, Usage, new_id
from sayso.runtime.ports.model import Completion
from tests.support.engines import bare_engine, chat

ROUNDS, TURNS = 7, 200
QUESTION, ANSWER = "What time is it?", "It is late."


class OurModel:
    name, context_tokens = "instant", 128_000

    async def complete(self, request, listener):
        if request.messages[-1].role == "tool":
            listener.write(ANSWER)
            return Completion(Message("assistant", ANSWER), Usage(10, 5))
        calls = (ToolCall(new_id(), "current_time", {}),)
        return Completion(Message("assistant", calls=calls), Usage(10, 5))


class TheirModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self

    async def _agenerate(self, messages, *args, **options):
        calls = [{"name": "current_time", "args": {}, "id": new_id()}]
        reply = (
            AIMessage(ANSWER) if messages[-1].type == "tool" else AIMessage("", tool_calls=calls)
        )
        return ChatResult(generations=[ChatGeneration(message=reply)])


@tool
async def current_time() -> str:
    """The current date and time."""
    return time.ctime()


async def ours(folder):
    database.prepare(path := folder / "sayso.db")
    engine = bare_engine(
        SqliteStore(path), OurModel(), [CurrentTime()], folder, Limits(messages_per_minute=None)
    )
    config, node = engine.config, engine.node
    metrics = Metrics(engine.store, node, config.models, config.tools)  # As in every gateway.
    node.hub.listeners.append(SpanBuilder(config.tools, node.faults, metrics.count).observe)
    await engine.start()

    async def turn():
        assert (await chat(engine, QUESTION)).answer == ANSWER

    return turn


def theirs(saver):
    agent = create_agent(TheirModel(messages=iter(())), [current_time], checkpointer=saver)
    threads = itertools.count()

    async def turn():
        config = {"configurable": {"thread_id": next(threads)}}
        state = await agent.ainvoke({"messages": [("user", QUESTION)]}, config)
        assert state["messages"][-1].content == ANSWER

    return turn


async def cpu_ms(turn):
    began = time.process_time()
    for _ in range(TURNS):
        await turn()
    return (time.process_time() - began) * 1000 / TURNS


async def main(folder):
    async with AsyncSqliteSaver.from_conn_string(str(folder / "langgraph.db")) as saver:
        turns = {"Sayso": await ours(folder), "LangGraph": theirs(saver)}
        rounds = [
            {name: await cpu_ms(turn) for name, turn in turns.items()} for _ in range(ROUNDS + 1)
        ]
    del rounds[0]  # Warming up.
    rows = {f"{name}, CPU ms a turn": [r[name] for r in rounds] for name in turns}
    rows["Ratio"] = [r["Sayso"] / r["LangGraph"] for r in rounds]
    for title, values in rows.items():
        print(f"{title}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(main(Path(scratch)))
