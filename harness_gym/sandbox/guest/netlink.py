"""The kernel's part in a sandbox's network. It takes NET_ADMIN, so it runs apart, and before any task's code.

Like the guest, this file runs alone, and imports only what Python starts quickly with. It speaks netlink,
since an image has neither `ip` nor `nft`.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import TypeAlias

    Attributes: TypeAlias = Mapping[int, "bytes | Attributes"]

_SOURCE = socket.inet_aton("127.0.0.3")
"""What our routes give a connection as its source, by which our rules know it."""

_ROUTING, _NETFILTER = 0, 12
_REQUEST, _ANSWER, _CREATE, _NESTED = 1, 4, 0x400, 0x8000
_NEW_LINK, _DELETE_LINK, _NEW_ROUTE = 16, 17, 24
_BEGIN, _END, _NFTABLES, _NEW_TABLE, _NEW_CHAIN, _NEW_RULE = 16, 17, 10, 0xA00, 0xA03, 0xA06
_UP, _LOOPBACK, _GET_FLAGS, _GET_OWNER = 1, 8, 0x8913, 0xB701
_IP_HEADER, _TRANSPORT_HEADER, _OUTPUT = 1, 2, 3


def cut_off() -> None:
    """Leave only loopback up."""
    for index, name in socket.if_nameindex():
        link = struct.pack("BxHiII", socket.AF_UNSPEC, 0, index, 0, _UP)  # Of the flags, clear only this one.
        # Network plugins expect their device to stay. But gVisor cannot turn one off, and says that it has.
        for kind in _NEW_LINK, _DELETE_LINK:
            if _leads_out(name):
                _tell(_ROUTING, _message(kind, _ANSWER, link))
        if _leads_out(name):
            raise OSError(f"{name} is still up")


def _leads_out(name: str) -> bool:
    if name not in dict(socket.if_nameindex()).values():
        return False
    with socket.socket() as any_socket:
        answer = fcntl.ioctl(any_socket, _GET_FLAGS, name.encode().ljust(40, b"\0"))
    return bool(struct.unpack_from("16xH", answer)[0] & (_UP | _LOOPBACK) == _UP)


def redirect(port: int, ranges: list[str]) -> None:
    """Send TCP and DNS for these IPv4 ranges to a port on loopback."""
    table, chain = _attributes({1: b"harness-gym\0"}), b"out\0"
    hook = {1: _number(_OUTPUT), 2: _number(-100)}
    ours = _matching(_IP_HEADER, 12, _SOURCE)
    tcp, udp = (_matching(_IP_HEADER, 9, bytes([each])) for each in (socket.IPPROTO_TCP, socket.IPPROTO_UDP))
    dns = udp + _matching(_TRANSPORT_HEADER, 2, (53).to_bytes(2))
    divert = _step(b"immediate", {1: _number(1), 2: {1: port.to_bytes(2)}}) + _step(b"redir", {1: _number(1)})
    changes = [
        (_NEW_TABLE, 0, b""),
        (_NEW_CHAIN, 0, _attributes({3: chain, 4: hook, 7: b"nat\0"})),
        (_NEW_RULE, 0, _attributes({2: chain, 4 | _NESTED: ours + tcp + divert})),
        (_NEW_RULE, _ANSWER, _attributes({2: chain, 4 | _NESTED: ours + dns + divert})),
    ]
    start, edge = struct.pack("!BBH", socket.AF_INET, 0, 0) + table, struct.pack("!BBH", 0, 0, _NFTABLES)
    batch = b"".join(_message(kind, _CREATE | flags, start + body) for kind, flags, body in changes)
    _tell(_NETFILTER, _message(_BEGIN, 0, edge) + batch + _message(_END, 0, edge))
    for address, _, bits in (each.partition("/") for each in ranges):
        # In the main table, made at boot, for what is on the link, and unicast.
        route = struct.pack("8BI", socket.AF_INET, int(bits), 0, 0, 254, 3, 253, 1, 0)
        device = struct.pack("I", socket.if_nametoindex("lo"))
        route += _attributes({1: socket.inet_aton(address), 4: device, 7: _SOURCE})
        _tell(_ROUTING, _message(_NEW_ROUTE, _CREATE | _ANSWER, route))


def _matching(header: int, offset: int, value: bytes) -> bytes:
    load = {1: _number(1), 2: _number(header), 3: _number(offset), 4: _number(len(value))}
    return _step(b"payload", load) + _step(b"cmp", {1: _number(1), 2: _number(0), 3: {1: value}})


def _step(name: bytes, arguments: "Attributes") -> bytes:
    return _attributes({1: {1: name + b"\0", 2: arguments}})


def _number(value: int) -> bytes:
    return struct.pack("!i", value)


def _attributes(values: "Attributes") -> bytes:
    packed = b""
    for kind, value in values.items():
        kind, data = (kind, value) if isinstance(value, bytes) else (kind | _NESTED, _attributes(value))
        packed += struct.pack("HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)
    return packed


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return struct.pack("IHHII", 16 + len(body), kind, _REQUEST | flags, 0, 0) + body


def _tell(subsystem: int, messages: bytes) -> None:
    """The first answer is an error, or else that of the last message."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, subsystem) as kernel:
        kernel.settimeout(10)
        kernel.send(messages)
        [error] = struct.unpack_from("16xi", kernel.recv(1 << 16))
    if error:
        raise OSError(-error, os.strerror(-error))


def _enter_network_of(pid: str) -> None:
    libc, network = ctypes.CDLL(None, use_errno=True), os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    if os.path.sameopenfile(network, os.open("/proc/self/ns/net", os.O_RDONLY)):
        raise OSError("That is our own network.")
    libc.setns(fcntl.ioctl(network, _GET_OWNER), 0)  # It fails for root, who is there already.
    if libc.setns(network, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def main(port: int, ranges: list[str], second_nameserver: str | None = None) -> None:
    """A kernel without nftables leaves the sandbox with the proxy's variables. The driver sees that."""
    with suppress(OSError):
        redirect(port, ranges)
        if second_nameserver:
            with open("/etc/resolv.conf", "ab") as settings:
                settings.write(f"\nnameserver {second_nameserver}\n".encode())


if __name__ == "__main__":
    with suppress(OSError):
        _enter_network_of(sys.argv[1])
        redirect(int(sys.argv[2]), sys.argv[3:])
