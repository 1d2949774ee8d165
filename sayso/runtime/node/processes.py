"""The background commands that run in this process. `runs/processes.py` has their stored side."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from sayso.runtime.core import clock
from sayso.runtime.core.processes import Ending
from sayso.runtime.core.values import Person, new_id
from sayso.runtime.core.workspaces import WorkArea


@dataclass(kw_only=True, eq=False)
class LocalProcess:
    id: str
    command: str
    area: WorkArea
    person: Person
    idle_seconds: float  # It is stopped once its conversation has been idle for this long.
    ending: asyncio.Task[Ending]  # It is done when none of the command's processes is left.
    kill: Callable[[str], None]  # Takes the reason, as in "it ran too long".
    wakes: bool  # Whether its end is to start a run.
    session_id: str | None = None  # The session that stores its record.
    is_recorded: bool = False  # Whether that record has been committed.
    used_at: float = field(default_factory=clock.now)


class LocalProcesses:
    def __init__(self) -> None:
        self.instance = new_id()  # Tells this process from the gateway's earlier ones.
        self.running: dict[str, LocalProcess] = {}

    def add(self, process: LocalProcess) -> None:
        self.running[process.id] = process
        process.ending.add_done_callback(lambda _: self.running.pop(process.id))

    def is_busy(self, area: WorkArea) -> bool:
        """Whether a background command of any conversation runs in this folder on this node."""
        return any(process.area.path == area.path for process in self.running.values())

    async def stop_all(self, area: WorkArea) -> None:
        """Stop every background command in this folder on this node, and wait until all are gone.

        Each one's model is told, and is woken if it asked for that.
        """
        found = [process for process in self.running.values() if process.area.path == area.path]
        await stop(found, "Sayso had to change the workspace's files")

    async def stop_of(self, tenant: str, person_id: str) -> None:
        """Stop a person's background commands on this node, without waking anyone."""
        who = tenant, person_id
        found = [p for p in self.running.values() if (p.person.tenant, p.person.id) == who]
        for process in found:
            process.wakes = False
        await stop(found, "the data of the person who started it was erased")

    def kill(self, process_id: str, why: str) -> None:
        if process := self.running.get(process_id):
            process.kill(why)


async def stop(processes: Iterable[LocalProcess], why: str) -> None:
    endings = []
    for process in processes:
        process.kill(why)
        endings.append(process.ending)
    if endings:
        await asyncio.wait(endings)
