"""The knowledge service: uploads, watched folders, and one search over both."""

import asyncio
import contextlib
import unicodedata
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from sayso.adapters.knowledge import bm25, tokenizer
from sayso.adapters.knowledge.embedders import EmbeddingFailed
from sayso.adapters.knowledge.folders import Folder, text_in
from sayso.adapters.knowledge.index_state import IndexStats
from sayso.adapters.knowledge.indexer import Indexer
from sayso.runtime.core import clock
from sayso.runtime.core.errors import Conflict, Invalid, NotFound, StoreUnavailable
from sayso.runtime.core.faults import Faults
from sayso.runtime.core.i18n import Text, as_text
from sayso.runtime.core.records import Agent, Document
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.knowledge import MAX_QUERY_CHARACTERS, Hit, SearchResult
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.tools.toolbox import SourceStatus, Toolbox

if TYPE_CHECKING:
    from sayso.adapters.knowledge.vector_search import VectorSearch

MAX_NAME_CHARACTERS = 255
FIRST_SCAN_SECONDS = 5  # How long a search waits for a folder's first scan after start-up.
RETRY_SECONDS = 3
# For reciprocal rank fusion: the results taken from each ranking, and the constant k.
FUSION_DEPTH, FUSION_K = 50, 10


class KnowledgeService:
    """Manages and searches all agents' knowledge bases, and runs their background tasks."""

    def __init__(
        self,
        store: Store,
        local_node: LocalNode,
        toolbox: Toolbox,
        folders: Sequence[Folder],
        vectors: "VectorSearch | None",
    ) -> None:
        self._store, self._toolbox, self._folders, self._vectors = store, toolbox, folders, vectors
        self._indexer = Indexer(store, local_node)
        self._node, self._node_ids = local_node, list[str]()
        local_node.on_signal("stocked", self.index_changed)
        local_node.on_poll(lambda poll: self.polled(poll.knowledge))
        self._stats_loaded, self._cleanup_needed = asyncio.Event(), asyncio.Event()
        self._stats_outdated = asyncio.Event()
        toolbox.expect(__name__)  # The first runs must know which agents have knowledge.
        toolbox.report(__name__, self._conditions)

    async def run(self, faults: Faults) -> None:
        try:
            await self._indexer.count()
            for folder in self._folders:
                owner = await self._store.read(folder.owner)
                folder.agent_id = owner.id if owner else None
        finally:  # A failed start is retried, but runs and searches must not wait for that.
            self._stats_loaded.set()
            self._toolbox.supply(__name__, ())
        background: dict[str, Callable[[], Awaitable[None]]] = {
            "counting knowledge": self._keep_count,
            "tidying knowledge": self._clean_up_forever,
        }
        for folder in self._folders:
            watch = partial(folder.watch, self._store, self._indexer)
            background[f"the knowledge folder {folder.name}"] = watch
        if self._vectors:
            background["embedding"] = partial(self._vectors.keep_up, self._indexer)
        try:
            async with asyncio.TaskGroup() as tasks:
                for name, task in background.items():
                    tasks.create_task(faults.supervise(name, task), name=name)
        finally:
            if self._vectors:
                await self._vectors.close()

    async def forget_deleted_files(self) -> None:
        for folder in self._folders:
            for document in await folder.find_deleted(self._store):
                # The agent was deleted, and `tidy` removes its documents.
                with contextlib.suppress(NotFound):
                    await self._indexer.remove(document)
        await self._indexer.tidy()

    def has_any(self, agent_id: int) -> bool:
        return self._indexer.sizes[agent_id] > 0 or bool(self._folders_of(agent_id))

    def drop(self, agent_id: int) -> None:
        """Have a deleted agent's documents removed in the background."""
        self._cleanup_needed.set()

    def index_changed(self, agent_id: int, changes: int, size: int) -> None:
        self._indexer.note(agent_id, IndexStats(changes, size))

    def polled(self, state: str) -> None:
        """React to a cluster poll, whose `state` changes with the agents and their knowledge."""
        if state != self._indexer.poll:
            self._indexer.poll = state
            self._stats_outdated.set()
        if (nodes := [node.id for node in self._node.nodes]) != self._node_ids:
            self._node_ids = nodes  # A node that has left may have been writing a document.
            self._cleanup_needed.set()
            self._indexer.changed.set()

    def awaits_embedding(self, document: Document) -> bool:
        vectors = self._vectors
        return bool(vectors and document.passages and document.embedded_by != vectors.model)

    async def documents(self, agent: Agent) -> list[Document]:
        return await self._store.read(
            lambda tx: tx.documents.find(agent_id=agent.id, current=True, order="name"),
            in_thread=True,
        )

    async def put(self, agent: Agent, name: str, data: bytes, media_type: str) -> Document:
        name = await self._upload_name(agent, name)
        try:
            text = await text_in(data, name, media_type)
        except Invalid as error:
            raise Invalid(
                Text("{name} was not added. {why}", name=name, why=as_text(error))
            ) from None
        document = Document(
            tenant=agent.tenant,
            agent_id=agent.id,
            name=name,
            size=len(data),
            updated_at=clock.now(),
        )
        try:
            return await self._indexer.put(document, text)
        except BaseException:  # This includes cancellation.
            self._cleanup_needed.set()
            raise

    async def remove(self, agent: Agent, name: str) -> None:
        name = await self._upload_name(agent, name)
        document = await self._store.read(
            lambda tx: tx.documents.get(agent_id=agent.id, current=True, name=name, folder=None)
        )
        if document is None:
            raise NotFound(Text("There is no document {name}.", name=repr(name)))
        try:
            await self._indexer.remove(document)
        finally:
            self._cleanup_needed.set()

    async def search(self, agent_id: int, query: str, limit: int) -> SearchResult:
        if not 0 < len(query := query.strip()) <= MAX_QUERY_CHARACTERS:
            raise Invalid(
                Text("query should be 1 to {limit} characters.", limit=f"{MAX_QUERY_CHARACTERS:,}")
            )
        await self._stats_loaded.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_SCAN_SECONDS):
                for folder in self._folders_of(agent_id):
                    await folder.read_once.wait()
        await self._indexer.refresh(agent_id)
        notes, nearest = list(self._folder_notes(agent_id)), []
        if self._vectors and self._indexer.sizes[agent_id]:
            try:
                nearest = await self._vectors.nearest(agent_id, query)
            except EmbeddingFailed as error:
                notes.append(f"Searched by words only. {str(error)[:300]}")
            else:
                if self._vectors.is_behind(agent_id, self._indexer):
                    why = self._vectors.problem or "They are still being embedded."
                    notes.append(f"Some documents were searched by words only. {why}")
        job = partial(self._hits, agent_id, query, nearest[:FUSION_DEPTH], limit)
        return SearchResult(await self._store.read(job, in_thread=True), notes)

    def _hits(self, agent_id: int, query: str, nearest: list[int], limit: int, tx: Tx) -> list[Hit]:
        """Merge the keyword results with the `nearest` passage ids, by reciprocal rank fusion."""
        by_keyword = bm25.search(
            tx, agent_id, self._indexer.sizes[agent_id], tokenizer.of_query(query)
        )
        passages = {p.id: p for p in (*by_keyword, *bm25.read_passages(tx, nearest))}
        scores = dict.fromkeys(passages, 0.0)
        for ids in (
            [p.id for p in by_keyword[:FUSION_DEPTH]],
            [n for n in nearest if n in passages],
        ):
            for rank, passage_id in enumerate(ids, 1):
                scores[passage_id] += 1 / (FUSION_K + rank)
        hits: dict[str, Hit] = {}  # Keyed by text, so that a passage in two files is returned once.
        for passage in sorted(passages.values(), key=lambda p: -scores[p.id]):
            if source := tx.documents.get(id=passage.document_id, agent_id=agent_id, current=True):
                hits.setdefault(passage.text, Hit(source.name, passage.section, passage.text))
            if len(hits) == limit:
                break
        return list(hits.values())

    def _folder_notes(self, agent_id: int) -> Iterator[str]:
        """Yield a note for each folder whose documents may be incomplete or out of date."""
        for folder in self._folders_of(agent_id):
            if folder.problem:
                yield Text(
                    "The folder {name} may have changed since. {why}",
                    name=folder.name,
                    why=as_text(folder.problem),
                )
            elif folder.reading:
                yield Text("The folder {name} is still being read.", name=folder.name)

    def _folders_of(self, agent_id: int) -> list[Folder]:
        return [folder for folder in self._folders if folder.agent_id == agent_id]

    async def _upload_name(self, agent: Agent, name: str) -> str:
        """Normalise and validate the name of an uploaded document."""
        await self._stats_loaded.wait()
        name = unicodedata.normalize("NFC", name.strip())
        if not 0 < len(name) <= MAX_NAME_CHARACTERS or any(c < " " for c in name):
            raise Invalid(
                Text(
                    "A name should be one line of up to {limit} characters.",
                    limit=MAX_NAME_CHARACTERS,
                )
            )
        for folder in self._folders_of(agent.id):
            if name.startswith(f"{folder.name}/"):
                raise Conflict(
                    Text(
                        "That belongs to the folder {name}. Change the file there.",
                        name=folder.name,
                    )
                )
        return name

    async def _keep_count(self) -> None:
        """Reload the statistics whenever a poll shows that they have changed."""
        while await self._stats_outdated.wait():
            self._stats_outdated.clear()
            try:
                await self._indexer.refresh()
            except Exception:
                self._stats_outdated.set()  # Try again when this task is restarted.
                raise

    async def _clean_up_forever(self) -> None:
        configured = {None, *(folder.name for folder in self._folders)}

        def find_unconfigured(tx: Tx) -> list[Document]:
            """Return the documents of folders that are no longer in the settings."""
            gone = tuple(set(tx.documents.distinct("folder")) - configured)
            return tx.documents.find(folder=gone, current=True)

        while True:
            self._cleanup_needed.clear()
            try:
                if self._indexer.is_leader:
                    for document in await self._store.read(find_unconfigured, in_thread=True):
                        await self._indexer.remove(document)
                await self._indexer.tidy()
            except (NotFound, StoreUnavailable):
                await asyncio.sleep(RETRY_SECONDS)
            else:
                await self._cleanup_needed.wait()

    def _conditions(self) -> Iterator[SourceStatus]:
        yield from (folder.condition() for folder in self._folders)
        if self._vectors:
            yield SourceStatus("knowledge", "embeddings", "on", self._vectors.problem)
