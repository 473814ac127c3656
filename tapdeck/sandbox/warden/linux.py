"""System calls that Python does not wrap."""

import ctypes
import os
import struct

libc = ctypes.CDLL(None, use_errno=True)

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_PRIVATE, MNT_DETACH = 0x1000, 0x4000, 0x40000, 2
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_KEEPCAPS, PR_SET_SECCOMP = 1, 4, 8, 22
PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS, PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE = 24, 38, 47, 2
CAP_LEASE = 28
THIS_PROCESS = struct.pack("Ii", 0x20080522, 0)  # with the version of the capability calls


def call(name: str, *arguments: int | str | bytes | None) -> None:
    values = [
        ctypes.c_ulong(value) if isinstance(value, int) else value and os.fsencode(value)
        for value in arguments
    ]
    if getattr(libc, name)(*values) < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")


def prctl(option: int, first: int, second: int | bytes = 0) -> None:
    call("prctl", option, first, second, 0, 0)


def mount(source: str, target: str, flags: int = 0, kind: str = "none", options: str = "") -> None:
    call("mount", source, target, kind, flags, options or None)


def unshare_mounts() -> None:
    call("unshare", CLONE_NEWNS)
    mount("none", "/", MS_REC | MS_PRIVATE)


def held_capabilities() -> int:
    sets = (ctypes.c_uint32 * 6)()
    call("capget", THIS_PROCESS, ctypes.addressof(sets))
    return int(sets[1] | sets[4] << 32)


def set_capabilities(held: int, inheritable: int = 0) -> None:
    halves = [
        (mask >> shift) & 0xFFFFFFFF for shift in (0, 32) for mask in (held, held, inheritable)
    ]
    call("capset", THIS_PROCESS, struct.pack("6I", *halves))


def bound_capabilities(allowed: int) -> None:
    """Put all others beyond the reach of any later program, setuid ones included."""
    for capability in range(64):
        if not allowed >> capability & 1:
            try:
                prctl(PR_CAPBSET_DROP, capability)
            except OSError as error:
                if isinstance(error, PermissionError):
                    raise
                return  # the kernel has no more


def install_filter(program: bytes) -> None:
    buffer = ctypes.create_string_buffer(program)
    prctl(PR_SET_SECCOMP, 2, struct.pack("HP", len(program) // 8, ctypes.addressof(buffer)))
