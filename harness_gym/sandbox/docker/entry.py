"""How the guest starts in a container, with standard input and output as its stream.

Like guest.py, which lies beside it there, this file runs alone.

A verifier's view is a second container. It enters the agent's file system with mounts of its own on top,
and then gives up the rights that this took. It keeps one harmless capability that the agent lacks: the kernel
lets no process trace, or look through /proc into, one that has more capabilities.
"""

import ctypes
import importlib
import json
import os
import struct
import sys

PRIVATE = "/tests", "/logs/verifier"
SYS_PTRACE, SYS_ADMIN, LEASE = 19, 21, 28

_LIBC = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNS, _MS_REC_SLAVE, _CAPABILITY_VERSION = 0x20000, 0x4000 | 0x80000, 0x20080522
_KEEP_CAPABILITIES, _SET_SECCOMP, _DROP_BOUND, _AMBIENT, _RAISE, _FILTER = 8, 22, 24, 47, 2, 2


def call(name: str, *arguments: object) -> None:
    if getattr(_LIBC, name)(*(ctypes.c_ulong(a) if isinstance(a, int) else a for a in arguments)):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def enter_the_agents_files() -> None:
    agents = os.open("/proc/1/ns/mnt", os.O_RDONLY)
    call("setns", agents, _CLONE_NEWNS)
    os.close(agents)
    call("unshare", _CLONE_NEWNS)
    call("mount", None, b"/", None, _MS_REC_SLAVE, None)
    for folder in PRIVATE:
        call("mount", b"tmpfs", folder.encode(), b"tmpfs", 0, b"mode=1777")


def forbid_user_namespaces(program: bytes) -> None:
    """Docker's own filter allows them to a container that was given SYS_ADMIN."""
    code = ctypes.create_string_buffer(program)
    call("prctl", _SET_SECCOMP, _FILTER, struct.pack("HP", len(program) // 8, ctypes.addressof(code)), 0, 0)


def find_user(name: str) -> tuple[int, int, list[int], str]:
    """Ids, groups and home. Not through libc, which would load libraries that the agent may have changed."""
    user, _, group = name.partition(":")
    users, groups = (table(f"/etc/{file}") for file in ("passwd", "group"))
    row = next((row for row in users if len(row) > 5 and user in (row[0], row[2])), None)
    uid, gid, home = (row[2], row[3], row[5]) if row else ("0" if user == "root" else user, "0", "/")
    gid = next((row[2] for row in groups if row[0] == group), group) or gid
    others = [int(each[2]) for each in groups if row and row[0] in each[3].split(",")]
    return int(uid), int(gid), others, home


def table(path: str) -> list[list[str]]:
    try:
        lines = guest.read_file(path).decode(errors="replace").splitlines()
    except OSError:
        return []
    return [line.split(":") for line in lines if line.count(":") >= 3]


def become(user: str) -> None:
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    held = ctypes.create_string_buffer(24)
    call("capget", header, held)
    for capability in SYS_ADMIN, SYS_PTRACE:
        call("prctl", _DROP_BOUND, capability, 0, 0, 0)
    uid, gid, groups, os.environ["HOME"] = find_user(user)
    call("prctl", _KEEP_CAPABILITIES, 1, 0, 0, 0)
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)
    kept = 1 << LEASE if uid else struct.unpack_from("I", held)[0] & ~(1 << SYS_ADMIN | 1 << SYS_PTRACE)
    call("capset", header, struct.pack("6I", kept, kept, 1 << LEASE, 0, 0, 0))
    call("prctl", _AMBIENT, _RAISE, LEASE, 0, 0)


def main(verifier: str | None) -> None:
    incoming, outgoing, nothing = os.dup(0), os.dup(1), os.open(os.devnull, os.O_RDWR)
    for fd in 0, 1:
        os.dup2(nothing, fd)
    if b"\0LC_CTYPE=" not in b"\0" + guest.read_file("/proc/self/environ"):
        os.environ.pop("LC_CTYPE", None)  # Python adds it.
    if verifier is not None:
        if program := guest.read_file(f"{sys.path[0]}/seccomp"):
            forbid_user_namespaces(program)
        try:
            enter_the_agents_files()
            become(verifier)
        except (
            Exception
        ) as error:  # To print a traceback, Python would load the agent's files, with our rights.
            os.write(2, f"Cannot become the verifier's user {verifier!a}: {error!a}".encode())
            os._exit(1)
    guest.serve(incoming, outgoing, {"RLIMIT_CORE": 0})


if __name__ == "__main__":
    sys.path.insert(0, __file__.rpartition("/")[0])
    guest = importlib.import_module("guest")
    main(**json.loads(sys.argv[1]))
