"""Implements the engine's `Snapshots` port, and runs the blocking work in threads."""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from sayso.adapters.tools.confinement import Protected
from sayso.adapters.workspaces import cleanup, listing, merge, proposals, report, snapshots
from sayso.adapters.workspaces.copies import PrivateCopy
from sayso.adapters.workspaces.store import SnapshotStore, open_lock
from sayso.adapters.workspaces.tools import UndoChanges
from sayso.runtime.core import clock
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.tasks import retrieve_exception
from sayso.runtime.core.values import ChangedFiles, Proposal
from sayso.runtime.core.workspaces import WorkArea, Workspaces
from sayso.runtime.ports.snapshots import AllChanges, Author, CallWatch, LastChanges, StoredCopy
from sayso.runtime.ports.tool import Tool, ToolContext, ToolError

T = TypeVar("T")
THREADS = 16  # Its own, so that a long first snapshot cannot hold up other work in threads.
SETUP_POLL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Commands:
    """What the snapshots need from the shell."""

    run_setup: Callable[[WorkArea, ToolContext], Awaitable[None]]
    is_busy: Callable[[WorkArea], bool]  # Whether background commands are running there.
    stop_all: Callable[[WorkArea], Awaitable[None]]


class LocalSnapshots:
    def __init__(self, workspaces: Workspaces, protected: Protected, commands: Commands) -> None:
        self._workspaces, self._protected = workspaces, protected
        self._commands = commands
        self._threads = ThreadPoolExecutor(THREADS, "snapshots")
        self.undo_tool: Tool = UndoChanges(self)

    # Before and after a call

    async def open_copy(self, area: WorkArea, *, update: bool) -> None:
        def job(copy: PrivateCopy) -> None:
            if copy.store.state.copy is None:
                copy.create()
            elif update:
                # The copy is still usable, and `update_copy` or an apply would name the cause.
                with contextlib.suppress(Conflict, OSError):
                    copy.update(None)
            copy.store.state.used_at, copy.state.warned_at = clock.now(), None
            copy.store.save()

        await self._in_copy(area, job)

    async def set_up(self, context: ToolContext) -> None:
        area = _area(context)
        async with self._setup_lock(area):
            if await self._in_copy(area, lambda copy: copy.state.set_up is not None):
                return
            has_setup, failure = bool(area.named and area.named.setup), None
            try:
                if has_setup:
                    await self._commands.run_setup(area, context)
            except ToolError as error:
                failure = error
            # Even a failed `setup` is not repeated, since the agent may now change the copy.
            await self._in_copy(area, lambda copy: copy.note_setup(has_run=has_setup))
            if failure:
                raise failure

    async def take(self, area: WorkArea) -> str | None:
        return await self._take(area, after_call=False)

    @contextlib.asynccontextmanager
    async def watch(
        self, area: WorkArea, author: Author, problem: str | None
    ) -> AsyncIterator[CallWatch]:
        def begin(store: SnapshotStore) -> int | None:
            is_set_up = store.state.copy and store.state.copy.set_up
            if area.kind == "copy" and not (is_set_up or problem):
                raise Conflict("The private copy is being made again. Try again in a moment.")
            return snapshots.begin_call(store, author, problem)

        async def end() -> None:
            if (descriptor := await beginning) is not None:
                os.close(descriptor)
                watch.problem = await self._take(area, after_call=True)

        # Both run as tasks, so that the changes of a call that is stopped are recorded too.
        watch, beginning = CallWatch(problem), asyncio.create_task(self._in_store(area, begin))
        try:
            await asyncio.shield(beginning)
            yield watch
        finally:
            (ending := asyncio.create_task(end())).add_done_callback(retrieve_exception)
            await asyncio.shield(ending)

    async def changed_files(self, area: WorkArea, run_id: str) -> ChangedFiles | None:
        return await self._in_store(area, lambda store: report.changed_files(store, area, run_id))

    async def last_changes(
        self, area: WorkArea, mask: Callable[[str], str], may_show: Callable[[str], bool]
    ) -> LastChanges:
        await self._catch_up(area)
        return await self._in_store(area, lambda s: report.last_changes(s, area, mask, may_show))

    async def all_changes(self, area: WorkArea) -> AllChanges:
        is_busy = self._commands.is_busy(area)

        def job(store: SnapshotStore) -> AllChanges:
            if not (store.state.author or store.changed_paths(area.conversation)):
                return AllChanges()
            snapshots.take(store, area, self._protected, is_busy=is_busy)
            return report.all_changes(store, area)

        return await self._in_store(area, job)

    # For the tools

    async def propose_apply(self, context: ToolContext) -> Proposal:
        return await self._in_copy(_area(context), partial(proposals.to_apply, context=context))

    async def propose_undo(self, context: ToolContext) -> Proposal:
        await self._catch_up(area := _area(context))
        return await self._in_store(
            area, lambda store: proposals.to_undo(store, area, self._protected, context)
        )

    async def diff_of_proposal(self, context: ToolContext) -> str | None:
        assert context.proposal
        job = partial(proposals.diff_of, proposal=context.proposal)
        return await self._in_store(_area(context), job)

    async def carry_out(self, context: ToolContext) -> None:
        area, proposal, author = _area(context), context.proposal, Author.of(context)
        assert proposal
        await self._in_store(
            area, lambda store: proposals.carry_out(store, area, self._protected, proposal, author)
        )

    async def update(self, context: ToolContext) -> merge.Plan:
        return await self._in_copy(_area(context), lambda copy: copy.update(Author.of(context)))

    async def rebuild(self, context: ToolContext) -> None:
        def job(copy: PrivateCopy) -> None:
            copy.snapshot()
            if snapshots.has_running_call(copy.store):
                raise ToolError("Another call is changing the copy. Try again when it has ended.")
            if copy.has_work():
                raise ToolError("The copy has unapplied work. Apply it or take it back first.")
            copy.discard()
            copy.create()

        async with self._setup_lock(area := _area(context)):
            await self._commands.stop_all(area)
            await self._in_copy(area, job)
        await self.set_up(context)

    # Housekeeping

    async def recover(self) -> None:
        for area in await self._in_thread(partial(cleanup.interrupted, self._workspaces)):
            await self._catch_up(area)  # Opening the store also rolls its journal back.

    async def sweep(self) -> None:
        await self._in_thread(partial(cleanup.sweep, self._workspaces))

    async def copies(self) -> list[StoredCopy]:
        return await self._in_thread(partial(cleanup.stored_copies, self._workspaces))

    async def has_work(self, area: WorkArea) -> bool:
        def job(copy: PrivateCopy) -> bool:
            copy.snapshot()
            return copy.has_work()

        try:
            return await self._in_copy(area, job)
        except Conflict:  # In doubt, the copy is treated as if it held work.
            return True

    async def note_warning(self, area: WorkArea) -> None:
        def job(copy: PrivateCopy) -> None:
            copy.state.warned_at = clock.now()
            copy.store.save()

        await self._in_copy(area, job)

    async def delete_copy(self, stored: StoredCopy) -> None:
        await self._commands.stop_all(stored.area)
        await self._in_copy(stored.area, partial(cleanup.delete_copy, used_at=stored.used_at))

    async def _take(self, area: WorkArea, *, after_call: bool) -> str | None:
        options = {"after_call": after_call, "is_busy": self._commands.is_busy(area)}
        try:
            return await self._in_store(
                area, lambda store: snapshots.take(store, area, self._protected, **options)
            )
        except Conflict as problem:
            return str(problem)

    async def _catch_up(self, area: WorkArea) -> None:
        """Record the changes of background commands, and of a call that a crash interrupted."""
        is_busy = self._commands.is_busy(area)

        def job(store: SnapshotStore) -> None:
            if store.state.author:
                snapshots.take(store, area, self._protected, is_busy=is_busy)

        await self._in_store(area, job)

    @contextlib.asynccontextmanager
    async def _setup_lock(self, area: WorkArea) -> AsyncIterator[None]:
        """Keep other runs in the same copy, on any node, waiting while it is being set up."""
        descriptor = await self._in_thread(partial(open_lock, area.snapshots / "setup"))
        try:
            while True:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    await asyncio.sleep(SETUP_POLL_SECONDS)
            yield
        finally:
            os.close(descriptor)

    async def _in_copy(self, area: WorkArea, job: Callable[[PrivateCopy], T]) -> T:
        return await self._in_store(area, lambda s: job(PrivateCopy(s, area, self._protected)))

    async def _in_store(self, area: WorkArea, job: Callable[[SnapshotStore], T]) -> T:
        def locked() -> T:
            with SnapshotStore.open(area.snapshots) as store:
                return job(store)

        return await self._in_thread(locked)

    async def _in_thread(self, job: Callable[[], T]) -> T:
        """Run a job to its end, even if the caller is cancelled. An OSError becomes `Conflict`."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, job)
        except OSError as error:
            why = error.strerror or type(error).__name__
            if not isinstance(error.filename, str) or error.filename.startswith("/"):
                raise Conflict(Text("A file could not be used: {why}.", why=why)) from error
            path = listing.shown(error.filename)
            raise Conflict(Text("{path} could not be used: {why}.", path=path, why=why)) from error


def _area(context: ToolContext) -> WorkArea:
    assert context.area  # Every call in a run has one.
    return context.area
