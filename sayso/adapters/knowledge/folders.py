"""Keeps an agent's knowledge in step with a folder, by comparing its files' sizes and times."""

import asyncio
import hashlib
import logging
import os
import re
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sayso.adapters.documents import Absent, Unreadable, is_pdf, scans, text_of
from sayso.adapters.knowledge.indexer import Indexer
from sayso.runtime.core import clock
from sayso.runtime.core.errors import Invalid, NotFound, OverLimit, Refused, StoreUnavailable
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Agent, Document
from sayso.runtime.core.values import FIRST_AGENT
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.tools.toolbox import Condition

log = logging.getLogger(__name__)

MAX_FILES = 50_000
READERS = 2  # Raise it when files come out differently, so that the folders are read again.
REST = 200  # After a look, wait at least this many times the processor time that it took.
_LITTER = ("node_modules", "__pycache__", "Thumbs.db", "desktop.ini")
# Nobody expects these to be searched, so they do not make their folder look broken.
_MEDIA = re.compile(r"\.(png|jpe?g|gif|webp|ico|bmp|tiff?|heic|mp[34]|m4a|ogg|wav|mov|webm)$", re.I)

Listing = dict[str, tuple[str, str]]  # By document name: its path and its stamp.


async def text_in(data: bytes, name: str, media_type: str = "") -> str:
    try:
        text = await text_of(data, name, media_type)
    except Unreadable as error:
        raise Invalid(str(error)) from error
    if not text or text.isspace():
        raise Invalid("It holds no text.")
    if is_pdf(data) and not scans.has_text(text):
        raise Invalid("It is a PDF without text, probably a scan. Run it through OCR first.")
    return text


