"""DNS, for programs that ignore the proxy's variables. A name that they may reach gets a stand-in address."""

import asyncio
import struct
from collections.abc import Awaitable, Callable, Iterable
from typing import cast

from harness_gym.sandbox.network.rules import NAME, NAMESERVER, STAND_INS, Address, to_address

_HEADER = struct.Struct("!2sHHHHH")  # id, flags, and the counts of questions and of three kinds of records
_SENDER_BYTES, _MAX_QUERY_BYTES, _QUERIES_AT_ONCE = 6, 512, 64
_IPV4_IN_INTERNET = struct.pack("!HH", 1, 1)
_IS_ANSWER, _NO_SUCH_NAME, _REFUSED, _SECONDS_VALID = 0x8180, 3, 5, 60


class StandIns:
    def __init__(self) -> None:
        self.names: dict[Address, str] = {}
        self._addresses: dict[str, Address] = {}

    def of(self, name: str) -> Address | None:
        """None once all are taken."""
        if name not in self._addresses and (free := NAMESERVER + 1 + len(self.names)) in STAND_INS:
            self._addresses[name], self.names[free] = free, name
        return self._addresses.get(name)


class Nameserver(asyncio.Protocol):
    """Each piece of data is a sender's address and then a datagram, in both directions.

    It refuses to speak of `neighbours`, whom another server knows: musl asks all at once, and takes the first
    answer.
    """

    def __init__(
        self, look_up: Callable[[str], Awaitable[Address | None]], neighbours: Iterable[str]
    ) -> None:
        self._look_up, self._neighbours = look_up, {name.lower() for name in neighbours}
        self._answering: set[asyncio.Task[None]] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if len(self._answering) >= _QUERIES_AT_ONCE:
            return self._transport.pause_reading()
        task = asyncio.create_task(self._answer(data[:_SENDER_BYTES], data[_SENDER_BYTES:_MAX_QUERY_BYTES]))
        self._answering.add(task)
        return task.add_done_callback(self._make_room)

    def _make_room(self, task: asyncio.Task[None]) -> None:
        self._answering.discard(task)
        if len(self._answering) == _QUERIES_AT_ONCE // 2:
            self._transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        for task in self._answering:
            task.cancel()

    async def _answer(self, sender: bytes, query: bytes) -> None:
        name, end = _question(query)
        is_neighbour = name in self._neighbours
        address = await self._look_up("" if is_neighbour else name)
        question, record = query[_HEADER.size : end], b""
        if address and question.endswith(_IPV4_IN_INTERNET):
            its_name = struct.pack("!H", 0xC000 | _HEADER.size)
            record = its_name + _IPV4_IN_INTERNET + struct.pack("!IH", _SECONDS_VALID, 4) + address.packed
        flags = _IS_ANSWER | (0 if address else _REFUSED if is_neighbour else _NO_SUCH_NAME)
        self._transport.write(sender + _HEADER.pack(query, flags, 1, bool(record), 0, 0) + question + record)


def _question(query: bytes) -> tuple[str, int]:
    """Its name, which is empty unless it could be a host's, and where it ends."""
    labels, at = [], _HEADER.size
    while at < len(query) and (length := query[at]):
        labels.append(query[at + 1 : at + 1 + length].decode("ascii", "replace").lower())
        at += 1 + length
    name = ".".join(labels)
    return name if NAME.fullmatch(name) and not to_address(name) else "", at + 5
