"""The shell tool, and its sandbox."""

import logging
from dataclasses import replace

from sayso.adapters.tools.sandbox.selftest import NoSandbox, working_back_end
from sayso.adapters.tools.sandbox.usage import Caps
from sayso.adapters.tools.shell import Shell
from sayso.config import Settings
from sayso.datadir import CannotStart
from sayso.runtime.tools.toolbox import Condition
from sayso.wiring.private_paths import private_paths, read_only_paths

log = logging.getLogger(__name__)


def shell(settings: Settings) -> tuple[Shell, list[Condition]]:
    """The tool, and its problem if it has one.

    Without a working sandbox the tool serves no tenant. It stays in the toolbox, so that the
    guard rules and agents that name it stay valid.
    """
    options = settings.shell
    trusted, bare, sandbox, conditions = options.tenants, None, None, []
    try:
        back_end = working_back_end()
    except NoSandbox as error:
        problem = f"no sandbox works here ({error}). {error.advice}"
        if options.sandbox == "required":
            raise CannotStart(f'[shell] sandbox is "required", but {problem}') from None
        if options.sandbox == "auto":
            log.warning("The shell tool is not offered, because %s", problem)
            trusted, conditions = [], [Condition("tool", "shell", problem=problem)]
    else:
        bare = back_end(private=private_paths(settings), read_only=read_only_paths(settings))
        if options.sandbox != "off":
            sandbox = replace(bare, network=options.network, mounts=options.mounts)
    tool = Shell(
        sandbox,
        env=options.env,
        timeout=options.timeout,
        caps=Caps(
            options.max_memory_megabytes, options.max_processes, options.max_output_megabytes
        ),
        trusted=trusted,
        guest_sandbox=bare,
    )
    return tool, conditions