@dataclass
class Folder:
    name: str
    path: Path
    tenant: str
    agent: str | None  # Its name or number. None: the first agent.
    rescan: float
    max_bytes: int
    agent_id: int | None = None
    problem: str | None = None
    reading: bool = True
    read_once: asyncio.Event = field(default_factory=asyncio.Event)
    _stored: dict[str, Document] = field(default_factory=dict)
    _followed: bool = False

    def condition(self) -> Condition:
        broken = [d for d in self._stored.values() if d.problem]
        about = f"{len(self._stored) - len(broken)} files" + ", reading more" * self.reading
        faults = [f"{d.name}: {d.problem}" for d in broken[:3]]
        faults += [f"{len(broken) - 3} more cannot be read."] * (len(broken) > 3)
        problem = self.problem or " ".join(faults) or None
        return Condition("knowledge", self.name, about, problem, frozenset({self.tenant}))

    def owner(self, tx: Tx) -> Agent | None:
        wanted = self.agent or str(FIRST_AGENT)
        agents = tx.agents.find(tenant=self.tenant)
        return next((a for a in agents if wanted.lower() in (a.name.lower(), str(a.id))), None)

    async def watch(self, store: Store, shelves: Indexer) -> None:
        listed, agent, poll = None, None, None
        while True:
            problem: str | None = None
            seconds, waiting = 0.0, False
            try:
                if (now := shelves.poll) is None or now != poll:
                    agent, poll = await store.read(self.owner), now
                if agent is None:
                    self.agent_id = None
                    raise NotFound(
                        Text(
                            "Tenant {tenant} has no agent {name}.",
                            tenant=self.tenant,
                            name=repr(self.agent),
                        )
                    )
                self.agent_id = agent.id
                listing, seconds = await asyncio.to_thread(self._list)
                leading = shelves.leading
                if (state := (agent.id, listing, None if leading else poll)) != listed:
                    self.reading, listed = self.reading or leading, None
                    stored = await self._load(listing, agent, store)
                    if leading:
                        await self._follow(listing, stored, agent, store, shelves)
                    listed = state
                waiting = not leading and len(self._stored) < len(listing)
            except OSError as error:  # A folder that is away just now erases nothing.
                problem = Text("It cannot be opened: {error}.", error=error.strerror)
            except (Refused, StoreUnavailable) as error:
                problem = str(error)
            if problem and problem != self.problem:
                log.warning("The knowledge folder %s: %s", self.name, problem)
            self.problem, self.reading = problem, waiting
            self.read_once.set()
            await asyncio.sleep(max(self.rescan, REST * seconds))

    async def deleted(self, store: Store) -> list[Document]:
        """The stored documents whose files are gone. None are, if the whole folder is away."""
        try:
            listing, _ = await asyncio.to_thread(self._list)
        except (OSError, OverLimit):
            return []
        stored = await store.read(
            lambda tx: tx.documents.find(folder=self.name, current=True), aside=True
        )
        return [document for document in stored if document.name not in listing]

    def _list(self) -> tuple[Listing, float]:
        began, listing, top = time.thread_time(), Listing(), str(self.path)
        waiting = [(top, self.name)]
        while waiting:
            path, name = waiting.pop()
            try:
                with os.scandir(path) as entries:
                    found = [e for e in entries if e.name[0] not in ".~" and e.name not in _LITTER]
            except OSError as error:
                if path == top:
                    raise
                listing[name] = (path, str(error.errno))  # Reading it will say why.
                continue
            for entry in found:
                inner = f"{name}/{os.fsencode(entry.name).decode(errors='backslashreplace')}"
                if entry.is_dir(follow_symlinks=False):
                    waiting.append((entry.path, inner))
                elif not _MEDIA.search(entry.name):
                    listing[inner] = (entry.path, _stamp(entry))
            if len(listing) > MAX_FILES:
                raise OverLimit(
                    Text(
                        "It holds over {limit} files. Name a smaller folder.",
                        limit=f"{MAX_FILES:,}",
                    )
                )
        return listing, time.thread_time() - began

    async def _load(self, listing: Listing, agent: Agent, store: Store) -> list[Document]:
        stored = await store.read(
            lambda tx: tx.documents.find(folder=self.name, current=True), aside=True
        )
        self._stored = {d.name: d for d in stored if d.agent_id == agent.id and d.name in listing}
        return stored

    async def _follow(
        self, listing: Listing, stored: list[Document], agent: Agent, store: Store, shelves: Indexer
    ) -> None:
        for document in stored:
            if self._stored.get(document.name) is not document:
                await shelves.remove(document)
        for name, (path, stamp) in sorted(listing.items()):
            old = self._stored.get(name)
            # One that was not even opened is tried again after a start: the limit may be higher.
            if old and old.stamp == stamp and (old.digest or self._followed):
                continue
            new = Document(
                tenant=agent.tenant,
                agent_id=agent.id,
                name=name,
                folder=self.name,
                stamp=stamp,
                updated_at=clock.now(),
            )
            try:
                data, new.digest = await asyncio.to_thread(self._read, Path(path))
                if old and old.digest == new.digest and not old.problem:  # Only touched, or copied.
                    await store.write(partial(_restamp, old, stamp))
                    continue
                new.size, text = len(data), await text_in(data, name)
            except Invalid as error:
                new.problem, text = str(error), ""
                if isinstance(error.__cause__, Absent):  # So the next start tries it again.
                    new.digest = ""
                log.warning("%s is left out of the knowledge base. %s", name, error)
            except StoreUnavailable:
                raise
            except Exception as error:  # One file must not keep out those that follow it.
                new.problem = Text(
                    "Sayso itself failed ({error}). See its log.", error=type(error).__name__
                )
                new.digest = text = ""
                log.exception("%s is left out of the knowledge base", name)
            self._stored[name] = await shelves.put(new, text)
        self._followed = True

    def _read(self, path: Path) -> tuple[bytes, str]:
        try:
            # Else whoever can write in the folder could have any file of the machine read out.
            if not Path(os.path.realpath(path)).is_relative_to(self.path):
                raise Invalid("It is a link that leads out of the folder.")
            with open(path, "rb", opener=lambda p, how: os.open(p, how | os.O_NONBLOCK)) as file:
                data = file.read(self.max_bytes + 1) or b""
        except OSError as error:
            raise Invalid(Text("It cannot be opened: {error}.", error=error.strerror)) from None
        if len(data) > self.max_bytes:
            raise Invalid(
                Text("It is over the limit of {limit} MB.", limit=self.max_bytes // 2**20)
            )
        (digest := hashlib.sha256(data)).update(bytes([READERS]))
        return data, digest.hexdigest()


def _stamp(entry: os.DirEntry[str]) -> str:
    try:
        status = entry.stat()
    except OSError as error:
        return str(error.errno)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {READERS}"


def _restamp(document: Document, stamp: str, tx: Tx) -> None:
    tx.documents.update({"id": document.id}, stamp=stamp)
