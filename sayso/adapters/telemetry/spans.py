"""Spans for metrics and tracing, built from the engine's stored events.

Each span is emitted once, when it ends. Times are in seconds since the epoch.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.records import Agent, Decision, Event, Run
from sayso.runtime.core.values import Json, Usage
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.tools import catalog
from sayso.runtime.tools.toolbox import Toolbox


@dataclass(slots=True)
class Span:
    run: Run
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return max(self.end - self.start, 0)


@dataclass(slots=True)
class QueueSpan(Span):
    """The time from a message being accepted until its run starts."""


@dataclass(slots=True)
class RunSpan(Span):
    """The time from a message being accepted until its run ends, including any suspension."""

    agent: Agent | None


@dataclass(slots=True)
class ModelCallSpan(Span):
    """One attempt at a model call. Each retry or fallback has its own span."""

    entry: str  # The model's name in the settings.
    first_token: float | None  # In seconds after `start`.
    usage: Usage
    error: str | None


@dataclass(slots=True)
class ToolCallSpan(Span):
    call_id: str
    tool: str  # This is `unknown` if the model called a tool that does not exist.
    ok: bool
    arguments: Json | None  # None if the call started before this process did.
    result: str


@dataclass(slots=True)
class ApprovalSpan(Span):
    decision: Decision


Sink = Callable[[Span], None]


class SpanBuilder:
    """Turns committed events into spans, and passes each span to every sink."""

    def __init__(
        self, tools: Toolbox, faults: Faults, *sinks: Sink, agents_in: Store | None = None
    ) -> None:
        """If `agents_in` is given, each run's agent is looked up in it when the run ends."""
        self._tools, self._faults, self._sinks, self._store = tools, faults, sinks, agents_in
        # The start events of unfinished tool calls, by run id and call id.
        self._calls: dict[str, dict[str, Event]] = {}
        self._lookups: set[asyncio.Task[None]] = set()

    def observe(self, event: Event, run: Run, decision: Decision | None) -> None:
        """Handle an event that has been committed."""
        try:
            self._handle(event, run, decision)
        except Exception as error:  # A telemetry error must never affect the run.
            self._faults.report("telemetry", error)

    async def finish(self) -> None:
        """Wait for the spans whose agents are still being looked up."""
        await asyncio.gather(*self._lookups)

    def _handle(self, event: Event, run: Run, decision: Decision | None) -> None:
        match event.type:
            case "run_started":
                self._emit(QueueSpan(run, run.created_at, event.created_at))
            case "complete" | "error" | "cancel" if self._store:
                self._lookups.add(
                    task := asyncio.create_task(self._emit_with_agent(self._store, run, event))
                )
                task.add_done_callback(self._lookups.discard)
            case "complete" | "error" | "cancel":
                self._emit(RunSpan(run, run.created_at, event.created_at, None))
            case "model_call":
                self._emit(_model_call(run, event))
            case "tool_call_start" | "tool_call_end":
                self._track_tool_call(run, event)
            # A sub-agent's request is reported in its own run and in the top-level run. Count it
            # once.
            case "approval_resolved" if decision and decision.run_id == run.id:
                self._emit(ApprovalSpan(run, decision.created_at, event.created_at, decision))

    async def _emit_with_agent(self, store: Store, run: Run, event: Event) -> None:
        def agent_of_run(tx: Tx) -> Agent | None:
            session = tx.sessions.get(id=run.session_id)
            return tx.agents.get(id=session.agent_id) if session else None

        agent = None
        with contextlib.suppress(StoreUnavailable), self._faults.isolate("telemetry"):
            agent = await store.read(agent_of_run)
        self._emit(RunSpan(run, run.created_at, event.created_at, agent))

    def _track_tool_call(self, run: Run, event: Event) -> None:
        data, started = event.data, self._calls.setdefault(run.id, {})
        if event.type == "tool_call_start":
            started.setdefault(data["callId"], event)
            return
        start = started.pop(data["callId"], event)
        if not started:
            del self._calls[run.id]
        known = data["tool"] in self._tools or data["tool"] == catalog.NAME
        self._emit(
            ToolCallSpan(
                run,
                start.created_at,
                event.created_at,
                call_id=data["callId"],
                tool=data["tool"] if known else "unknown",
                ok=data["ok"],
                arguments=start.data.get("arguments"),
                result=data["result"],
            )
        )

    def _emit(self, span: Span) -> None:
        if isinstance(span, RunSpan):
            self._calls.pop(span.run.id, None)
        for sink in self._sinks:
            try:
                sink(span)
            except Exception as error:
                self._faults.report("telemetry", error)


def _model_call(run: Run, event: Event) -> ModelCallSpan:
    data, used = event.data, event.data["usage"]
    return ModelCallSpan(
        run,
        event.created_at - data["seconds"],
        event.created_at,
        entry=data["model"],
        first_token=data["firstTokenSeconds"],
        usage=Usage(
            used["promptTokens"], used["completionTokens"], used["cachedTokens"], used["cost"]
        ),
        error=data["error"],
    )
