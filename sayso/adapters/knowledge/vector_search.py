"""Vector search. Passages are embedded in the background, after their keywords are indexed.

Memory holds a sketch of the vectors, with one bit per dimension. The sketch selects a few hundred
candidate passages, and only their full vectors are read and compared.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sayso.adapters.knowledge.bm25 import pad_ids
from sayso.adapters.knowledge.embedders import Embedder, EmbeddingFailed
from sayso.adapters.knowledge.indexer import Indexer
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.records import Document, Passage, Vector
from sayso.runtime.ports.knowledge import lock_knowledge_base
from sayso.runtime.ports.store import Above, Store, Tx

log = logging.getLogger(__name__)

BATCH = 10  # The most texts that DashScope accepts in one request.
PAGE = 2000  # Vectors read per transaction while a sketch is built.
COMPARED = 384  # The number of candidates whose full vectors are compared with the query.
QUERY_SECONDS = 5
SKETCH_SECONDS = 30  # During a long embedding job, the sketch is rebuilt this often.
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 1, 120

Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class _Sketch:
    ids: NDArray[np.int64]
    bits: NDArray[np.uint64]  # One column per passage.
    # Subtracted before taking signs, because some models' vectors are not centred on zero.
    centre: Floats


class VectorSearch:
    def __init__(self, embedder: Embedder, min_similarity: float, store: Store) -> None:
        self.model = embedder.name
        self._failure: str | None = None
        self._embedder, self._min_similarity, self._store = embedder, min_similarity, store
        self._sketches: dict[int, _Sketch] = {}
        # The version of each agent's knowledge base that is fully embedded.
        self._embedded_version: dict[int, int] = {}
        # When each unfinished document was last attempted, by document id.
        self._last_attempt: dict[int, float] = {}

    @property
    def problem(self) -> str | None:
        return self._failure or self._embedder.delay

    def is_behind(self, agent_id: int, indexer: Indexer) -> bool:
        """Whether the agent's knowledge base has changes that vector search does not cover yet."""
        return self._embedded_version.get(agent_id) != indexer.changes[agent_id]

    async def nearest(self, agent_id: int, query: str) -> list[int]:
        """Return passage ids, nearest to the query first. Raises `EmbeddingFailed`."""
        if (sketch := self._sketches.get(agent_id)) is None:
            return []
        try:
            async with asyncio.timeout(QUERY_SECONDS):
                [vector] = await self._embed(agent_id, [query], query=True)
        except TimeoutError:
            raise EmbeddingFailed(f"No embedding came within {QUERY_SECONDS} seconds.") from None
        return await self._store.read(partial(self._nearest, sketch, vector), in_thread=True)

    async def keep_up(self, indexer: Indexer) -> None:
        """Embed new passages until cancelled, and back off after failures."""
        wait, probed = FIRST_RETRY_SECONDS, False
        while True:
            indexer.changed.clear()
            failures = []
            try:
                if not probed:  # This loads a local model, or reveals a wrong API key, at start-up.
                    await self._embedder.embed(["ready"], query=True)
                    probed = True
            except EmbeddingFailed as error:
                failures.append(str(error)[:300])
            for agent_id in [a for a in indexer.sizes if self.is_behind(a, indexer)]:
                try:
                    changes = indexer.changes[agent_id]
                    if await self._catch_up(agent_id, indexer):
                        self._embedded_version[agent_id] = changes
                except (EmbeddingFailed, StoreUnavailable) as error:
                    failures.append(str(error)[:300])
            if failures and failures[0] != self._failure:
                log.warning("Knowledge cannot be embedded just now. %s", failures[0])
            self._failure = failures[0] if failures else None
            await (asyncio.sleep(wait) if failures else indexer.changed.wait())
            wait = min(wait * 2, LAST_RETRY_SECONDS) if failures else FIRST_RETRY_SECONDS

    async def close(self) -> None:
        await self._embedder.close()

    async def _catch_up(self, agent_id: int, indexer: Indexer) -> bool:
        """Embed an agent's pending documents, if this node is the leader.

        Returns True if none were pending. Otherwise a change is announced later, which leads to
        another call.
        """
        documents = await self._store.read(
            lambda tx: tx.documents.find(agent_id=agent_id, current=True), in_thread=True
        )
        waiting = [d for d in documents if d.embedded_by != self.model]
        if not (waiting and indexer.is_leader):
            await self._rebuild_sketch(agent_id)
            return not waiting
        # A document that the model refused goes last, so that it does not block the others.
        waiting.sort(key=lambda document: self._last_attempt.get(document.id, 0))
        if agent_id not in self._sketches:
            await self._rebuild_sketch(agent_id)
        sketched = time.monotonic()
        try:
            for document in waiting:
                after, self._last_attempt[document.id] = 0, time.monotonic()
                while after := await self._embed_batch(document, after):
                    if time.monotonic() > sketched + SKETCH_SECONDS:
                        await self._rebuild_sketch(agent_id)
                        await indexer.announce(agent_id)
                        sketched = time.monotonic()
                del self._last_attempt[document.id]
        except EmbeddingFailed:
            if document is not waiting[0]:
                await self._rebuild_sketch(agent_id)
                await indexer.announce(agent_id)
            raise
        await indexer.announce(agent_id)
        return False

    async def _embed_batch(self, document: Document, after: int) -> int:
        """Embed the next passages. Return the last one's id, or 0 if the document is finished."""

        def read_page(tx: Tx) -> tuple[list[Passage], list[int]]:
            page = tx.passages.find(
                document_id=document.id, id=Above(after), order="id", limit=BATCH
            )
            ids = pad_ids(passage.id for passage in page)
            return page, tx.vectors.distinct("passage_id", passage_id=ids, model=self.model)

        page, done = await self._store.read(read_page, in_thread=True)
        if not page:
            await self._store.write(
                lambda tx: tx.documents.update({"id": document.id}, embedded_by=self.model)
            )
            return 0
        if todo := [passage for passage in page if passage.id not in done]:
            texts = [f"{passage.section}\n{passage.text}".strip() for passage in todo]
            vectors = await self._embed(document.agent_id, texts, query=False)
            await self._store.write(partial(self._keep, todo, vectors), in_thread=True)
        return page[-1].id

    async def _embed(self, agent_id: int, texts: Sequence[str], *, query: bool) -> Floats:
        given = await self._embedder.embed(texts, query=query)
        try:
            vectors = np.array(given, np.float32)
            lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        except (TypeError, ValueError):
            raise EmbeddingFailed("The model's answer is not a list of vectors.") from None
        if len(vectors) != len(texts) or not (np.isfinite(lengths).all() and lengths.all()):
            raise EmbeddingFailed("The model did not give one usable vector for each text.")
        if (sketch := self._sketches.get(agent_id)) and len(sketch.centre) != vectors.shape[1]:
            raise EmbeddingFailed("The vectors have changed in length. Is it another model?")
        return np.asarray(vectors / lengths)

    def _keep(self, passages: list[Passage], vectors: Floats, tx: Tx) -> None:
        """Store the passages' vectors, at half precision."""
        lock_knowledge_base(tx, passages[0].agent_id)
        if not tx.documents.count(id=passages[0].document_id, current=True):
            return  # The document was replaced or removed in the meantime.
        # Remove an earlier model's vectors.
        tx.vectors.delete(passage_id=pad_ids(p.id for p in passages))
        tx.documents.update({"id": passages[0].document_id}, embedded_by="")
        for passage, vector in zip(passages, vectors.astype("<f2"), strict=True):
            tx.vectors.add(
                Vector(
                    passage_id=passage.id,
                    model=self.model,
                    tenant=passage.tenant,
                    agent_id=passage.agent_id,
                    numbers=vector.tobytes(),
                )
            )

    async def _rebuild_sketch(self, agent_id: int) -> None:
        pages: list[_Sketch] = []

        def read_page(tx: Tx) -> _Sketch | None:
            after = Above(int(pages[-1].ids[-1]) if pages else 0)
            rows = tx.vectors.find(
                agent_id=agent_id,
                model=self.model,
                passage_id=after,
                order="passage_id",
                limit=PAGE,
            )
            if not rows:
                return None
            vectors = _matrix(rows)
            centre = pages[0].centre if pages else vectors.mean(axis=0)
            return _Sketch(np.array([r.passage_id for r in rows]), _bits(vectors - centre), centre)

        while page := await self._store.read(read_page, in_thread=True):
            pages.append(page)
        self._sketches.pop(agent_id, None)
        if pages:
            ids, bits = np.hstack([p.ids for p in pages]), np.hstack([p.bits for p in pages])
            self._sketches[agent_id] = _Sketch(ids, bits, pages[0].centre)

    def _nearest(self, sketch: _Sketch, vector: Floats, tx: Tx) -> list[int]:
        ids = sketch.ids
        if len(ids) > COMPARED:
            differing = np.bitwise_count(sketch.bits ^ _bits(vector[None] - sketch.centre))
            ids = ids[np.argpartition(differing.sum(axis=0, dtype=np.int32), COMPARED)[:COMPARED]]
        chosen = pad_ids(ids.tolist())
        if not (rows := tx.vectors.find(passage_id=chosen, model=self.model, order="passage_id")):
            return []
        similarity = (_matrix(rows) * vector).sum(axis=1)
        order = np.argsort(-similarity)
        return [rows[n].passage_id for n in order if similarity[n] >= self._min_similarity]


def _matrix(rows: list[Vector]) -> Floats:
    if len({len(row.numbers) for row in rows}) > 1:
        raise EmbeddingFailed("The vectors differ in length. Is it another model?")
    numbers = np.frombuffer(b"".join(row.numbers for row in rows), "<f2")
    return numbers.reshape(len(rows), -1).astype(np.float32)


def _bits(vectors: NDArray[Any]) -> NDArray[np.uint64]:
    """Pack each vector's signs into 64-bit words, one column per vector."""
    signs = np.pad(vectors > 0, ((0, 0), (0, -vectors.shape[1] % 64)))
    return np.ascontiguousarray(np.packbits(signs, axis=1).view(np.uint64).T)
