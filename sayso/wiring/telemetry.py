"""Metrics, and traces where a collector is named."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from sayso.adapters.telemetry.metrics import Metrics
from sayso.adapters.telemetry.spans import SpanBuilder
from sayso.config import Settings
from sayso.datadir import CannotStart
from sayso.runtime.core import diagnostics
from sayso.runtime.engine import Engine

_PROVIDERS = {"embedded": "llama.cpp"}  # The others' names are the conventions' own.


def obstacle() -> str | None:
    extra = diagnostics.missing_extra("otel", "opentelemetry.exporter.otlp.proto.http")
    return extra and f"Sending traces needs {extra}"


@contextlib.asynccontextmanager
async def watched(settings: Settings, engine: Engine) -> AsyncIterator[Metrics]:
    config, store, node, entry = engine.config, engine.store, engine.node, settings.telemetry
    metrics = Metrics(store, node, config.models, config.tools)
    if entry.traces_url is None:
        node.hub.listeners.append(SpanBuilder(config.tools, node.faults, metrics.count).observe)
        yield metrics
        return
    if why := obstacle():
        raise CannotStart(why)
    from sayso.adapters.telemetry.traces import Traces

    traces = Traces(
        entry.traces_url,
        headers=entry.headers,
        service=entry.service_name,
        content=entry.content,
        providers={n: _PROVIDERS.get(m.provider, m.provider) for n, m in settings.models.items()},
        models=config.models,
        secrets=config.secrets,
        lost=metrics.lost_spans.inc,
    )
    watcher = SpanBuilder(config.tools, node.faults, metrics.count, traces.record, agents_in=store)
    node.hub.listeners.append(watcher.observe)
    try:
        yield metrics
    finally:
        await watcher.finish()
        await asyncio.to_thread(traces.close)
