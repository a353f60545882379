"""Seal a child process with seccomp, so that the OS holds back each effect on the world before it happens.

The child loads a filter and hands its listener to the parent, whose side is `seal_listener.py`. Every system call
that is not known to be harmless then waits for the parent, which lets it through or kills the child. The function
never sees an error that it could swallow. A change to the child's own memory, such as a line on pyplot's figure, makes no
system call: the list of libraries that keep no state covers that.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import io
import ipaddress
import mmap
import os
import platform
import re
import socket
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from memguard.core.log import log
from memguard.core.machine import cuda
from memguard.core.patching import replaced
from memguard.core.process.reasons import NotPure, Reason, Why

# These change nothing outside the process, its children and the descriptors that it has opened itself.
_HARMLESS = """
    read readv pread64 preadv preadv2 write writev pwrite64 lseek close close_range dup dup2 dup3 fcntl ioctl flock
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents
    getdents64 getcwd chdir fchdir umask getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr fsync fdatasync
    fadvise64 readahead brk mmap munmap mremap mprotect madvise mincore msync mlock mlock2 munlock mbind
    get_mempolicy set_mempolicy membarrier memfd_create pkey_alloc pkey_free pkey_mprotect map_shadow_stack
    clone clone3 fork vfork wait4 waitid exit exit_group set_tid_address set_robust_list get_robust_list rseq
    arch_prctl prctl futex futex_waitv sched_yield sched_getaffinity sched_setaffinity sched_getparam
    sched_getscheduler sched_setscheduler sched_getattr sched_get_priority_max sched_get_priority_min getpriority
    getcpu rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack
    restart_syscall pause alarm setitimer getitimer timer_create timer_settime timer_gettime timer_delete
    timerfd_create timerfd_settime timerfd_gettime nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday
    time times getrusage sysinfo uname getrandom getrlimit setrlimit prlimit64 getpid getppid gettid getuid geteuid
    getgid getegid getgroups getresuid getresgid getpgrp getpgid getsid setsid setpgid capget pidfd_open
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
    eventfd eventfd2 pipe pipe2 socket socketpair getsockname getpeername getsockopt setsockopt shutdown
    recvfrom recvmsg open openat sendto sendmsg
