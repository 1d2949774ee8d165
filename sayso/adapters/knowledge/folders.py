"""Keeps an agent's knowledge base in sync with a folder, by polling file sizes and times."""

import asyncio
import hashlib
import logging
import os
import re
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sayso.adapters.documents import MissingParser, Unreadable, is_pdf, scans, text_of
from sayso.adapters.knowledge.indexer import Indexer
from sayso.runtime.core import clock
from sayso.runtime.core.errors import Invalid, NotFound, OverLimit, Refused, StoreUnavailable
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Agent, Document
from sayso.runtime.core.values import FIRST_AGENT
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.tools.toolbox import SourceStatus

log = logging.getLogger(__name__)

MAX_FILES = 50_000
# Increase this when the parsers' output changes, so that all folders are read again.
PARSER_VERSION = 2
# After a scan, wait at least this many times the CPU time that the scan took.
RESCAN_COST_FACTOR = 200
_IGNORED_NAMES = ("node_modules", "__pycache__", "Thumbs.db", "desktop.ini")
# Media files are skipped without an error, because nobody expects them to be searchable.
_MEDIA = re.compile(r"\.(png|jpe?g|gif|webp|ico|bmp|tiff?|heic|mp[34]|m4a|ogg|wav|mov|webm)$", re.I)

# Maps a document's name to its file's path and stamp (see `_stamp`).
Listing = dict[str, tuple[str, str]]


