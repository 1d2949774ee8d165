"""The `shell` tool: runs one command in the workspace, with a clean environment and limits."""

import asyncio
import contextlib
import os
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import Field, field_validator

from sayso.adapters.tools import bash, scripts
from sayso.adapters.tools.confinement import Protected
from sayso.adapters.tools.network.access import NetworkSettings
from sayso.adapters.tools.sandbox.base import Sandbox
from sayso.adapters.tools.sandbox.usage import Caps
from sayso.adapters.tools.shell import cache, explanations, results
from sayso.adapters.tools.shell.command import Command, TimeLimit
from sayso.adapters.tools.shell.disk import DiskUsage
from sayso.adapters.tools.shell.jobs import SANDBOX_LOGS, SANDBOX_SKILLS, Access, JobPlan
from sayso.adapters.tools.shell.networks import Networks
from sayso.adapters.tools.shell.output import Log, Output, StreamMask
from sayso.adapters.tools.shell.proxying import CommandProxy
from sayso.adapters.tools.shell.rights import Rights, host_patterns
from sayso.runtime.core.hosts import Host
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.processes import Ending
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import Json, Pin
from sayso.runtime.core.workspaces import WorkArea
from sayso.runtime.execution.background import BackgroundCommands
from sayso.runtime.node.processes import LocalProcess
from sayso.runtime.ports.tool import CallInfo, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

MAX_COMMAND_CHARACTERS = 30_000  # Linux allows one argument 128 KiB.
# A background command's call waits this long, so that it can report a failure to start.
STARTUP_SECONDS = 1.0
SETUP_SECONDS = 3600
MAX_RIGHTS = 20  # For the hosts of one call, and for its credentials.
_CLEAN_UP_SECONDS = 120
_NOTE_CHARACTERS = 600  # The part of a result that is kept free for the lines after the output.
_DESCRIPTION = "Run a bash command in the workspace. Its processes end with it."


