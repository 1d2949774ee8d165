"""Chooses a sandbox back end by testing that it really confines a command."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from sayso.adapters.tools.sandbox.base import Job, Sandbox, shell_program
from sayso.adapters.tools.sandbox.bubblewrap import Bubblewrap
from sayso.adapters.tools.sandbox.nono import Nono

BACK_ENDS: tuple[type[Sandbox], ...] = (Nono,) if sys.platform == "darwin" else (Bubblewrap, Nono)
_SECONDS = 30
_SECRET = "the test file's text"
_PROBE = """
cat "$1"; echo changed >>"$1"
(: >"/dev/tcp/127.0.0.1/$2") || nc -z -w 1 127.0.0.1 "$2"
echo done >finished
"""


class NoSandbox(Exception):
    """No back end works. The message says why each one failed."""

    @property
    def advice(self) -> str:
        last_resort = 'To run commands unconfined instead, set [shell] sandbox = "off".'
        if sys.platform == "darwin":
            return f"Install nono-py, and start Sayso outside any other sandbox. {last_resort}"
        return (
            "Install bubblewrap (sudo apt install bubblewrap) and allow it user namespaces, or "
            f"use Linux 5.13 or later with Landlock enabled and libseccomp installed. {last_resort}"
        )


def working_back_end() -> type[Sandbox]:
    faults = []
    for back_end in BACK_ENDS:
        sandbox = back_end()
        try:
            if not (fault := _fault_of(sandbox)):
                return back_end
        except OSError as error:
            fault = error.strerror or str(error)
        faults.append(f"{sandbox.name}: {fault.rstrip('.')}")
    raise NoSandbox("; ".join(faults))


def _fault_of(sandbox: Sandbox) -> str | None:
    """Run a probe command, and describe the first check that fails.

    The command must finish, but fail to read or write a file outside and to reach our socket.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        (workspace := folder / "workspace").mkdir()
        (outside := folder / "outside").write_text(_SECRET)
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        argv = [shell_program(), "-c", _PROBE, "probe", str(outside), str(server.getsockname()[1])]
        output = _run(sandbox, Job(argv, workspace), stack)
        if _SECRET in output:
            return "a command could read a file outside its workspace"
        if outside.read_text() != _SECRET:
            return "a command could write a file outside its workspace"
        server.setblocking(False)
        try:
            server.accept()[0].close()
            return "a command could reach the network"
        except BlockingIOError:
            pass
        if not (workspace / "finished").exists():
            return output.strip().rpartition("\n")[2] or "a test command did not finish"
    return None


def _run(sandbox: Sandbox, job: Job, stack: ExitStack) -> str:
    launch = sandbox.launch(job, stack)
    output = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with subprocess.Popen(
        launch.argv,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env=launch.env,
        cwd=job.workspace,
        bufsize=0,
        start_new_session=True,
    ) as process:  # Leaving the block closes standard input, which ends the command.
        assert process.stdin
        try:
            process.stdin.write(launch.stdin)
            process.wait(_SECONDS)
        except (BrokenPipeError, subprocess.TimeoutExpired):
            pass  # The missing file "finished" reports it.
    return os.pread(output.fileno(), 2**16, 0).decode(errors="replace")
