"""The `Library` port: uploads, folders, and one search over both."""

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
from sayso.runtime.ports.knowledge import MAX_QUERY_CHARACTERS, Found, Hit
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.tools.toolbox import Condition, Toolbox

if TYPE_CHECKING:
    from sayso.adapters.knowledge.vector_search import VectorSearch

MAX_NAME_CHARACTERS = 255
FIRST_READING_SECONDS = 5  # How long a search just after the start waits for a folder.
RETRY_SECONDS = 3
FUSED, FUSION_K = 50, 10  # Reciprocal rank fusion: how many of each ranking, and how flat.


class KnowledgeService:
    def __init__(
        self,
        store: Store,
        site: LocalNode,
        toolbox: Toolbox,
        folders: Sequence[Folder],
        meaning: "VectorSearch | None",
    ) -> None:
        self._store, self._toolbox, self._folders, self._meaning = store, toolbox, folders, meaning
        self._shelves = Indexer(store, site)
        self._site, self._nodes = site, list[str]()
        site.on_signal("stocked", self.index_changed)
        site.on_poll(lambda poll: self.polled(poll.knowledge))
        self._counted, self._untidy = asyncio.Event(), asyncio.Event()
        self._outdated = asyncio.Event()
        toolbox.expect(__name__)  # The first runs must know which agents have knowledge.
        toolbox.report(self._conditions)

    async def run(self, faults: Faults) -> None:
        try:
            await self._shelves.count()
            for folder in self._folders:
                owner = await self._store.read(folder.owner)
                folder.agent_id = owner.id if owner else None
        finally:  # If this failed it is tried again, and no run or search waits for that.
            self._counted.set()
            self._toolbox.supply(__name__, ())
        standing: dict[str, Callable[[], Awaitable[None]]] = {
            "counting knowledge": self._keep_count,
            "tidying knowledge": self._keep_tidy,
        }
        for folder in self._folders:
            watch = partial(folder.watch, self._store, self._shelves)
            standing[f"the knowledge folder {folder.name}"] = watch
        if self._meaning:
            standing["embedding"] = partial(self._meaning.keep_up, self._shelves)
        try:
            async with asyncio.TaskGroup() as tasks:
                for name, task in standing.items():
                    tasks.create_task(faults.supervise(name, task), name=name)
        finally:
            if self._meaning:
                await self._meaning.close()

    async def forget_deleted_files(self) -> None:
        for folder in self._folders:
            for document in await folder.deleted(self._store):
                with contextlib.suppress(NotFound):  # Its agent is gone, and it is cleared anyway.
                    await self._shelves.remove(document)
        await self._shelves.tidy()

    def has_any(self, agent_id: int) -> bool:
        return self._shelves.sizes[agent_id] > 0 or bool(self._folders_of(agent_id))

    def drop(self, agent_id: int) -> None:
        self._untidy.set()

    def index_changed(self, agent_id: int, changes: int, size: int) -> None:
        self._shelves.note(agent_id, IndexStats(changes, size))

    def polled(self, state: str) -> None:
        if state != self._shelves.poll:
            self._shelves.poll = state
            self._outdated.set()
        if (nodes := [node.id for node in self._site.nodes]) != self._nodes:
            self._nodes = nodes  # One that has gone may have left its work half done.
            self._untidy.set()
            self._shelves.changed.set()

    def awaits_embedding(self, document: Document) -> bool:
        meaning = self._meaning
        return bool(meaning and document.passages and document.embedded_by != meaning.model)

    async def documents(self, agent: Agent) -> list[Document]:
        return await self._store.read(
            lambda tx: tx.documents.find(agent_id=agent.id, current=True, order="name"), aside=True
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
            return await self._shelves.put(document, text)
        except BaseException:  # Also when the caller leaves.
            self._untidy.set()
            raise

    async def remove(self, agent: Agent, name: str) -> None:
        name = await self._upload_name(agent, name)
        document = await self._store.read(
            lambda tx: tx.documents.get(agent_id=agent.id, current=True, name=name, folder=None)
        )
        if document is None:
            raise NotFound(Text("There is no document {name}.", name=repr(name)))
        try:
            await self._shelves.remove(document)
        finally:
            self._untidy.set()

    async def search(self, agent_id: int, query: str, limit: int) -> Found:
        if not 0 < len(query := query.strip()) <= MAX_QUERY_CHARACTERS:
            raise Invalid(
                Text("query should be 1 to {limit} characters.", limit=f"{MAX_QUERY_CHARACTERS:,}")
            )
        await self._counted.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_READING_SECONDS):
                for folder in self._folders_of(agent_id):
                    await folder.read_once.wait()
        await self._shelves.refresh(agent_id)
        notes, nearest = list(self._gaps(agent_id)), []
        if self._meaning and self._shelves.sizes[agent_id]:
            try:
                nearest = await self._meaning.nearest(agent_id, query)
            except EmbeddingFailed as error:
                notes.append(f"Searched by words only. {str(error)[:300]}")
            else:
                if self._meaning.behind(agent_id, self._shelves):
                    why = self._meaning.problem or "They are still being embedded."
                    notes.append(f"Some documents were searched by words only. {why}")
        job = partial(self._hits, agent_id, query, nearest[:FUSED], limit)
        return Found(await self._store.read(job, aside=True), notes)

    def _hits(self, agent_id: int, query: str, nearest: list[int], limit: int, tx: Tx) -> list[Hit]:
        worded = bm25.best(tx, agent_id, self._shelves.sizes[agent_id], tokenizer.of_query(query))
        passages = {p.id: p for p in (*worded, *bm25.read(tx, nearest))}
        scores = dict.fromkeys(passages, 0.0)
        for ids in ([p.id for p in worded[:FUSED]], [n for n in nearest if n in passages]):
            for place, passage_id in enumerate(ids, 1):
                scores[passage_id] += 1 / (FUSION_K + place)
        hits: dict[str, Hit] = {}  # The same text in two files is told once.
        for passage in sorted(passages.values(), key=lambda p: -scores[p.id]):
            if source := tx.documents.get(id=passage.document_id, agent_id=agent_id, current=True):
                hits.setdefault(passage.text, Hit(source.name, passage.section, passage.text))
            if len(hits) == limit:
                break
        return list(hits.values())

    def _gaps(self, agent_id: int) -> Iterator[str]:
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
        await self._counted.wait()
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
        while await self._outdated.wait():
            self._outdated.clear()
            try:
                await self._shelves.refresh()
            except Exception:
                self._outdated.set()  # For when this task is restarted.
                raise

    async def _keep_tidy(self) -> None:
        named = {None, *(folder.name for folder in self._folders)}

        def unnamed(tx: Tx) -> list[Document]:
            """Those from folders that have left the settings."""
            gone = tuple(set(tx.documents.distinct("folder")) - named)
            return tx.documents.find(folder=gone, current=True)

        while True:
            self._untidy.clear()
            try:
                if self._shelves.leading:
                    for document in await self._store.read(unnamed, aside=True):
                        await self._shelves.remove(document)
                await self._shelves.tidy()
            except (NotFound, StoreUnavailable):
                await asyncio.sleep(RETRY_SECONDS)
            else:
                await self._untidy.wait()

    def _conditions(self) -> Iterator[Condition]:
        yield from (folder.condition() for folder in self._folders)
        if self._meaning:
            yield Condition("knowledge", "embeddings", "on", self._meaning.problem)