class ShellArguments(Arguments):
    command: str = Field(min_length=1, max_length=MAX_COMMAND_CHARACTERS)
    timeout: float | None = Field(None, gt=0, description="Seconds")
    background: bool | None = Field(None, description="Keep it running, as for a server")
    wake: bool | None = Field(None, description="Run in background; wake me when it ends")
    write_git: bool | None = None
    hosts: list[str] | None = Field(None, max_length=MAX_RIGHTS, description="Hosts to open")
    credentials: list[str] | None = Field(None, max_length=MAX_RIGHTS, description="Their names")

    @field_validator("hosts", "credentials", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @property
    def in_background(self) -> bool:
        return bool(self.background or self.wake)


@dataclass(frozen=True)
class ShellLimits:
    timeout: float = 600
    max_timeout: float = 3600
    caps: Caps = field(default_factory=Caps)
    max_background: int = 8  # For each conversation.
    background_idle: float = 3600
    result_characters: int = Limits().max_result_characters

    @property
    def output_characters(self) -> int:
        """The longest output that a result holds whole."""
        return max(self.result_characters - _NOTE_CHARACTERS, self.result_characters * 3 // 4, 2)


class Shell(TypedTool[ShellArguments]):
    workspace_use = "changes"
    other_arguments = ("hosts", "credentials")
    protected = Protected()  # A card never shows these files, even if a command names them.
    agent_folders: Sequence[Path] = ()  # All the folders in which any conversation can write.
    # The wiring sets these two once the engine exists.
    background: BackgroundCommands | None = None
    secrets = Secrets()

    def __init__(
        self,
        sandbox: Sandbox | None,
        *,
        env: Mapping[str, str],
        limits: ShellLimits | None = None,
        trusted: Collection[str] = ("default",),
        guest_sandbox: Sandbox | None = None,
        hosts: Sequence[Host] = (),
        network: NetworkSettings | None = None,
    ) -> None:
        """The `trusted` tenants get `env`, `hosts` and `sandbox`, where None means no confinement.

        Other tenants get `guest_sandbox`, or no shell if that is None.
        """
        super().__init__("shell", _DESCRIPTION, ShellArguments)
        self._trusted, self._network = trusted, network or NetworkSettings()
        self._trusted_access = Access(sandbox, env, hosts, may_ask_for_hosts=True)
        # An argument that the settings do not use costs no bytes in a request.
        has_proxy = self._trusted_access.can_mount
        for name, is_used in (("hosts", hosts), ("credentials", self._network.credentials.all)):
            if not (has_proxy and is_used):
                del self.spec.parameters["properties"][name]
        self._in_background: dict[Command, Path] = {}  # Each with its workspace.
        self.guest_sandbox, self._guest_access = guest_sandbox, Access(guest_sandbox, {})
        self._disk, self._networks = DiskUsage(), Networks()
        self.limits = limits or ShellLimits()
        self.tenants = None if guest_sandbox else frozenset(trusted)
        self.skills: Callable[[], Mapping[str, Path]] = dict  # Each skill's folder, by name.
        # The tool's own timeout must fire first, so that it can report the output so far.
        self.timeout = self.limits.max_timeout + _CLEAN_UP_SECONDS

    def succeed(self, earlier: "Shell") -> None:
        """Take over the running commands of the shell that this one replaces at a reload."""
        self._in_background = earlier._in_background
        self._disk, self._networks = earlier._disk, earlier._networks

    def skill_folder(self, name: str, folder: Path, context: ToolContext) -> Path:
        """The path at which this person's commands find a skill's folder."""
        return self._access(context).place(folder, SANDBOX_SKILLS / name)

    def log(self, name: str, area: WorkArea, context: ToolContext) -> Log:
        """Locate the log of the command with this name."""
        path = area.logs / f"{name}.log"
        return Log(path, self._access(context).place(path, SANDBOX_LOGS / path.name))

    def briefing(self, context: ToolContext) -> str:
        timeout, longest = self.limits.timeout, self.limits.max_timeout
        access = self._access(context)
        text = explanations.briefing(access, context.area, timeout, longest)
        if access.can_mount and (usable := self._network.credentials.usable(context)):
            listed = ", ".join(f"{each.name} ({each.url})" for each in usable)
            text += (
                f" To let curl, git or gh use one of these, name it in credentials: {listed}. "
                "Git then ignores settings that you wrote, so give it a remote's address."
            )
        return text

    def inspect(self, arguments: ShellArguments, context: ToolContext) -> CallInfo:
        access, area, background = self._access(context), context.area, arguments.in_background
        is_shared = area is not None and area.kind == "shared"
        if "\0" in arguments.command:
            raise ToolError("A command cannot hold a NUL character.")
        if is_shared and background and arguments.write_git:
            raise ToolError("A background command cannot have write_git. Run git by itself.")
        rights = self._rights(arguments, context)
        if access.sandbox:
            access.sandbox.check(context.workspace.resolve())
        exposed = explanations.why_exposed(access, context.mask)
        lasting = is_shared and explanations.why_not_undoable(
            access, background=background, write_git=bool(arguments.write_git)
        )
        is_full = area is not None and self._disk.is_over_limit(area)
        full = Text("The workspace is over its limit on disk") if is_full else None
        # Outside a copy, a person expects to be asked, and knows the settings.
        surprises = access.sandbox is None or (area is not None and area.kind == "copy")
        given = {name: value for name, value in arguments.model_dump().items() if value}
        given |= {"background": True} if background else {}
        given |= rights.arguments
        info = CallInfo(
            given,
            caution=(exposed if surprises else None) or lasting or full,
            contained=not (exposed or lasting or full or rights.arguments),
            summary=explanations.summary(area, rights, background=background),
            rights=tuple(rights.arguments),
            lists_changes=bool(rights.arguments or (access.sandbox and access.sandbox.network)),
        )
        return _with_command(info, arguments.command)

    def patterns(self, argument: str, pattern: str) -> list[str]:
        if argument == "credentials":
            return self._network.credentials.patterns(pattern)
        return host_patterns(pattern) if argument == "hosts" else bash.command_patterns(pattern)

    def wider_patterns(self, argument: str, pattern: str) -> list[str]:
        return bash.patterns_with_options(pattern) if argument == "command" else [pattern]

    async def pins(self, arguments: Json, context: ToolContext) -> tuple[Pin, ...]:
        command = self.parse(arguments).command
        return await asyncio.to_thread(scripts.pins, command, context, self.protected)

    async def call(self, arguments: ShellArguments, context: ToolContext) -> str:
        plan, rights = self._plan(arguments.command, context), self._rights(arguments, context)
        plan.proxy = CommandProxy(rights.policy, context) if rights.policy else None
        if not rights.arguments:
            return await self._execute(arguments, plan)
        assert plan.access.sandbox
        plan.access = replace(plan.access, sandbox=replace(plan.access.sandbox, network=False))
        plan.has_rights = True
        # A background command could otherwise swap a file that this one is about to run.
        others = [c for c, folder in self._in_background.items() if folder == context.workspace]
        async with contextlib.AsyncExitStack() as stack:
            for other in others:
                await stack.enter_async_context(other.paused())
            if others:
                await context.check_files()
            return await self._execute(arguments, plan)

    async def _execute(self, arguments: ShellArguments, plan: JobPlan) -> str:
        background, name, context = arguments.in_background, _new_name(), plan.context
        # A mount that protects a file is lost when someone outside replaces that file. So a
        # command that stays for hours never gets to write next to git's settings.
        plan.writes_git = not (context.contained or background)
        command = self._command(name, plan, self._time_limit(arguments), background=background)
        if background and not (self.background and context.area):
            raise ToolError("A command can run in the background only in a conversation.")
        if self.background and context.area:
            self.background.keep_alive(context.area)
            if background:
                await self.background.check_room(
                    context, self.limits.max_background, arguments.wake
                )
        task = command.start()
        if background and plan.access.can_mount:
            self._in_background[command] = context.workspace
            task.add_done_callback(lambda _: self._in_background.pop(command))
        async with _stopped_on_error(command, task):
            await command.launched.wait()
            await asyncio.wait([task], timeout=STARTUP_SECONDS if background else None)
            if not task.done():
                assert self.background and context.area
                process = LocalProcess(
                    id=name,
                    command=context.mask(arguments.command),
                    area=context.area,
                    person=context.person,
                    idle_seconds=self.limits.background_idle,
                    ending=task,
                    kill=command.stop,
                    wakes=bool(arguments.wake),
                )
                await self.background.adopt(process, context.session_id, self.limits.max_background)
                return results.of_running(process, command, plan.access)
        return results.of_ended(task.result(), command, plan, self.limits.max_timeout)

    async def run_setup(self, area: WorkArea, context: ToolContext) -> None:
        """Run the workspace's `setup` command, if it has one, in a new copy at `area.path`.

        Raises `ToolError` with the end of the output if it fails.
        """
        if not (area.named and area.named.setup):
            return
        context = replace(context, workspace=area.path, area=area)
        plan = self._plan(area.named.setup, context)
        if sandbox := plan.access.sandbox:
            plan.access = replace(plan.access, sandbox=replace(sandbox, network=True))
        plan.is_setup, seconds = True, max(SETUP_SECONDS, self.limits.max_timeout)
        command = self._command(f"setup-{_new_name()}", plan, TimeLimit(seconds, "its limit"))
        await asyncio.to_thread(command.output.start_log)
        task, what = command.start(), f"The setup command of [workspaces.{area.named.name}]"
        try:
            async with _stopped_on_error(command, task):
                await asyncio.wait([task])
        finally:
            if not plan.access.can_mount:
                await asyncio.to_thread(cache.separate_hard_links, area.path)
        ending = task.result()
        if not command.succeeded:
            raise ToolError(f"{what} failed.\n{results.of_setup(ending, command)}")

    def _access(self, context: ToolContext) -> Access:
        return (
            self._trusted_access if context.person.tenant in self._trusted else self._guest_access
        )

    def _rights(self, arguments: ShellArguments, context: ToolContext) -> Rights:
        hosts, names = arguments.hosts or (), arguments.credentials or ()
        if (hosts or names) and arguments.in_background:
            raise ToolError("A background command cannot have hosts or credentials.")
        return Rights.of(hosts, names, self._access(context), self._network, context)

    def _plan(self, command: str, context: ToolContext) -> JobPlan:
        access = self._access(context)
        if access is self._guest_access and access.sandbox is None:
            raise ToolError("There is no working sandbox, so commands cannot run.", tell=True)
        return JobPlan(
            command=command,
            context=context,
            access=access,
            caps=self.limits.caps,
            skills=self.skills(),
            agent_folders=self.agent_folders,
        )

    def _command(
        self, name: str, plan: JobPlan, limit: TimeLimit | None, *, background: bool = False
    ) -> Command:
        context, area = plan.context, plan.context.area
        can_share = plan.access.can_mount and not (plan.access.online or plan.has_rights)
        return Command(
            prepare=plan.launch,
            workspace=context.workspace,
            output=Output(
                StreamMask(self.secrets, context.mask),
                self.log(name, area, context) if area else None,
                characters=self.limits.output_characters,
            ),
            max_output_megabytes=self.limits.caps.output_megabytes,
            time_limit=limit,
            disk=self._disk.watch(area) if area else None,
            join_network=self._networks.join(
                area if can_share else None, shares=background, needed=plan.proxy is not None
            ),
            proxy=plan.proxy,
            background=background,
        )

    def _time_limit(self, arguments: ShellArguments) -> TimeLimit | None:
        if (asked := arguments.timeout) is None:
            default = TimeLimit(self.limits.timeout, "[shell] timeout")
            return None if arguments.in_background else default
        if asked < self.limits.max_timeout:
            return TimeLimit(asked, "the call's timeout")
        return TimeLimit(self.limits.max_timeout, "[shell] max_timeout")


@contextlib.asynccontextmanager
async def _stopped_on_error(command: Command, task: asyncio.Task[Ending]) -> AsyncIterator[None]:
    """If the block fails or is cancelled, stop the command and wait for its clean-up."""
    try:
        yield
    except BaseException:
        command.stop("its call was stopped")
        await asyncio.shield(asyncio.gather(task, return_exceptions=True))
        raise


def _with_command(info: CallInfo, command: str, *, is_part: bool = False) -> CallInfo:
    """Add a command, and what the guard needs to know about its parts, to a call's description."""
    parsed, given = bash.parse(command), info.arguments
    parts = () if is_part else parsed.chain
    return replace(
        info,
        arguments=given | {"command": command},
        inner=tuple(given | {"command": inner} for inner in parsed.commands),
        compound=parsed.compound,
        understood=parsed.understood,
        chain=tuple(_with_command(info, part, is_part=True) for part in parts),
    )


def _new_name() -> str:
    return os.urandom(4).hex()
