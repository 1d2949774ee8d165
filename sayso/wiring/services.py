"""Build the gateway's supporting services: attachments, knowledge bases and telemetry."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING

from sayso.adapters.attachments import Attachments, Transcribe
from sayso.adapters.conversation_search.index import MessageIndex
from sayso.adapters.conversation_search.tool import SearchConversations
from sayso.adapters.knowledge.embedders import Embedder, LocalEmbedder, RemoteEmbedder
from sayso.adapters.knowledge.folders import Folder
from sayso.adapters.knowledge.service import KnowledgeService
from sayso.adapters.knowledge.tool import SearchKnowledge
from sayso.adapters.telemetry.metrics import Metrics
from sayso.adapters.telemetry.spans import SpanBuilder
from sayso.config import Settings, endpoints
from sayso.config.services import Embeddings
from sayso.datadir import CannotStart
from sayso.runtime.core import diagnostics
from sayso.runtime.core.workspaces import Workspaces
from sayso.runtime.engine import Engine
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.services import Unpacker
from sayso.runtime.ports.store import Store
from sayso.runtime.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from sayso.adapters.knowledge.vector_search import VectorSearch


def unpacker(settings: Settings, store: Store, workspaces: Workspaces) -> Unpacker:
    return Attachments(store, workspaces.root, settings.files.max_bytes, _transcriber(settings))


def _transcriber(settings: Settings) -> Transcribe | None:
    voice = settings.voice
    if voice.remote:
        from sayso.adapters.voice import endpoint

        server = endpoints.endpoint(voice.base_url or endpoints.OPENAI_URL)
        api_key = voice.api_key.get_secret_value() if voice.api_key else "none"
        return partial(
            endpoint.transcribe,
            base_url=server.url,
            query=dict(server.query),
            api_key=api_key,
            headers=server.key_headers(api_key),
            model=voice.model or (endpoint.OPENAI_MODEL if server.at_openai else endpoint.MODEL),
            language=voice.language,
            timeout=voice.timeout,
        )
    if voice.provider == "local":
        from sayso.adapters.voice import local

        return partial(
            local.transcribe,
            model=voice.model or local.MODEL,
            folder=settings.data_dir / "models",
            language=voice.language,
            timeout=voice.timeout,
        )
    return None


def knowledge_service(
    settings: Settings, store: Store, node: LocalNode, toolbox: Toolbox
) -> KnowledgeService:
    """Build the knowledge bases, and add the tool that searches them to the toolbox."""
    rescan, max_bytes = settings.knowledge.rescan, settings.files.max_bytes
    folders = [
        Folder(name, folder.path, folder.tenant, folder.agent, rescan, max_bytes)
        for name, folder in settings.knowledge.folders.items()
    ]
    service = KnowledgeService(store, node, toolbox, folders, _vector_search(settings, store))
    toolbox.supply("knowledge", [SearchKnowledge(service)])
    return service


def conversation_index(store: Store, node: LocalNode, toolbox: Toolbox) -> MessageIndex:
    """Build the index of conversations, and add the tool that searches it to the toolbox."""
    index = MessageIndex(store)
    toolbox.supply("conversations", [SearchConversations(index, store, node)])
    return index


def _vector_search(settings: Settings, store: Store) -> "VectorSearch | None":
    if (entry := settings.knowledge.embeddings) is None:
        return None
    model = embedder(entry, settings)  # First, because it checks that numpy is installed.
    from sayso.adapters.knowledge.vector_search import VectorSearch

    return VectorSearch(model, entry.min_similarity, store)


def embedder(entry: Embeddings, settings: Settings) -> Embedder:
    if extra := diagnostics.missing_extra("embeddings", "numpy" if entry.base_url else "fastembed"):
        raise CannotStart(f"[knowledge.embeddings] needs {extra}")
    if entry.base_url:
        api_key = entry.api_key.get_secret_value() if entry.api_key else "none"
        return RemoteEmbedder(entry.model, entry.base_url, api_key)
    return LocalEmbedder(entry.model, settings.data_dir / "models" / "embeddings", entry.path)


def tracing_problem() -> str | None:
    """Why traces cannot be sent from this installation, or None if they can."""
    extra = diagnostics.missing_extra("otel", "opentelemetry.exporter.otlp.proto.http")
    return extra and f"Sending traces needs {extra}"


@contextlib.asynccontextmanager
async def open_telemetry(settings: Settings, engine: Engine) -> AsyncIterator[Metrics]:
    """Collect metrics, and send traces if the settings name a collector."""
    config, store, node, entry = engine.config, engine.store, engine.node, settings.telemetry
    metrics = Metrics(store, node, config.models, config.tools)
    if entry.traces_url is None:
        node.hub.listeners.append(SpanBuilder(config.tools, node.faults, metrics.count).observe)
        yield metrics
        return
    if why := tracing_problem():
        raise CannotStart(why)
    from sayso.adapters.telemetry.traces import Traces

    traces = Traces(
        entry.traces_url,
        headers=entry.headers,
        service=entry.service_name,
        content=entry.content,
        config=config,
        lost=metrics.lost_spans.inc,
    )
    builder = SpanBuilder(config.tools, node.faults, metrics.count, traces.record, agents_in=store)
    node.hub.listeners.append(builder.observe)
    try:
        yield metrics
    finally:
        await builder.finish()
        await asyncio.to_thread(traces.close)
