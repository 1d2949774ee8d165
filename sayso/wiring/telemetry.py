"""Metrics, and traces where a collector is named."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from sayso.adapters.telemetry.metrics import Metrics
from sayso.adapters.telemetry.watching import Watcher
from sayso.config import Settings
from sayso.datadir import CannotStart
from sayso.runtime.core import diagnostics
from sayso.runtime.deps import Deps

_PROVIDERS = {"embedded": "llama.cpp"}  # The others' names are the conventions' own.


def obstacle() -> str | None:
    extra = diagnostics.missing_extra("otel", "opentelemetry.exporter.otlp.proto.http")
    return extra and f"Sending traces needs {extra}"


@contextlib.asynccontextmanager
async def watched(settings: Settings, deps: Deps) -> AsyncIterator[Metrics]:
    metrics, entry = Metrics(deps, deps.site.health), settings.telemetry
    if entry.traces_url is None:
        Watcher(deps, metrics.count).attach()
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
        deps=deps,
        lost=metrics.lost_spans.inc,
    )
    Watcher(deps, metrics.count, traces.record, names_agents=True).attach()
    try:
        yield metrics
    finally:
        await asyncio.to_thread(traces.close)
