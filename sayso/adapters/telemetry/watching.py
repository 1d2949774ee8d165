"""Make spells from the stored events."""

from collections.abc import Callable
from functools import partial

from sayso.adapters.telemetry.spells import AskedModel, AskedPeople, CalledTool, Queued, Ran, Spell
from sayso.runtime.core.records import Event, Run
from sayso.runtime.core.values import Usage
from sayso.runtime.deps import Deps
from sayso.runtime.ports.store import Tx
from sayso.runtime.tools import catalog

Sink = Callable[[Spell], None]


class Watcher:
    def __init__(self, deps: Deps, *sinks: Sink, names_agents: bool = False) -> None:
        """`names_agents` has a run's agent looked up when it ends, which costs two reads."""
        self._deps, self._sinks, self._names_agents = deps, sinks, names_agents
        self._calls: dict[str, dict[str, Event]] = {}  # Those that have started, by run and call.

    def attach(self) -> None:
        self._deps.observers.append(self._observe)

    def _observe(self, tx: Tx, run: Run, event: Event) -> None:
        """Inside the event's transaction. Nothing is told unless that commits."""
        try:
            self._measure(tx, run, event)
        except Exception as error:  # Watching a run must never harm it.
            self._deps.faults.report("telemetry", error)

    def _measure(self, tx: Tx, run: Run, event: Event) -> None:
        spell: Spell | None = None
        match event.type:
            case "run_started":
                spell = Queued(run, run.created_at, event.created_at)
            case "complete" | "error" | "cancel":
                session = tx.sessions.get(id=run.session_id) if self._names_agents else None
                agent = tx.agents.get(id=session.agent_id) if session else None
                spell = Ran(run, run.created_at, event.created_at, agent)
            case "model_call":
                spell = _model_call(run, event)
            case "tool_call_start" | "tool_call_end":
                tx.after_commit(partial(self._follow_call, run, event))
            case "approval_resolved":  # A sub-agent's comes twice: its own, and its person's.
                if decision := tx.decisions.get(id=event.data["approvalId"], run_id=run.id):
                    spell = AskedPeople(run, decision.created_at, event.created_at, decision)
        if spell:
            tx.after_commit(partial(self._tell, spell))

    def _follow_call(self, run: Run, event: Event) -> None:
        data, started = event.data, self._calls.setdefault(run.id, {})
        if event.type == "tool_call_start":
            started.setdefault(data["callId"], event)
            return
        start = started.pop(data["callId"], event)
        if not started:
            del self._calls[run.id]
        known = data["tool"] in self._deps.tools or data["tool"] == catalog.NAME
        self._tell(
            CalledTool(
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

    def _tell(self, spell: Spell) -> None:
        if isinstance(spell, Ran):
            self._calls.pop(spell.run.id, None)
        for sink in self._sinks:
            try:
                sink(spell)
            except Exception as error:
                self._deps.faults.report("telemetry", error)


def _model_call(run: Run, event: Event) -> AskedModel:
    data, used = event.data, event.data["usage"]
    return AskedModel(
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