async def text_in(data: bytes, name: str, media_type: str = "") -> str:
    """Extract a file's text for indexing. Raises `Invalid` if it is unreadable or has no text."""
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
    """A configured knowledge folder, and the state of its synchronisation."""

    name: str
    path: Path
    tenant: str
    agent: str | None  # The agent's name or id. None means the first agent.
    rescan: float
    max_bytes: int
    agent_id: int | None = None
    problem: str | None = None
    reading: bool = True
    read_once: asyncio.Event = field(default_factory=asyncio.Event)
    _stored: dict[str, Document] = field(default_factory=dict)
    _has_synced: bool = False

    def condition(self) -> SourceStatus:
        """Describe the folder for the health report."""
        broken = [d for d in self._stored.values() if d.problem]
        about = f"{len(self._stored) - len(broken)} files"
        if self.reading:
            about += ", reading more"
        faults = [f"{d.name}: {d.problem}" for d in broken[:3]]
        if len(broken) > 3:
            faults.append(f"{len(broken) - 3} more cannot be read.")
        problem = self.problem or " ".join(faults) or None
        return SourceStatus("knowledge", self.name, about, problem, frozenset({self.tenant}))

    def owner(self, tx: Tx) -> Agent | None:
        wanted = self.agent or str(FIRST_AGENT)
        agents = tx.agents.find(tenant=self.tenant)
        return next((a for a in agents if wanted.lower() in (a.name.lower(), str(a.id))), None)

    async def watch(self, store: Store, indexer: Indexer) -> None:
        """Scan the folder until cancelled.

        Only the leader indexes changes; other nodes just report.
        """
        synced_state, agent, poll = None, None, None
        while True:
            problem: str | None = None
            seconds, waiting = 0.0, False
            try:
                if (latest_poll := indexer.poll) is None or latest_poll != poll:
                    agent, poll = await store.read(self.owner), latest_poll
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
                is_leader = indexer.is_leader
                if (state := (agent.id, listing, None if is_leader else poll)) != synced_state:
                    self.reading, synced_state = self.reading or is_leader, None
                    stored = await self._load(listing, agent, store)
                    if is_leader:
                        await self._sync(listing, stored, agent, store, indexer)
                    synced_state = state
                waiting = not is_leader and len(self._stored) < len(listing)
            except OSError as error:  # If the folder is unavailable, its documents are kept.
                problem = Text("It cannot be opened: {error}.", error=error.strerror)
            except (Refused, StoreUnavailable) as error:
                problem = str(error)
            if problem and problem != self.problem:
                log.warning("The knowledge folder %s: %s", self.name, problem)
            self.problem, self.reading = problem, waiting
            self.read_once.set()
            await asyncio.sleep(max(self.rescan, RESCAN_COST_FACTOR * seconds))

    async def find_deleted(self, store: Store) -> list[Document]:
        """Return the stored documents whose files are gone, or none if the folder is missing."""
        try:
            listing, _ = await asyncio.to_thread(self._list)
        except (OSError, OverLimit):
            return []
        stored = await store.read(
            lambda tx: tx.documents.find(folder=self.name, current=True), in_thread=True
        )
        return [document for document in stored if document.name not in listing]

    def _list(self) -> tuple[Listing, float]:
        """Return the folder's files, and the CPU seconds that listing them took."""
        began, listing, root = time.thread_time(), Listing(), str(self.path)
        pending = [(root, self.name)]
        while pending:
            path, name = pending.pop()
            try:
                with os.scandir(path) as entries:
                    found = [
                        e for e in entries if e.name[0] not in ".~" and e.name not in _IGNORED_NAMES
                    ]
            except OSError as error:
                if path == root:
                    raise
                # The attempt to read it will report the error.
                listing[name] = (path, str(error.errno))
                continue
            for entry in found:
                entry_name = f"{name}/{os.fsencode(entry.name).decode(errors='backslashreplace')}"
                if entry.is_dir(follow_symlinks=False):
                    pending.append((entry.path, entry_name))
                elif not _MEDIA.search(entry.name):
                    listing[entry_name] = (entry.path, _stamp(entry))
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
            lambda tx: tx.documents.find(folder=self.name, current=True), in_thread=True
        )
        self._stored = {d.name: d for d in stored if d.agent_id == agent.id and d.name in listing}
        return stored

    async def _sync(
        self, listing: Listing, stored: list[Document], agent: Agent, store: Store, indexer: Indexer
    ) -> None:
        """Remove the documents whose files are gone, and index the new and changed files."""
        for document in stored:
            if self._stored.get(document.name) is not document:
                await indexer.remove(document)
        for name, (path, stamp) in sorted(listing.items()):
            old = self._stored.get(name)
            # A file without a digest was never parsed. It is tried again after each restart,
            # because the size limit may have been raised or a parser installed.
            if old and old.stamp == stamp and (old.digest or self._has_synced):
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
                # The file's stamp changed, but its content did not.
                if old and old.digest == new.digest and not old.problem:
                    await store.write(partial(_update_stamp, old, stamp))
                    continue
                new.size, text = len(data), await text_in(data, name)
            except Invalid as error:
                new.problem, text = str(error), ""
                # A parser is missing, so try again at the next start.
                if isinstance(error.__cause__, MissingParser):
                    new.digest = ""
                log.warning("%s is left out of the knowledge base. %s", name, error)
            except StoreUnavailable:
                raise
            except Exception as error:  # One bad file must not stop the others from being indexed.
                new.problem = Text(
                    "Sayso itself failed ({error}). See its log.", error=type(error).__name__
                )
                new.digest = text = ""
                log.exception("%s is left out of the knowledge base", name)
            self._stored[name] = await indexer.put(new, text)
        self._has_synced = True

    def _read(self, path: Path) -> tuple[bytes, str]:
        try:
            # Otherwise anyone who can write to the folder could expose any file on the machine
            # through a symbolic link.
            if not Path(os.path.realpath(path)).is_relative_to(self.path):
                raise Invalid("It is a link that leads out of the folder.")
            with open(
                path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)
            ) as file:
                data = file.read(self.max_bytes + 1) or b""
        except OSError as error:
            raise Invalid(Text("It cannot be opened: {error}.", error=error.strerror)) from None
        if len(data) > self.max_bytes:
            raise Invalid(
                Text("It is over the limit of {limit} MB.", limit=self.max_bytes // 2**20)
            )
        digest = hashlib.sha256(data)
        digest.update(bytes([PARSER_VERSION]))
        return data, digest.hexdigest()


def _stamp(entry: os.DirEntry[str]) -> str:
    """Return a string that changes whenever the file has to be read again."""
    try:
        status = entry.stat()
    except OSError as error:
        return str(error.errno)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {PARSER_VERSION}"


def _update_stamp(document: Document, stamp: str, tx: Tx) -> None:
    tx.documents.update({"id": document.id}, stamp=stamp)
