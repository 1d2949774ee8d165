"""An engine with no gateway around it, for tests and benchmarks of the runtime alone."""

from sayso.adapters.audit_search.index import StoredAuditIndex
from sayso.adapters.cron import CronCalendar
from sayso.adapters.queue import MemoryQueue
from sayso.adapters.tools.confinement import Protected
from sayso.adapters.workspaces.service import Commands, LocalSnapshots
from sayso.runtime.approvals.guard import Guard
from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import FIRST_AGENT, OPERATOR
from sayso.runtime.core.workspaces import Workspaces
from sayso.runtime.engine import Engine
from sayso.runtime.models.router import Models
from sayso.runtime.node.hub import Hub
from sayso.runtime.node.local import LocalNode
from sayso.runtime.people.identity import People
from sayso.runtime.runs.submissions import Submission
from sayso.runtime.tools.toolbox import Toolbox
from sayso.runtime.unit_of_work import Configuration


def bare_engine(store, model, tools, folder, limits, rules=()):
    config = Configuration(
        limits=limits,
        secrets=(secrets := Secrets()),
        cipher=Cipher(),
        people=People({}),
        workspaces=(workspaces := Workspaces(folder)),
        snapshots=LocalSnapshots(workspaces, Protected(), Commands(None, lambda _: False, None)),
        models=Models({"default": model}),
        tools=Toolbox(tools),
        calendar=CronCalendar("UTC"),
        languages={},
        check_schedule=lambda *_: None,
    )
    node = LocalNode(Hub(secrets), limits.max_concurrent_runs)
    index = StoredAuditIndex(store)
    return Engine(
        config, store=store, queue=MemoryQueue(), node=node, guard=Guard(rules), audit_index=index
    )


async def chat(engine, message):
    """The message's run, once it has ended or waits for a person."""
    submission = Submission(sender=OPERATOR, agent=FIRST_AGENT, content=message)
    return await engine.streams.result(await engine.submit_local(submission))
