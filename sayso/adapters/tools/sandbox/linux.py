"""The confinement that the supervisor adds to Landlock: no privileges, and a seccomp filter.

Landlock governs which files can be opened. What else it covers depends on the kernel's version, so
the filter blocks the rest in the same way on every kernel.
"""

import contextlib
import ctypes
import errno
import os
import resource
import signal
import socket
import struct
import time
from pathlib import Path

import pyseccomp as seccomp

from sayso.adapters.tools.sandbox import broker

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 36, 38
_CAPABILITY_VERSION = 0x20080522
_SECCOMP_SET_MODE_FILTER, _SECCOMP_FILTER_FLAG_NEW_LISTENER = 1, 8
_INT = 0xFFFFFFFF  # The kernel ignores the upper half of an int argument, so a rule must too.

# These calls reach objects that the user's processes share, and that Landlock does not cover.
_SHARED_OBJECT_CALLS = (
    "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open "
    "mq_unlink add_key request_key keyctl bpf perf_event_open syslog"
).split()
# The filter cannot inspect these calls. They fail with ENOSYS, so programs fall back to older ones.
_UNINSPECTABLE_CALLS = "io_uring_setup openat2 pidfd_send_signal utime utimes futimesat".split()
_NEWER_UNINSPECTABLE_CALLS = (463, 466, 469)  # setxattrat, removexattrat and file_setattr
# An access control list is an extended attribute, and would do what chmod does.
_ATTRIBUTE_CALLS = "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr".split()
_REFUSED_REQUESTS = {
    # F_SETOWN and F_SETOWN_EX have the kernel send signals to any process.
    "fcntl": (8, 15),
    # So do FIOSETOWN and SIOCSPGRP. FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR change a file's flags.
    "ioctl": (0x8901, 0x8902, 0x40086602, 0x401C5820),
}


def build_filter(network: bool) -> bytes:
    rules = seccomp.SyscallFilter(seccomp.ALLOW)

    def refuse(number: int, call: str | int, *conditions: seccomp.Arg) -> None:
        rules.add_rule(seccomp.ERRNO(number), call, *conditions)

    def has(position: int, value: int, mask: int = _INT) -> seccomp.Arg:
        return seccomp.Arg(position, seccomp.MASKED_EQ, mask, value)

    # A Unix socket can reach any service on this machine, so only connected pairs are allowed.
    families = {socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK} if network else set()
    refuse(errno.EACCES, "socket", seccomp.Arg(0, seccomp.GT, socket.AF_NETLINK))
    for family in set(range(socket.AF_NETLINK + 1)) - families:
        refuse(errno.EACCES, "socket", seccomp.Arg(0, seccomp.EQ, family))
    refuse(errno.EACCES, "socketpair", seccomp.Arg(0, seccomp.NE, socket.AF_UNIX))
    for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # These pairs can send to other addresses.
        refuse(errno.EACCES, "socketpair", has(1, kind, mask=0xF))

    # Before Linux 6.2, Landlock lets a file be emptied by an `open` that does not ask to write.
    for name, position in (("open", 1), ("openat", 2)):
        for access in (os.O_RDONLY, os.O_WRONLY | os.O_RDWR):
            mask = os.O_TRUNC | os.O_WRONLY | os.O_RDWR
            refuse(errno.EACCES, name, has(position, os.O_TRUNC | access, mask))

    for name in _SHARED_OBJECT_CALLS:
        refuse(errno.EPERM, name)
    for name in _UNINSPECTABLE_CALLS:
        refuse(errno.ENOSYS, name)
    for number in _NEWER_UNINSPECTABLE_CALLS:
        refuse(errno.ENOSYS, number)
    for name in _ATTRIBUTE_CALLS:
        refuse(errno.ENOTSUP, name)
    for name, requests in _REFUSED_REQUESTS.items():
        for request in requests:
            refuse(errno.EPERM, name, has(1, request))

    for number, name in broker.CALLS.items():
        # Every program reads its own limits as it starts, which needs no decision.
        others = [seccomp.Arg(0, seccomp.NE, 0)] if name == "prlimit64" else []
        rules.add_rule(seccomp.NOTIFY, number, *others)
    with os.fdopen(os.memfd_create("filter"), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()


def load_filter(program: bytes) -> int:
    """Apply the filter to this process, and return the descriptor on which the broker listens."""
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    call = seccomp.resolve_syscall(seccomp.Arch.NATIVE, "seccomp")
    flags = _SECCOMP_FILTER_FLAG_NEW_LISTENER
    return _check_result(_libc.syscall(call, _SECCOMP_SET_MODE_FILTER, flags, header), "seccomp")


def drop_privileges() -> None:
    """Give up every capability permanently. Root could otherwise get around Landlock."""
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _check_result(_libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)), "capset")


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def limit_child(max_threads: int) -> None:
    """Have the kernel stop a flood of processes or memory between two of our measurements."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with contextlib.suppress(OSError, ValueError):  # A lower limit may already be in force.
        # The limit counts all of the user's threads, so allow for those that exist already.
        existing = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
        resource.setrlimit(resource.RLIMIT_NPROC, (existing + max_threads,) * 2)


def kill_descendants() -> None:
    """Kill our children with their process groups, until no orphan is left to adopt.

    A process cannot escape by moving to a new group, because the broker no longer answers.
    """
    our_pid, our_group = os.getpid(), os.getpgrp()
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for process in broker.all_processes():
                if broker.parent_of(process) == our_pid:
                    with contextlib.suppress(ProcessLookupError):
                        if (group := os.getpgid(process)) != our_group:
                            os.killpg(group, signal.SIGKILL)
                        os.kill(process, signal.SIGKILL)
            time.sleep(0.002)


def _prctl(option: int, value: int) -> None:
    _check_result(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))), "prctl")


def _check_result(result: int, call: str) -> int:
    if result < 0:
        raise OSError(f"{call}: {os.strerror(ctypes.get_errno())}")
    return result