""".split()
_ON_A_DESCRIPTOR = "read readv pread64 write writev pwrite64 lseek sendto recvfrom".split()
_WRITING_FLAGS = (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC)
_HIGHEST_CALL = 600  # well past the newest, so that one which libseccomp does not know is held too
_OLDEST_LINUX = (5, 5)  # the first that can let a held call through
_LISTENING_API = 5  # libseccomp's level for a system that has listeners, which gVisor lacks
_ADDRESS_ARGUMENT = 4  # of sendto

SEALED, UNSEALED = b"sealed", b"failed"  # a child's first message

is_on = False  # in this process


@functools.cache
def library() -> Any:
    """Return pyseccomp, or None where this system cannot seal a process."""
    if sys.platform != "linux":
        return None
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < _OLDEST_LINUX:
        return None
    try:
        import pyseccomp

        return pyseccomp if pyseccomp.get_api() >= _LISTENING_API else None
    except (ImportError, RuntimeError, OSError) as error:
        log.debug("there is no seal: %r", error)
        return None


def is_possible() -> bool:
    return library() is not None


@functools.cache
def prepared_filter() -> Any:
    """Build the seccomp filter.

    The filter is built in the kernel and loaded only in its children, since it can never be taken off again.
    """
    seccomp = library()
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    harmless = {seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) for name in _HARMLESS}
    for number in set(range(_HIGHEST_CALL)) - harmless:
        rules.add_rule(seccomp.NOTIFY, number)
    for name, place in (("open", 1), ("openat", 2)):
        for flag in _WRITING_FLAGS:
            rules.add_rule(seccomp.NOTIFY, name, seccomp.Arg(place, seccomp.MASKED_EQ, flag, flag))
    rules.add_rule(seccomp.NOTIFY, "sendto", seccomp.Arg(_ADDRESS_ARGUMENT, seccomp.NE, 0))
    return rules


def seal_this_process(to_parent: int, inherited: Iterable[int]) -> None:
    """Load the filter.

    Any use of an `inherited` descriptor is held too, since a library could swallow the error of its stand-in.
    """
    seccomp, rules = library(), prepared_filter()
    rules.add_rule(seccomp.NOTIFY, "sendmsg", seccomp.Arg(0, seccomp.NE, to_parent))
    # Runs of numbers collapse into a few masks, just as addresses do.
    for block in ipaddress.collapse_addresses(map(ipaddress.IPv4Network, inherited)):
        among = seccomp.Arg(0, seccomp.MASKED_EQ, int(block.netmask), int(block.network_address))
        for name in _ON_A_DESCRIPTOR:
            rules.add_rule(seccomp.NOTIFY, name, among)
    rules.load()
    global is_on
    is_on = True
    listener = seccomp._libseccomp.seccomp_notify_fd(rules._filter)
    channel = socket.socket(fileno=to_parent)
    try:
        channel.setblocking(True)  # a default timeout would leave the descriptor non-blocking
        socket.send_fds(channel, [SEALED], [listener])
    finally:
        channel.detach()
        os.close(listener)


def protect_shared_memory() -> None:
    """Make shared maps read-only.

    A write to a map that was shared before the fork makes no system call, so it is made to fault.
    """
    protect = ctypes.CDLL(None).mprotect
    with open("/proc/self/maps") as maps:
        shared = [line.split()[0].split("-") for line in maps if " rw-s " in line]
    for start, stop in ((int(start, 16), int(stop, 16)) for start, stop in shared):
        protect(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.PROT_READ)


in_child = False


def detach_all(keep: int) -> list[int]:
    """Give each inherited descriptor a stand-in that fails every use, since forks share even a file's offset."""
    return _detach(keep, lambda _: True)


def detach_sockets(keep: int) -> list[int]:
    """Detach the inherited sockets.

    Two processes cannot share a connection, and a held port would block a kernel's restart.
    """
    return _detach(keep, lambda descriptor: stat.S_ISSOCK(os.fstat(descriptor).st_mode))


def _detach(keep: int, is_chosen: Callable[[int], bool]) -> list[int]:
    # The listing's own number is free again by the time that it is looked up.
    listed = (int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}"))
    chosen = [descriptor for descriptor in listed if descriptor not in (1, 2, keep) and is_chosen(descriptor)]
    stand_in = os.open(os.devnull, os.O_PATH)
    for descriptor in chosen:
        os.dup2(stand_in, descriptor, inheritable=descriptor == 0)
    os.close(stand_in)
    return chosen


def flush_own_files() -> None:
    """Flush the files that this worker opened.

    A worker ends by SIGKILL, which flushes nothing. The files that a fork inherited are frozen, and not listed.
    """
    for item in gc.get_objects():
        if issubclass(type(item), io.TextIOWrapper | io.BufferedIOBase):
            with suppress(OSError, ValueError):
                item.flush()


@contextmanager
def refusing_cuda() -> Iterator[None]:
    """Stop a child that starts CUDA. Its failure is an ordinary error, which functions and libraries swallow."""
    module: Any = sys.modules.get("torch.cuda")
    if not in_child or module is None:
        yield
        if in_child and cuda.started():  # it imported torch itself
            raise NotPure(Reason(Why.STARTS_CUDA))
        return
    seen: list[Reason] = []

    def lazy_init() -> None:  # torch's C++ looks it up by name
        seen.append(Reason(Why.FORK_REFUSED if module._is_in_bad_fork() else Why.STARTS_CUDA))
        raise NotPure(seen[0])

    try:
        with replaced(module, "_lazy_init", lazy_init):
            yield
    finally:
        if seen:
            raise NotPure(seen[0])
