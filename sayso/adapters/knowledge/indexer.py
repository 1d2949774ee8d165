"""Writes and removes documents, a few passages per transaction so that chats are not delayed.

A new version of a document stays hidden until a final transaction makes it current in place of the
old version. So a search, a backup or a restart after a crash finds each document either complete or
absent. Several nodes may write at once: no node touches a document that another live node is
writing, and the last to finish wins.
"""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import PurePath

from sayso.adapters.knowledge import chunks, fts, index_state, tokenizer
from sayso.adapters.knowledge.bm25 import pad_ids
from sayso.adapters.knowledge.fts.index import ALL
from sayso.adapters.knowledge.index_state import IndexStats
from sayso.runtime.core.errors import NotFound, StoreUnavailable
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Document, Passage
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.knowledge import lock_knowledge_base
from sayso.runtime.ports.store import Below, Store, Tx

BATCH = 16


class Indexer:
    def __init__(self, store: Store, node: LocalNode) -> None:
        self.sizes = Counter[int]()  # The number of passages, by agent id.
        self.changes = Counter[int]()  # The version of each knowledge base, by agent id.
        self.changed = asyncio.Event()
        # A value from the cluster poll that changes whenever an agent or a knowledge base does. It
        # stays None on SQLite.
        self.poll: str | None = None
        self._store, self._node = store, node
        self._locks = defaultdict[int, asyncio.Lock](asyncio.Lock)

    @property
    def is_leader(self) -> bool:
        """Whether this is the oldest node. Only that node indexes folders and embeds passages."""
        nodes = self._node.nodes
        return self._node.id == (nodes[0].id if nodes else None)

    async def count(self) -> None:
        """Load each knowledge base's statistics. Call this once, before any other method."""

        def read_stats(tx: Tx) -> dict[int, IndexStats]:
            return {
                a: index_state.get_stats(tx, a)
                for a in tx.documents.distinct("agent_id", current=True)
            }

        for agent_id, stats in (await self._store.read(read_stats, in_thread=True)).items():
            self.note(agent_id, stats)

    async def refresh(self, agent_id: int | None = None) -> None:
        """Read the changes that other nodes have made to one knowledge base, or to all of them."""
        if self._node.id is None:
            return
        found = await self._store.read(
            lambda tx: (
                {agent_id: index_state.get_stats(tx, agent_id)}
                if agent_id
                else index_state.all_stats(tx)
            )
        )
        for changed_id, stats in found.items():
            self.note(changed_id, stats)

    async def put(self, document: Document, text: str) -> Document:
        """Store and index a document, replacing any current one of the same name."""
        async with self._locks[document.agent_id]:
            await self._delete_stale(document.agent_id)
            document = await self._store.write(partial(self._begin, document))
            passages = _passages(document, text)
            while batch := await asyncio.to_thread(list, itertools.islice(passages, BATCH)):
                await self._store.write(partial(self._add, batch), in_thread=True)
                document.passages += len(batch)
            await self._store.write(partial(self._swap, document, document))
            await self._delete_stale(document.agent_id)
        return document

    async def remove(self, document: Document) -> None:
        async with self._locks[document.agent_id]:
            await self._store.write(partial(self._swap, document, None))
            await self._delete_stale(document.agent_id)

    async def tidy(self) -> None:
        """Delete the documents left behind by deleted agents and interrupted writes."""
        for agent_id in await self._store.read(
            lambda tx: tx.documents.distinct("agent_id", current=False), in_thread=True
        ):
            async with self._locks[agent_id]:
                if not await self._store.read(partial(_exists, agent_id)):
                    await self.announce(agent_id)
                await self._delete_stale(agent_id)

    async def announce(self, agent_id: int) -> None:
        """Make every node, including this one, reload its state of the agent's knowledge base."""
        await self._store.write(partial(self._record_change, agent_id, 0))

    def note(self, agent_id: int, stats: IndexStats) -> None:
        """Record a knowledge base's statistics, unless newer ones are already known."""
        if agent_id not in self.changes or stats.changes > self.changes[agent_id]:
            self.changes[agent_id], self.sizes[agent_id] = stats
            self.changed.set()

    def _record_change(self, agent_id: int, growth: int, tx: Tx) -> None:
        """Update and publish the statistics. Call this before the documents are changed."""
        lock_knowledge_base(tx, agent_id)
        old = index_state.get_stats(tx, agent_id)
        new = IndexStats(old.changes + 1, old.size + growth if _exists(agent_id, tx) else 0)
        index_state.set_stats(tx, agent_id, new)
        tx.after_commit(partial(self.note, agent_id, new))
        tx.after_commit(partial(self._node.publish, "stocked", agent_id, *new))

    def _begin(self, document: Document, tx: Tx) -> Document:
        lock_knowledge_base(tx, document.agent_id)
        tx.documents.add(document)
        [added] = tx.documents.find(agent_id=document.agent_id, current=False, order="-id", limit=1)
        index_state.set_writer(tx, added.id, self._node.id)
        return replace(document, id=added.id)

    def _add(self, batch: list[Passage], tx: Tx) -> None:
        lock_knowledge_base(tx, batch[0].agent_id)
        self._require_writer(document_id := batch[0].document_id, tx)
        before = tx.passages.find(document_id=document_id, order="-id", limit=1)
        tx.passages.add(*batch)
        span = (before[0].id + 1, ALL[1]) if before else ALL
        fts.index(tx, batch[0].agent_id).add(document_id, span)

    def _swap(self, document: Document, new: Document | None, tx: Tx) -> None:
        """Hide the current document with this name, and make `new` current if it is given."""
        lock_knowledge_base(tx, document.agent_id)
        if not _exists(document.agent_id, tx):
            raise NotFound(Text("There is no agent {name}.", name=document.agent_id))
        old = tx.documents.get(
            agent_id=document.agent_id, current=True, name=document.name, folder=document.folder
        )
        self._record_change(
            document.agent_id, (new.passages if new else 0) - (old.passages if old else 0), tx
        )
        if old:
            tx.documents.update({"id": old.id}, current=False)
        if new:
            self._require_writer(new.id, tx)
            index_state.set_writer(tx, new.id, None)
            tx.documents.update({"id": new.id}, current=True, passages=new.passages)

    def _require_writer(self, document_id: int, tx: Tx) -> None:
        if index_state.get_writer(tx, document_id) != self._node.id:
            raise StoreUnavailable("This node lost its lease while it wrote the document.")

    async def _delete_stale(self, agent_id: int) -> None:
        while await self._store.read(partial(self._find_stale, agent_id)):
            await self._store.write(partial(self._delete_batch, agent_id), in_thread=True)

    def _find_stale(self, agent_id: int, tx: Tx) -> int | None:
        """Return the id of a hidden document that no live node is writing, if there is one.

        The caller holds the agent's lock, so this node is not writing any.
        """
        others = {node.id for node in tx.nodes.find()} - {self._node.id}
        # Each other node writes at most one document at a time, so this limit is enough.
        hidden = tx.documents.find(agent_id=agent_id, current=False, limit=len(others) + 1)
        return next((d.id for d in hidden if index_state.get_writer(tx, d.id) not in others), None)

    def _delete_batch(self, agent_id: int, tx: Tx) -> None:
        lock_knowledge_base(tx, agent_id)
        if (document_id := self._find_stale(agent_id, tx)) is None:
            return
        ids = [p.id for p in tx.passages.find(document_id=document_id, order="id", limit=BATCH)]
        if ids:
            fts.index(tx, agent_id).remove(document_id, (ids[0], ids[-1]))
            tx.vectors.delete(passage_id=pad_ids(ids))
            tx.passages.delete(document_id=document_id, id=Below(ids[-1] + 1))
        if len(ids) < BATCH:
            tx.documents.delete(id=document_id)
            index_state.set_writer(tx, document_id, None)


def clear_stale(tx: Tx) -> None:
    """Delete every document that is not current, from a database that no engine is using."""
    for document in tx.documents.find(current=False):
        agent_id = document.agent_id
        fts.index(tx, agent_id).remove(document.id, ALL)
        for passage_id in tx.passages.pluck("id", document_id=document.id):
            tx.vectors.delete(passage_id=passage_id)
        tx.passages.delete(document_id=document.id)
        tx.documents.delete(id=document.id)
        index_state.set_writer(tx, document.id, None)
        size = sum(tx.documents.pluck("passages", agent_id=agent_id, current=True))
        index_state.set_stats(
            tx, agent_id, IndexStats(index_state.get_stats(tx, agent_id).changes + 1, size)
        )


def _passages(document: Document, text: str) -> Iterator[Passage]:
    title = PurePath(document.name).stem
    for section, piece in chunks.passages(document.name, text):
        yield Passage(
            tenant=document.tenant,
            agent_id=document.agent_id,
            document_id=document.id,
            section=section,
            text=piece,
            terms=tokenizer.of_passage(f"{title} {section} {piece}"),
        )


def _exists(agent_id: int, tx: Tx) -> bool:
    return bool(tx.agents.count(id=agent_id))
