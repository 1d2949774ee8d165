"""Writes a command's result for the model: its output, and then Sayso's notes in brackets."""

import re
from collections.abc import Iterable, Iterator

from sayso.adapters.tools.shell.command import Command
from sayso.adapters.tools.shell.jobs import Access, JobPlan
from sayso.adapters.tools.shell.output import Output
from sayso.runtime.core.processes import Ending
from sayso.runtime.node.processes import LocalProcess
from sayso.runtime.ports.tool import OutcomeUnknown, ToolError

_SETUP_CHARACTERS = 1500
_NO_NETWORK = re.compile(
    "Could not resolve host|failure in name resolution|Name or service not known|EAI_AGAIN|"
    "ENOTFOUND|ENOTCACHED|Network is unreachable|network was disabled|connectivity is disabled"
)
_NEEDS_GIT_SETTINGS = re.compile(
    "does not appear to be a git repository|No configured push destination|has no upstream branch|"
    "no tracking information|No remote repository specified|transport '\\w+' not allowed|"
    "no git remotes found|could not write config file"
)


def of_ended(ending: Ending, command: Command, plan: JobPlan, max_timeout: float) -> str:
    """Return the result of a command that has ended, or raise it as a `ToolError` if it failed."""
    notes = [] if command.succeeded else [ending.status]
    if command.timed_out and (limit := command.time_limit):
        longer = f"a timeout of up to {max_timeout:g}, or " if limit.seconds < max_timeout else ""
        notes.append(f"If it needs more time, use {longer}background without a timeout.")
    notes += filter(None, [plan.git.hint(ending.output), _network_hint(ending.output, plan)])
    notes += command.network_problems
    if command.background and command.succeeded:
        notes.append("It has already ended, with exit status 0. Nothing keeps running.")
    if command.output.is_shortened:
        notes += _where_logged(command.output)
    text = _with_notes(ending.output, notes)
    if not command.succeeded:
        raise (OutcomeUnknown if command.was_killed else ToolError)(text)
    return text or "[exit status 0, no output]"


def of_running(process: LocalProcess, command: Command, access: Access) -> str:
    """Return the result of a command that now runs in the background."""
    wake = " You will be woken when it ends, so you can answer now." if process.wakes else ""
    notes = [f"Running in the background as {process.id}. `processes` reads or stops it.{wake}"]
    if access.sandbox and not (access.online or access.can_mount):
        notes.append(f"{access.sandbox.name} has no loopback, so no command can connect to it.")
    elif command.network and command.network.problem:
        notes.append(f"No other command can connect to it: {command.network.problem}.")
    notes += command.network_problems
    return _with_notes(command.output.text(), [*notes, *_where_logged(command.output)])


def of_setup(ending: Ending, command: Command) -> str:
    notes = [ending.status, *_where_logged(command.output)]
    return _with_notes(ending.output[-_SETUP_CHARACTERS:], notes)


def _network_hint(output: str, plan: JobPlan) -> str | None:
    if plan.has_rights and _NEEDS_GIT_SETTINGS.search(output):
        return (
            "With hosts or credentials, git cannot read or write its settings. Name the address "
            "and the branch, as in `git push https://HOST/PATH.git HEAD:refs/heads/NAME`."
        )
    if not _NO_NETWORK.search(output) or plan.access.online:
        return None
    if plan.proxy:
        return "Only HTTP and HTTPS work, and only in a program that obeys $https_proxy."
    if plan.access.may_ask_for_hosts and plan.access.can_mount:
        return 'It had no network. To ask a person for some, call shell with hosts=["HOST"].'
    return None


def _with_notes(output: str, notes: Iterable[str]) -> str:
    return "\n".join(filter(None, [output, *(f"[{note}]" for note in notes)]))


def _where_logged(output: Output) -> Iterator[str]:
    if output.log and output.log.problem:
        yield f"The whole output could not be kept: {output.log.problem}."
    elif output.log:
        yield f"The whole output is in {output.log.shown_as}"
