"""The knowledge bases, and the tool that searches them."""

from typing import TYPE_CHECKING

from sayso.adapters.knowledge.embedders import Embedder, Endpoint, Local
from sayso.adapters.knowledge.folders import Folder
from sayso.adapters.knowledge.service import KnowledgeService
from sayso.adapters.knowledge.tool import SearchKnowledge
from sayso.config import Settings
from sayso.config.knowledge import Embeddings
from sayso.datadir import CannotStart
from sayso.runtime.core import diagnostics
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.store import Store
from sayso.runtime.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from sayso.adapters.knowledge.vector_search import VectorSearch


def library(
    settings: Settings, store: Store, site: LocalNode, toolbox: Toolbox
) -> KnowledgeService:
    rescan, max_bytes = settings.knowledge.rescan, settings.files.max_bytes
    folders = [
        Folder(name, folder.path, folder.tenant, folder.agent, rescan, max_bytes)
        for name, folder in settings.knowledge.folders.items()
    ]
    made = KnowledgeService(store, site, toolbox, folders, _meaning(settings, store))
    toolbox.supply("knowledge", [SearchKnowledge(made)])
    return made


def _meaning(settings: Settings, store: Store) -> "VectorSearch | None":
    if (entry := settings.knowledge.embeddings) is None:
        return None
    made = embedder(entry, settings)
    from sayso.adapters.knowledge.vector_search import VectorSearch

    return VectorSearch(made, entry.min_similarity, store)


def embedder(entry: Embeddings, settings: Settings) -> Embedder:
    if extra := diagnostics.missing_extra("embeddings", "numpy" if entry.base_url else "fastembed"):
        raise CannotStart(f"[knowledge.embeddings] needs {extra}")
    if entry.base_url:
        api_key = entry.api_key.get_secret_value() if entry.api_key else "none"
        return Endpoint(entry.model, entry.base_url, api_key)
    return Local(entry.model, settings.data_dir / "models" / "embeddings", entry.path)
