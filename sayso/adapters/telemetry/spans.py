"""Stretches of a run's time, each told once, when it is over. Times are since the epoch.

Make spells from the stored events.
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
    """From when a message was accepted until its run began."""


@dataclass(slots=True)
class RunSpan(Span):
    """From when a message was accepted until its run ended, rests and restarts included."""

    agent: Agent | None


@dataclass(slots=True)
class ModelCallSpan(Span):
    """One attempt. A retry, or the fallback model, makes another."""

    entry: str  # Its name in the settings.
    first_token: float | None  # Seconds after the start.
    usage: Usage
    error: str | None


@dataclass(slots=True)
class ToolCallSpan(Span):
    call_id: str
    tool: str  # `unknown` for a name that a model made up.
    ok: bool
    arguments: Json | None  # None if it began before a restart.
    result: str


@dataclass(slots=True)
class ApprovalSpan(Span):
    decision: Decision


Sink = Callable[[Span], None]


class SpanBuilder:
    def __init__(
        self, tools: Toolbox, faults: Faults, *sinks: Sink, agents_in: Store | None = None
    ) -> None:
        """With `agents_in`, each run's agent is looked up there when the run ends."""
        self._tools, self._faults, self._sinks, self._store = tools, faults, sinks, agents_in
        self._calls: dict[str, dict[str, Event]] = {}  # Those that have started, by run and call.
        self._lookups: set[asyncio.Task[None]] = set()

    def observe(self, event: Event, run: Run, decision: Decision | None) -> None:
        """Take an event that has been committed."""
        try:
            self._measure(event, run, decision)
        except Exception as error:  # Watching a run must never harm it.
            self._faults.report("telemetry", error)

    async def finish(self) -> None:
        """Wait for the spans whose agents are still being looked up."""
        await asyncio.gather(*self._lookups)

    def _measure(self, event: Event, run: Run, decision: Decision | None) -> None:
        match event.type:
            case "run_started":
                self._tell(QueueSpan(run, run.created_at, event.created_at))
            case "complete" | "error" | "cancel" if self._store:
                self._lookups.add(task := asyncio.create_task(self._end(self._store, run, event)))
                task.add_done_callback(self._lookups.discard)
            case "complete" | "error" | "cancel":
                self._tell(RunSpan(run, run.created_at, event.created_at, None))
            case "model_call":
                self._tell(_model_call(run, event))
            case "tool_call_start" | "tool_call_end":
                self._follow_call(run, event)
            # A sub-agent's request is reported twice: in its own run, and in its person's.
            case "approval_resolved" if decision and decision.run_id == run.id:
                self._tell(ApprovalSpan(run, decision.created_at, event.created_at, decision))

    async def _end(self, store: Store, run: Run, event: Event) -> None:
        def agent_of_run(tx: Tx) -> Agent | None:
            session = tx.sessions.get(id=run.session_id)
            return tx.agents.get(id=session.agent_id) if session else None

        agent = None
        with contextlib.suppress(StoreUnavailable), self._faults.contained("telemetry"):
            agent = await store.read(agent_of_run)
        self._tell(RunSpan(run, run.created_at, event.created_at, agent))

    def _follow_call(self, run: Run, event: Event) -> None:
        data, started = event.data, self._calls.setdefault(run.id, {})
        if event.type == "tool_call_start":
            started.setdefault(data["callId"], event)
            return
        start = started.pop(data["callId"], event)
        if not started:
            del self._calls[run.id]
        known = data["tool"] in self._tools or data["tool"] == catalog.NAME
        self._tell(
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

    def _tell(self, spell: Span) -> None:
        if isinstance(spell, RunSpan):
            self._calls.pop(spell.run.id, None)
        for sink in self._sinks:
            try:
                sink(spell)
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
