"""Writes and removes documents, a few passages to a transaction so that no chat has to wait.

A new version is out of sight until one last transaction makes it current in place of the old.
So a search, a backup and a crash each see a document whole, or not at all.
"""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import PurePath

from sayso.adapters.knowledge import cutting, fts, terms
from sayso.adapters.knowledge.ranking import padded
from sayso.runtime.errors import NotFound
from sayso.runtime.ports.library import Document, Passage
from sayso.runtime.ports.store import Below, Store, Tx

BATCH = 16


class Shelves:
    def __init__(self, store: Store) -> None:
        self.sizes = Counter[int]()  # Each agent's number of passages.
        self.changes = Counter[int]()
        self.changed = asyncio.Event()
        self._store = store
        self._locks = defaultdict[int, asyncio.Lock](asyncio.Lock)

    async def count(self) -> None:
        """Once, before anything else."""
        for document in await self._store.read(
            lambda tx: tx.documents.find(current=True), aside=True
        ):
            self.sizes[document.agent_id] += document.passages

    async def put(self, document: Document, text: str) -> Document:
        async with self._locks[document.agent_id]:
            await self._clear(document.agent_id)
            document = await self._store.write(partial(_begin, document))
            waiting = _passages(document, text)
            while batch := await asyncio.to_thread(list, itertools.islice(waiting, BATCH)):
                await self._store.write(partial(_add, batch), aside=True)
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
                await self._clear(agent_id)

    def note(self, agent_id: int, growth: int) -> None:
        self.sizes[agent_id] += growth
        self.changes[agent_id] += 1
        self.changed.set()

    def _swap(self, like: Document, new: Document | None, tx: Tx) -> None:
        if not tx.agents.count(id=like.agent_id):
            raise NotFound(f"There is no agent {like.agent_id}.")
        growth = 0
        if old := tx.documents.get(
            agent_id=like.agent_id, current=True, name=like.name, folder=like.folder
        ):
            tx.documents.update({"id": old.id}, current=False)
            growth -= old.passages
        if new:
            tx.documents.update({"id": new.id}, current=True, passages=new.passages)
            growth += new.passages
        tx.after_commit(partial(self.note, like.agent_id, growth))

    async def _clear(self, agent_id: int) -> None:
        while await self._store.read(partial(_stale, agent_id)):
            await self._store.write(partial(_clear_some, agent_id), aside=True)


def _passages(document: Document, text: str) -> Iterator[Passage]:
    title = PurePath(document.name).stem
    for section, piece in cutting.passages(document.name, text):
        yield Passage(
            tenant=document.tenant,
            agent_id=document.agent_id,
            document_id=document.id,
            section=section,
            text=piece,
            terms=terms.of_passage(f"{title} {section} {piece}"),
        )


def _begin(document: Document, tx: Tx) -> Document:
    tx.documents.add(document)
    [added] = tx.documents.find(agent_id=document.agent_id, current=False, order="-id", limit=1)
    return replace(document, id=added.id)


def _add(batch: list[Passage], tx: Tx) -> None:
    document_id = batch[0].document_id
    before = tx.passages.find(document_id=document_id, order="-id", limit=1)
    tx.passages.add(*batch)
    fts.add(tx, document_id, (before[0].id + 1 if before else 0, 2**62))


def _stale(agent_id: int, tx: Tx) -> list[Document]:
    return tx.documents.find(agent_id=agent_id, current=False, limit=1)


def _clear_some(agent_id: int, tx: Tx) -> None:
    for document in _stale(agent_id, tx):
        ids = [p.id for p in tx.passages.find(document_id=document.id, order="id", limit=BATCH)]
        if ids:
            fts.remove(tx, document.id, (ids[0], ids[-1]))
            tx.vectors.delete(passage_id=padded(ids))
            tx.passages.delete(document_id=document.id, id=Below(ids[-1] + 1))
        if len(ids) < BATCH:
            tx.documents.delete(id=document.id)
