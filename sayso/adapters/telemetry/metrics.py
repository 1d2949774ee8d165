"""Prometheus metrics. Label values come from the settings or the code, never from user input."""

from functools import partial

import prometheus_client as prometheus
from prometheus_client import Counter, Gauge, Histogram

from sayso.adapters.telemetry.spans import (
    ApprovalSpan,
    ModelCallSpan,
    QueueSpan,
    RunSpan,
    Span,
    ToolCallSpan,
)
from sayso.runtime.core import clock
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.states import ENDED, UNFINISHED
from sayso.runtime.core.values import WEB
from sayso.runtime.models.router import Models
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.tools.toolbox import Toolbox

SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
HUMAN_SECONDS = (5, 15, 60, 300, 900, 3600, 4 * 3600, 24 * 3600)

prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self, store: Store, node: LocalNode, models: Models, tools: Toolbox) -> None:
        self._database, self._node, self._tools = store, node, tools
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        prometheus.PlatformCollector(registry=registry)
        counter = partial(Counter, namespace="sayso", registry=registry)
        gauge = partial(Gauge, namespace="sayso", registry=registry)
        timer = partial(
            Histogram, namespace="sayso", unit="seconds", buckets=SECONDS, registry=registry
        )
        self._runs = counter("runs", "Runs that ended", ["channel", "outcome"])
        self._run_time = timer("run_duration", "From accepted to ended", ["outcome", "rested"])
        self._queue_time = timer("run_queue", "From accepted to begun")
        self._model_calls = counter("model_calls", "Attempts", ["model", "outcome"])
        self._model_time = timer("model_duration", "Of calls that were answered", ["model"])
        self._first_token = timer("model_first_token", "Until text or thinking", ["model"])
        self._tokens = counter("model_tokens", "Cached is part of input", ["model", "type"])
        self._cost = counter("model_cost", "In the currency of the prices", ["model"])
        self._tool_calls = counter("tool_calls", "Calls with a result", ["tool", "outcome"])
        self._tool_time = timer("tool_duration", "Without the wait for approval", ["tool"])
        self._decided = counter("approvals", "Requests that were settled", ["kind", "decision"])
        self._decision_time = timer("approval_wait", "From asked to settled", buckets=HUMAN_SECONDS)
        self._unfinished = gauge("runs_unfinished", "Queued, at work or at rest", ["status"])
        self._waiting = gauge("sessions_waiting", "For a free worker")
        self._pending = gauge("approvals_pending", "Requests that wait for a person")
        self._outbox = gauge("outbox_messages", "To be sent, or set aside", ["status"])
        self._outbox_age = gauge("outbox_oldest_seconds", "Of the oldest that is to be sent")
        self._store = gauge("store_up", "Whether the database works")
        self._channels = gauge("channel_up", "Whether a channel works", ["channel"])
        self._servers = gauge("mcp_up", "Whether an MCP server works", ["server"])
        self._faults = gauge("faults", "Background tasks and stored rows that have been failing")
        self.lost_spans = counter("spans_lost", "Spans that the collector did not take")
        # Create these series at zero. Otherwise their first increase would not show in `rate()`.
        for channel in (WEB, *node.health()):
            for status in ENDED:
                self._runs.labels(channel, status.lower())
        for entry in models.by_name:
            self._model_calls.labels(entry, "error")

    def count(self, span: Span) -> None:
        match span:
            case QueueSpan():
                self._queue_time.observe(span.seconds)
            case RunSpan(run):
                outcome, was_suspended = run.status.lower(), "true" if run.rests else "false"
                self._runs.labels(run.sender.channel, outcome).inc()
                self._run_time.labels(outcome, was_suspended).observe(span.seconds)
            case ModelCallSpan():
                self._count_model(span)
            case ToolCallSpan():
                self._tool_calls.labels(span.tool, "ok" if span.ok else "error").inc()
                self._tool_time.labels(span.tool).observe(span.seconds)
            case ApprovalSpan():
                self._decided.labels(span.decision.kind, span.decision.status).inc()
                self._decision_time.observe(span.seconds)

    async def render(self) -> bytes:
        """Return the metrics in Prometheus text format.

        If the store is unavailable, the gauges that are read from it keep their last values.
        """
        try:
            await self._database.read(self._measure_store)
            self._store.set(self._database.problem is None)
        except StoreUnavailable:
            self._store.set(0)
        self._faults.set(len(self._node.faults.current))
        self._waiting.set(self._node.dispatcher.waiting)
        self._channels.clear()  # A reload may have removed some.
        self._servers.clear()
        for name, problem in self._node.health().items():
            self._channels.labels(name).set(problem is None)
        for condition in self._tools.conditions(None):
            if condition.kind == "mcp":
                self._servers.labels(condition.name).set(condition.problem is None)
        return prometheus.generate_latest(self._registry)

    def _count_model(self, call: ModelCallSpan) -> None:
        entry, usage = call.entry, call.usage
        if call.first_token is not None:
            self._first_token.labels(entry).observe(call.first_token)
        self._model_calls.labels(entry, "ok" if call.error is None else "error").inc()
        if call.error is not None:
            return
        self._model_time.labels(entry).observe(call.seconds)
        self._tokens.labels(entry, "input").inc(usage.prompt_tokens)
        self._tokens.labels(entry, "output").inc(usage.completion_tokens)
        if usage.cached_tokens:
            self._tokens.labels(entry, "cached").inc(usage.cached_tokens)
        if usage.cost:
            self._cost.labels(entry).inc(usage.cost)

    def _measure_store(self, tx: Tx) -> None:
        for status in UNFINISHED:
            self._unfinished.labels(status.lower()).set(tx.runs.count(status=status))
        self._pending.set(tx.decisions.count(status="pending"))
        for state in ("pending", "dead"):
            self._outbox.labels(state).set(tx.outbox.count(status=state))
        oldest = tx.outbox.find(status="pending", order="id", limit=1)
        self._outbox_age.set(clock.now() - oldest[0].created_at if oldest else 0)
