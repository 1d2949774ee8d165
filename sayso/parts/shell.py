"""The shell tool, and its sandbox."""

import logging
import shutil

from sayso.adapters.tools.sandbox import Sandbox
from sayso.adapters.tools.shell import Shell
from sayso.adapters.tools.usage import Caps
from sayso.config import Settings
from sayso.datadir import CannotStart

log = logging.getLogger(__name__)


def shell(settings: Settings) -> Shell:
    shell = settings.shell
    sandbox = None if shell.sandbox == "off" else Sandbox(shell.network, shell.mounts)
    if obstacle := sandbox and sandbox.obstacle():
        if shell.sandbox == "required":
            raise CannotStart(f'[shell] sandbox is "required", but {obstacle}.')
        log.warning(
            "Commands will run without a sandbox, because %s. "
            "Cards say so, and only exact allow rules apply to shell.",
            obstacle,
        )
        sandbox = None
    return Shell(
        sandbox,
        env=shell.env,
        timeout=shell.timeout,
        unconfined=bool(obstacle),
        caps=Caps(shell.max_memory_megabytes, shell.max_processes, shell.max_output_megabytes),
        trusted=shell.tenants,
        guests=not obstacle and bool(shutil.which("bwrap")),
    )
