"""What the shell tells people and the model about a call, and whether the call is contained."""

import re
from collections.abc import Callable

from sayso.adapters.tools.confinement import SANDBOX_WORKSPACE
from sayso.adapters.tools.shell.cache import SANDBOX_CACHE
from sayso.adapters.tools.shell.jobs import Access
from sayso.adapters.tools.shell.rights import Rights
from sayso.runtime.core.i18n import Text, sentences
from sayso.runtime.core.workspaces import WorkArea

# A `[shell] env` variable with any other name may be a credential.
HARMLESS_VARIABLE = re.compile(
    "LANG|LANGUAGE|LC_[A-Z]+|TZ|CI|PATH|TERM|COLUMNS|LINES|NO_COLOR|FORCE_COLOR|PAGER|EDITOR|"
    "NODE_ENV|PYTHON(UNBUFFERED|DONTWRITEBYTECODE|UTF8|PATH)|GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)"
)


def why_exposed(access: Access, mask: Callable[[str], str]) -> Text | None:
    """Name the setting that lets commands reach more than the workspace, if there is one."""
    if access.sandbox is None:
        return Text("No sandbox: this runs with the gateway's rights")
    if access.sandbox.network:
        return Text("It can use the network, because of [shell] network")
    if access.sandbox.mounts:
        return Text("It can read files outside the workspace, because of [shell] mounts")
    for name, value in access.env.items():
        if not HARMLESS_VARIABLE.fullmatch(name) or mask(value) != value:
            return Text("It gets {name} from [shell] env, which may be a credential", name=name)
    return None


def why_not_undoable(access: Access, *, background: bool, write_git: bool) -> Text | None:
    """Say why undo may miss what a command changes in a shared workspace, if it may."""
    if access.sandbox and not access.can_mount:
        return Text(
            "{sandbox} cannot keep it from changing git's data, hooks and settings",
            sandbox=access.sandbox.name,
        )
    if background:
        return Text("Undo does not cover the changes that it makes later")
    if write_git:
        return Text("It may change git's commits and branches, which undo does not cover")
    return None


def summary(area: WorkArea | None, rights: Rights, *, background: bool) -> Text:
    if area is None or area.named is None:
        place = Text("this conversation's folder")
    elif area.kind == "copy":
        place = Text("this conversation's copy of {name}", name=area.named.name)
    else:
        place = Text("the shared workspace {name}", name=area.named.name)
    if background:
        return Text("Start a command that keeps running in {place}.", place=place)
    parts = [Text("Run a command in {place}.", place=place)]
    for each in rights.credentials:
        where = f"{each.url} ({', '.join(each.methods)})" if each.methods else each.url
        parts.append(Text("It can use the credential {name} at {url}.", name=each.name, url=where))
    if rights.hosts:
        hosts = ", ".join(map(str, rights.hosts))
        parts.append(Text("It can send anything to {hosts}.", hosts=hosts))
    return sentences(*parts)


def briefing(access: Access, area: WorkArea | None, timeout: float, max_timeout: float) -> str:
    """Describe the shell for the system message. It must be the same in every turn."""
    longer = f" (up to {max_timeout:g} s with timeout)" if max_timeout > timeout else ""
    parts = [f"Use shell to run programs. A command is killed after {timeout:g} s{longer}."]
    if (sandbox := access.sandbox) is None:
        return f"{parts[0]} It has no sandbox, and has the machine's files and network."
    if sandbox.network:
        parts.append("It has the network.")
    elif sandbox.can_mount and access.hosts:
        hosts = ", ".join(map(str, access.hosts))
        parts.append(f"It can download from {hosts}, and reaches your background commands on")
        parts.append("localhost. For another host, or to send data, set hosts; a person is asked.")
    elif sandbox.can_mount:
        parts.append("It has no network, but reaches your background commands on localhost.")
    else:
        parts.append("It has no network, not even localhost.")
    if sandbox.can_mount:
        parts.append(f"It can write to {SANDBOX_WORKSPACE}, and to its own empty /tmp.")
    else:
        parts.append("Use relative paths, and $TMPDIR: /workspace and /tmp are not available.")
    named = area.named if area else None
    readable = [*sandbox.mounts, *(named.toolchains if named else ())]
    if named and named.setup and named.cache:
        readable.append(access.place(named.cache, SANDBOX_CACHE))
    parts.append(f"Mounted read-only: {', '.join(['system programs', *map(str, readable)])}.")
    if named and named.setup:
        parts.append("The project's dependencies are already installed.")
    if area and area.kind == "shared" and sandbox.can_mount:
        parts.append("To change .git, as by a commit, set write_git.")
    return " ".join(parts)
