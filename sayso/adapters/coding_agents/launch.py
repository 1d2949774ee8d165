"""Starts a coding agent as a sandboxed command, with its home folder and its way to the model."""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial

from yarl import URL

from sayso.adapters.coding_agents import presets
from sayso.adapters.coding_agents.definition import Definition
from sayso.adapters.coding_agents.events import Events
from sayso.adapters.coding_agents.home import SANDBOX_HOME, Home
from sayso.adapters.coding_agents.model_proxy import ModelProxy
from sayso.adapters.coding_agents.process import Process, failure
from sayso.adapters.coding_agents.programs import Program
from sayso.adapters.tools.network.access import NetworkSettings
from sayso.adapters.tools.sandbox.base import Launch, Mount, shell_program
from sayso.adapters.tools.sandbox.loopback import Loopback
from sayso.adapters.tools.shell.command import Command, TimeLimit
from sayso.adapters.tools.shell.disk import DiskUsage
from sayso.adapters.tools.shell.jobs import JobPlan
from sayso.adapters.tools.shell.networks import Networks
from sayso.adapters.tools.shell.output import Output, StreamMask
from sayso.adapters.tools.shell.proxying import CommandProxy
from sayso.adapters.tools.shell.rights import Rights
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.tasks import cancel_and_wait
from sayso.runtime.ports.coding_agents import CodingAgentFailed
from sayso.runtime.ports.coding_process import ModelUse
from sayso.runtime.ports.tool import ToolContext, ToolError

_ERROR_CHARACTERS = 4000  # How much of the agent's standard error is kept.


@contextlib.asynccontextmanager
async def running(
    agent: Definition, program: Program, context: ToolContext, uses: list[ModelUse]
) -> AsyncIterator[Process]:
    async with contextlib.AsyncExitStack() as stack:
        try:
            process = await _start(agent, program, context, uses, stack)
        except (OSError, ToolError) as error:
            raise failure(agent.name, str(error)) from None
        try:
            yield process
        except CodingAgentFailed:
            raise
        except Exception:  # The run was suspended, and will need the agent's session.
            await process.finish()
            raise
        await process.finish()


async def _start(
    agent: Definition,
    program: Program,
    context: ToolContext,
    uses: list[ModelUse],
    stack: contextlib.AsyncExitStack,
) -> Process:
    """Start the agent's proxy and its process. Leaving `stack` ends them."""
    assert context.area
    home, events = Home.of(agent.name, context), Events()
    saved = await asyncio.to_thread(home.session)
    network = await stack.enter_async_context(Networks().join(None, shares=False, needed=True))
    if not (network and network.loopback):
        raise ToolError(f"Its sandbox has no network: {network and network.problem}")
    channel = stack.enter_context(await asyncio.to_thread(network.loopback.listen))
    for_model = stack.enter_context(await asyncio.to_thread(network.loopback.listen))
    # If `[shell] hosts` lists this address, it means the gateway's machine to the agent.
    is_listed = any(host.name == "127.0.0.1" for host in agent.access.hosts)
    origin = f"http://{'localhost' if is_listed else '127.0.0.1'}:{for_model.getsockname()[1]}"
    proxy = ModelProxy(agent.route, URL(origin), events.may_call_model, uses, context.mask)
    stack.push_async_callback(cancel_and_wait, [asyncio.create_task(proxy.serve(for_model))])
    plan = _plan(agent, program, context, home, origin, channel.getsockname()[1])
    command = Command(
        prepare=partial(_launch, plan, home),
        workspace=context.workspace,
        output=Output(StreamMask(Secrets(), context.mask), None, characters=_ERROR_CHARACTERS),
        max_output_megabytes=agent.caps.output_megabytes,
        time_limit=TimeLimit(agent.timeout, f"[coding_agents.{agent.name}] timeout"),
        disk=DiskUsage().watch(context.area),
        join_network=contextlib.nullcontext(network),
        proxy=plan.proxy,
        background=True,
    )
    stack.push_async_callback(_stop, command, ending := command.start())
    process = Process(
        agent=agent,
        home=home,
        saved=saved,
        events=events,
        proxy=proxy,
        ending=ending,
        mask=context.mask,
    )
    await process.connect(channel, stack)
    return process


def _plan(
    agent: Definition,
    program: Program,
    context: ToolContext,
    home: Home,
    origin: str,
    channel_port: int,
) -> JobPlan:
    model, access = agent.route.model, agent.access_for(context.person.tenant)
    env = presets.usual_variables(origin, model) | agent.preset.variables(origin, model)
    env |= {"HOME": str(SANDBOX_HOME), "SHELL": shell_program()}
    for name, value in agent.env.items():
        env[name] = value.replace("{model_url}", origin).replace("{model}", model)
        env[name] = env[name].replace("{key}", presets.PLACEHOLDER_KEY)
    channel = f"/dev/tcp/127.0.0.1/{channel_port}"
    mounts = [Mount(path, path) for path in (*program.paths, *agent.mounts)]
    policy = Rights.of((), (), access, NetworkSettings(), context).policy
    return JobPlan(
        # A sandbox's standard input is its lifeline, and it inherits no other descriptor. So
        # bash connects the agent's input and output to a socket in the sandbox's own network.
        # Each gets its own connection, because asyncio takes input on its output for a hang-up.
        command=f"exec {shlex.join(program.argv)} <{channel} >{channel}",
        context=context,
        access=replace(access, env=env),
        caps=agent.caps,
        skills={},
        agent_folders=agent.agent_folders,
        proxy=CommandProxy(policy, context) if policy else None,
        mounts=[*mounts, Mount(home.path.resolve(), SANDBOX_HOME, writable=True)],
        nests=True,
    )


def _launch(
    plan: JobPlan, home: Home, cleanup: contextlib.ExitStack, loopback: Loopback | None
) -> Launch:
    """Prepare the launch, and hold the home folder to the same limit on disk as the workspace."""
    assert plan.context.area
    home.create()
    disk = DiskUsage().watch(replace(plan.context.area, path=home.path))
    disk.start()
    launch = plan.launch(cleanup, loopback)
    usual: Callable[[int], str | None] = launch.exceeded or (lambda _: None)

    def exceeded(process: int) -> str | None:
        too_large = disk.exceeded()
        return usual(process) or (too_large and too_large.replace("the workspace", "its home"))

    return replace(launch, exceeded=exceeded)


async def _stop(command: Command, ending: asyncio.Task[object]) -> None:
    command.stop("its turn ended")
    await asyncio.shield(asyncio.gather(ending, return_exceptions=True))
