"""Checks the system calls that are safe only for some targets. This runs in the supervisor.

Landlock does not cover a file's mode, owner and times, nor (on most kernels) other processes. The
seccomp filter pauses those calls and sends them here. A call on a process is resumed if that
process belongs to the command. A call on a file is made by the supervisor itself, if the file is in
a writable folder. If the command's own call were resumed, it could swap the path after the check.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyseccomp as seccomp

_libc = ctypes.CDLL(None, use_errno=True)
# From <linux/seccomp.h> and <linux/fcntl.h>.
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_PATH_MAX = 4096


class _FileCall(NamedTuple):
    """What a call changes, and the positions of its arguments."""

    change: str
    descriptor: int | None
    path: int | None
    value: int
    flags: int | None = None


_FILE_CALLS = {
    "chmod": _FileCall("mode", None, 0, 1),
    "fchmod": _FileCall("mode", 0, None, 1),
    "fchmodat": _FileCall("mode", 0, 1, 2),
    "fchmodat2": _FileCall("mode", 0, 1, 2, flags=3),
    "chown": _FileCall("owner", None, 0, 1),
    "lchown": _FileCall("owner", None, 0, 1),
    "fchown": _FileCall("owner", 0, None, 1),
    "fchownat": _FileCall("owner", 0, 1, 2, flags=4),
    "utimensat": _FileCall("times", 0, 1, 2, flags=3),
    "truncate": _FileCall("size", None, 0, 1),
}
# The first argument of each is a process, or 0 for the caller.
_PROCESS_CALLS = (
    "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo prlimit64 sched_setaffinity "
    "sched_setattr sched_setparam sched_setscheduler"
).split()
# The second argument of each is a process, if the first has this value.
_PRIORITY_CALLS = {"setpriority": 0, "ioprio_set": 1}
# These are always allowed. They pass through the broker so that they block while the command is
# being killed.
_GROUP_CALLS = ("setsid", "setpgid")


def _number(name: str) -> int:
    """Return a system call's number, or a negative one if this architecture lacks the call.

    The number of fchmodat2 is given here, because older versions of libseccomp do not know it.
    """
    return 452 if name == "fchmodat2" else seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)


CALLS = {
    _number(name): name
    for name in (*_FILE_CALLS, *_PROCESS_CALLS, *_PRIORITY_CALLS, *_GROUP_CALLS)
    if _number(name) >= 0
}


def answer(listener: int, writable: Sequence[Path]) -> None:
    """Receive one paused system call, and allow, refuse or perform it."""
    notification = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, notification)
    except (FileNotFoundError, InterruptedError):  # The caller was interrupted or killed.
        return
    request, caller, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
    name, failure, flags = CALLS[number], 0, 0
    try:
        if name in _FILE_CALLS:
            _change_file(name, caller, arguments, writable)
        elif _may_proceed(name, _int(arguments[0]), _int(arguments[1])):
            flags = _CONTINUE
        else:
            failure = errno.EPERM
    except OSError as error:
        failure = error.errno or errno.EPERM
    except OverflowError:
        failure = errno.EINVAL
    with contextlib.suppress(FileNotFoundError):
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(request, 0, -failure, flags))


def all_processes() -> Iterator[int]:
    return (int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit())


def parent_of(process: int) -> int | None:
    try:
        return int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None


def _may_proceed(name: str, first: int, second: int) -> bool:
    if name in _GROUP_CALLS:
        return True
    if name in _PRIORITY_CALLS:
        return first == _PRIORITY_CALLS[name] and (second == 0 or _is_ours(second))
    if name == "kill" and first < -1:
        # A group lies within one session, and the command shares no session with outsiders.
        members = [process for process in all_processes() if _group_of(process) == -first]
        if not members:
            raise ProcessLookupError(errno.ESRCH, "no such group")
        return any(_is_descendant(member) for member in members)
    return first == 0 or (first > 0 and _is_ours(first))


def _is_ours(process: int) -> bool:
    if _is_descendant(process):
        return True
    if parent_of(process) is None:
        raise ProcessLookupError(errno.ESRCH, "no such process")
    return False


def _is_descendant(process: int) -> bool:
    parent = parent_of(process)
    while parent and parent != os.getpid():
        parent = parent_of(parent)
    return bool(parent)


def _group_of(process: int) -> int | None:
    try:
        return os.getpgid(process)
    except OSError:
        return None


def _change_file(name: str, caller: int, arguments: list[int], writable: Sequence[Path]) -> None:
    call = _FILE_CALLS[name]
    descriptor = _open_target(name, caller, arguments)
    try:
        # This path refers to the open file, even if it is renamed now.
        target = Path(f"/proc/self/fd/{descriptor}")
        if not any(map(target.readlink().is_relative_to, writable)):
            raise PermissionError(errno.EPERM, "outside the workspace")
        value = arguments[call.value]
        if call.change == "mode":
            target.chmod(value & 0o7777)
        elif call.change == "owner":
            os.chown(target, _int(value), _int(arguments[call.value + 1]))
        elif call.change == "size":
            os.truncate(target, value)
        else:
            times = _read_memory(caller, value, 32).ljust(32, b"\0") if value else None
            if _libc.utimensat(_AT_FDCWD, bytes(target), times, 0):
                raise OSError(ctypes.get_errno(), "utimensat")
    finally:
        os.close(descriptor)


def _open_target(name: str, caller: int, arguments: list[int]) -> int:
    """Find the file as the caller would, from its working folder or from its descriptor."""
    call = _FILE_CALLS[name]
    descriptor = _AT_FDCWD if call.descriptor is None else _int(arguments[call.descriptor])
    own = f"/proc/{caller}/".encode()
    start = own + (b"cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}".encode())
    if call.path is None or (call.descriptor is not None and not arguments[call.path]):
        return os.open(start, os.O_PATH)
    path = _read_memory(caller, arguments[call.path], _PATH_MAX).partition(b"\0")[0]
    if not path:
        if call.flags is None or not arguments[call.flags]:
            raise FileNotFoundError(errno.ENOENT, "empty path")
        return os.open(start, os.O_PATH)
    if path.startswith(b"/proc/self/"):  # The C library names an open file this way.
        path = own + path.removeprefix(b"/proc/self/")
    flags = 0 if call.flags is None else arguments[call.flags]
    no_follow = os.O_NOFOLLOW if name == "lchown" or flags & _AT_SYMLINK_NOFOLLOW else 0
    return os.open(path if path.startswith(b"/") else start + b"/" + path, os.O_PATH | no_follow)


def _read_memory(process: int, address: int, size: int) -> bytes:
    with Path(f"/proc/{process}/mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _int(argument: int) -> int:
    return ctypes.c_int(argument).value
