"""The process that confines one command with nono, and outlives everything the command starts.

It reads a `Request` from standard input and starts the command as its child. When the command exits
or standard input closes, it kills all the command's processes and removes the temporary folder.
Standard input closes when the gateway stops the command, and also when the gateway dies.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypedDict

if TYPE_CHECKING:
    from nono_py import CapabilitySet

CANNOT_CONFINE = 126  # The exit status, as a shell reports a program that it cannot run.

# By itself nono lets a macOS command use any system service, some of which start programs.
_SEATBELT_RULES = (
    "(allow signal (target same-sandbox))",
    "(allow process-info* (target same-sandbox))",
    '(deny sysctl-read (sysctl-name-prefix "kern.procargs"))',
    "(deny mach-lookup)",
    '(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))',
    '(allow mach-lookup (global-name "com.apple.system.notification_center"))',
)
_SEATBELT_NETWORK_RULES = (
    "(deny network-outbound (remote unix-socket))",
    '(allow network-outbound (literal "/private/var/run/mDNSResponder"))',
    '(allow mach-lookup (global-name "com.apple.trustd.agent"))',
)


class Request(TypedDict):
    argv: list[str]
    env: dict[str, str]
    workspace: str
    temp: str
    readable: list[str]
    writable: list[str]  # Besides the workspace and the temporary folder.
    devices: list[str]
    network: bool
    max_threads: int


def main() -> NoReturn:
    # A descriptor that the gateway inherited would give the command a way around the sandbox.
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        if descriptor > 2:
            with contextlib.suppress(OSError):
                os.close(descriptor)
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        os._exit(CANNOT_CONFINE)  # The gateway has gone.
    request: Request = json.loads(line)
    try:
        status = _run_on_linux(request) if sys.platform == "linux" else _run_on_macos(request)
    except Exception as error:
        status = _report(error)
    finally:
        remove_folder(request["temp"])
    os._exit(status)


def remove_folder(folder: str) -> None:
    """Remove a folder, also where a command has taken away our permission to enter it."""
    with contextlib.suppress(OSError):
        Path(folder).chmod(0o700)
        for parent, names, _ in os.walk(folder):
            for inner in (Path(parent, name) for name in names):
                if not inner.is_symlink():
                    inner.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _run_on_linux(request: Request) -> int:
    import nono_py

    from sayso.adapters.tools.sandbox import broker, linux

    capabilities = _capabilities(request)
    system_call_filter = linux.build_filter(request["network"])
    linux.drop_privileges()
    linux.adopt_orphans()
    signals = _watch_signals()
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        try:
            _prepare_child(request)
            linux.limit_child(request["max_threads"])
            nono_py.apply_seccomp(capabilities)
            socket.send_fds(theirs, [b"."], [linux.load_filter(system_call_filter)])
            _execute(request)
        except BaseException as error:
            os._exit(_report(error))
    try:
        theirs.close()
        listeners = socket.recv_fds(ours, 1, 1)[1]  # Empty if the child could not be confined.
        writable = [*map(Path, _writable_folders(request))]
        while (status := _exit_status(child)) is None:
            events = _wait(signals, *listeners)
            if events is None:
                return 128 + signal.SIGKILL
            for listener in listeners:
                if events.get(listener, 0) & select.POLLIN:
                    broker.answer(listener, writable)
        return status
    finally:
        linux.kill_descendants()


def _run_on_macos(request: Request) -> int:
    import nono_py

    capabilities = _capabilities(request)
    for rule in _SEATBELT_RULES + (_SEATBELT_NETWORK_RULES if request["network"] else ()):
        capabilities.platform_rule(rule)
    signals = _watch_signals()
    if not (child := os.fork()):
        try:
            _prepare_child(request)
            nono_py.apply(capabilities)
            _execute(request)
        except BaseException as error:
            os._exit(_report(error))
    try:
        while (status := _exit_status(child)) is None:
            if _wait(signals) is None:
                return 128 + signal.SIGKILL
        return status
    finally:
        kill_by_session_or_folder(child, request["temp"])


def kill_by_session_or_folder(session: int, temp: str) -> None:
    """Kill a command's processes on macOS, which cannot adopt orphans.

    They are recognised by their session, or by the temporary folder in their environment.
    """
    import psutil

    for _ in range(100):
        found = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.status() != psutil.STATUS_ZOMBIE and (
                    os.getsid(process.pid) == session or temp in process.environ().values()
                ):
                    process.kill()
                    found = True
        if not found:
            return
        time.sleep(0.01)


def _capabilities(request: Request) -> "CapabilitySet":
    from nono_py import AccessMode, CapabilitySet

    capabilities = CapabilitySet()
    writable = [*_writable_folders(request), *request["devices"]]
    for mode, paths in ((AccessMode.READ, request["readable"]), (AccessMode.READ_WRITE, writable)):
        for path in filter(os.path.exists, paths):
            allow = capabilities.allow_path if Path(path).is_dir() else capabilities.allow_file
            allow(path, mode)
    if not request["network"]:
        capabilities.block_network()
    return capabilities


def _writable_folders(request: Request) -> list[str]:
    return [request["workspace"], request["temp"], *request["writable"]]


def _prepare_child(request: Request) -> None:
    os.setsid()
    os.chdir(request["workspace"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)


def _execute(request: Request) -> NoReturn:
    os.execve(request["argv"][0], request["argv"], request["env"])


def _watch_signals() -> int:
    """Return a pipe that receives the number of each signal that the supervisor must handle."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return reading


def _wait(signals: int, *others: int) -> dict[int, int] | None:
    """Wait for events and return them by descriptor, or return None if the command must end now."""
    poll = select.poll()
    for descriptor in (0, signals, *others):
        poll.register(descriptor, select.POLLIN)
    events = dict(poll.poll())
    if 0 in events or (signals in events and set(os.read(signals, 4096)) != {signal.SIGCHLD}):
        return None
    return events


def _exit_status(child: int) -> int | None:
    """Reap the processes that have ended, and return the command's status if it is among them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            code = os.waitstatus_to_exitcode(ended[1])
            return code if code >= 0 else 128 - code
    return None


def _report(error: BaseException) -> int:
    print(f"The sandbox failed: {error}", file=sys.stderr, flush=True)
    return CANNOT_CONFINE
