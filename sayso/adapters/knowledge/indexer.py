"""Writes and removes documents, a few passages to a transaction so that no chat has to wait.

A new version is out of sight until one last transaction makes it current in place of the old.
So a search, a backup and a crash each see a document whole, or not at all. Several
nodes may write at once: each leaves alone what a live node has begun, and the last to finish wins.
"""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import PurePath

from sayso.adapters.knowledge import chunks, fts, index_state, tokenizer
from sayso.adapters.knowledge.bm25 import padded
from sayso.adapters.knowledge.fts.index import ALL
from sayso.adapters.knowledge.index_state import IndexStats
from sayso.runtime.core.errors import NotFound, StoreUnavailable
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Document, Passage
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports.knowledge import lock_base
from sayso.runtime.ports.store import Below, Store, Tx

BATCH = 16


class Indexer:
    def __init__(self, store: Store, site: LocalNode) -> None:
        self.sizes = Counter[int]()  # Each agent's number of passages.
        self.changes = Counter[int]()
        self.changed = asyncio.Event()
        self.poll: str | None = None  # It changes with the agents and bases. None on SQLite.
        self._store, self._site = store, site
        self._locks = defaultdict[int, asyncio.Lock](asyncio.Lock)

    @property
    def leading(self) -> bool:
        """Of several nodes, the oldest reads the folders and embeds, so that none does it twice."""
        site = self._site
        return site.id == (site.nodes[0].id if site.nodes else None)

    async def count(self) -> None:
        """Once, before anything else."""

        def every(tx: Tx) -> dict[int, IndexStats]:
            return {
                a: index_state.tally(tx, a) for a in tx.documents.distinct("agent_id", current=True)
            }

        for agent_id, tally in (await self._store.read(every, aside=True)).items():
            self.note(agent_id, tally)

    async def refresh(self, agent_id: int | None = None) -> None:
        """Learn what other nodes have done, to one base or to all."""
        if self._site.id is None:
            return
        found = await self._store.read(
            lambda tx: (
                {agent_id: index_state.tally(tx, agent_id)} if agent_id else index_state.tallies(tx)
            )
        )
        for one, tally in found.items():
            self.note(one, tally)

    async def put(self, document: Document, text: str) -> Document:
        async with self._locks[document.agent_id]:
            await self._clear(document.agent_id)
            document = await self._store.write(partial(self._begin, document))
            waiting = _passages(document, text)
            while batch := await asyncio.to_thread(list, itertools.islice(waiting, BATCH)):
                await self._store.write(partial(self._add, batch), aside=True)
                document.passages += len(batch)
            await self._store.write(partial(self._swap, document, document))
            await self._clear(document.agent_id)
        return document

    async def remove(self, document: Document) -> None:
        async with self._locks[document.agent_id]:
            await self._store.write(partial(self._swap, document, None))
            await self._clear(document.agent_id)

    async def tidy(self) -> None:
        """Clear away what deleted agents and interrupted work have left."""
        for agent_id in await self._store.read(
            lambda tx: tx.documents.distinct("agent_id", current=False), aside=True
        ):
            async with self._locks[agent_id]:
                if not await self._store.read(partial(_exists, agent_id)):
                    await self.announce(agent_id)
                await self._clear(agent_id)

    async def announce(self, agent_id: int) -> None:
        """Have every node, this one too, look at the base again."""
        await self._store.write(partial(self._change, agent_id, 0))

    def note(self, agent_id: int, tally: IndexStats) -> None:
        if agent_id not in self.changes or tally.changes > self.changes[agent_id]:
            self.changes[agent_id], self.sizes[agent_id] = tally
            self.changed.set()

    def _change(self, agent_id: int, growth: int, tx: Tx) -> None:
        """Before the documents change."""
        lock_base(tx, agent_id)
        old = index_state.tally(tx, agent_id)
        new = IndexStats(old.changes + 1, old.size + growth if _exists(agent_id, tx) else 0)
        index_state.set_tally(tx, agent_id, new)
        tx.after_commit(partial(self.note, agent_id, new))
        tx.after_commit(partial(self._site.publish, "stocked", agent_id, *new))

    def _begin(self, document: Document, tx: Tx) -> Document:
        lock_base(tx, document.agent_id)
        tx.documents.add(document)
        [added] = tx.documents.find(agent_id=document.agent_id, current=False, order="-id", limit=1)
        index_state.set_writer(tx, added.id, self._site.id)
        return replace(document, id=added.id)

    def _add(self, batch: list[Passage], tx: Tx) -> None:
        lock_base(tx, batch[0].agent_id)
        self._require_own(document_id := batch[0].document_id, tx)
        before = tx.passages.find(document_id=document_id, order="-id", limit=1)
        tx.passages.add(*batch)
        span = (before[0].id + 1, ALL[1]) if before else ALL
        fts.index(tx, batch[0].agent_id).add(document_id, span)

    def _swap(self, like: Document, new: Document | None, tx: Tx) -> None:
        lock_base(tx, like.agent_id)
        if not _exists(like.agent_id, tx):
            raise NotFound(Text("There is no agent {name}.", name=like.agent_id))
        old = tx.documents.get(
            agent_id=like.agent_id, current=True, name=like.name, folder=like.folder
        )
        self._change(like.agent_id, (new.passages if new else 0) - (old.passages if old else 0), tx)
        if old:
            tx.documents.update({"id": old.id}, current=False)
        if new:
            self._require_own(new.id, tx)
            index_state.set_writer(tx, new.id, None)
            tx.documents.update({"id": new.id}, current=True, passages=new.passages)

    def _require_own(self, document_id: int, tx: Tx) -> None:
        if index_state.writer(tx, document_id) != self._site.id:
            raise StoreUnavailable("This node lost its lease while it wrote the document.")

    async def _clear(self, agent_id: int) -> None:
        while await self._store.read(partial(self._stale, agent_id)):
            await self._store.write(partial(self._clear_some, agent_id), aside=True)

    def _stale(self, agent_id: int, tx: Tx) -> int | None:
        """A document to clear away. The caller's lock says that this node is writing none."""
        others = {node.id for node in tx.nodes.find()} - {self._site.id}
        # Each of the others writes one at most, or it would have cleared the rest itself.
        unseen = tx.documents.find(agent_id=agent_id, current=False, limit=len(others) + 1)
        return next((d.id for d in unseen if index_state.writer(tx, d.id) not in others), None)

    def _clear_some(self, agent_id: int, tx: Tx) -> None:
        lock_base(tx, agent_id)
        if (document_id := self._stale(agent_id, tx)) is None:
            return
        ids = [p.id for p in tx.passages.find(document_id=document_id, order="id", limit=BATCH)]
        if ids:
            fts.index(tx, agent_id).remove(document_id, (ids[0], ids[-1]))
            tx.vectors.delete(passage_id=padded(ids))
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
        index_state.set_tally(
            tx, agent_id, IndexStats(index_state.tally(tx, agent_id).changes + 1, size)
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
