"""The proxy takes plain HTTP requests, CONNECT, and connections that a sandbox's kernel has redirected."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from urllib.parse import SplitResult, urlsplit

import h11

from harness_gym import background
from harness_gym.console import say_once
from harness_gym.errors import InfraError
from harness_gym.sandbox.base import Sandbox
from harness_gym.sandbox.guest.link import SandboxLostError, allow_many_open_files
from harness_gym.sandbox.network.connection import MAX_CONNECTIONS, Allowance, Connection
from harness_gym.sandbox.network.dns import Nameserver
from harness_gym.sandbox.network.routes import NoRouteError, Routes, UsersProxy
from harness_gym.sandbox.network.rules import NAME, PORT, Network, to_address

_MAX_HEAD_BYTES = 64 << 10
_FOR_ONE_HOP = b"connection", b"keep-alive", b"upgrade"


class Proxy:
    """It ends with the sandboxes that it serves, which share one allowance."""

    def __init__(self, network: Network) -> None:
        self._allowance = Allowance()
        self._routes = Routes(network, self._allowance)
        self._serving: set[asyncio.Task[None]] = set()

    async def serve(self, sandbox: Sandbox, neighbours: Sequence[str] = ()) -> None:
        """Once guest/netlink.py has run for it."""
        try:
            sandbox.serve_datagrams(PORT, Nameserver(self._routes.look_up, neighbours))
            await self.listen(sandbox, "127.0.0.1")
            routes = await sandbox.read_first(4096, "/proc/net/route")
        except (OSError, SandboxLostError) as error:
            raise InfraError(f"The sandbox's proxy did not start: {error}") from None
        if b"\nlo\t" not in routes:
            say_once("Without nftables or NET_ADMIN, only programs that follow http_proxy have the network.")

    async def listen(self, sandbox: Sandbox, host: str) -> None:
        allow_many_open_files()
        await sandbox.serve(partial(self._accept, sandbox), MAX_CONNECTIONS, host, PORT)

    def _accept(self, sandbox: Sandbox) -> asyncio.Protocol:
        if len(self._serving) >= MAX_CONNECTIONS:  # The guest does not count what a server still holds open.
            return _Unwanted()
        client = Connection(self._allowance)
        task = asyncio.create_task(self._serve(sandbox, client))
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)
        return client

    async def _serve(self, sandbox: Sandbox, client: Connection) -> None:
        try:
            with suppress(SandboxLostError, NoRouteError, h11.ProtocolError):
                if meant := client.meant_for:
                    await sandbox.while_alive(self._relay(client, *meant))
                else:
                    await sandbox.while_alive(self._converse(sandbox, _Peer(client, h11.SERVER)))
        finally:
            client.discard()

    async def _relay(self, client: Connection, address: str, port: int) -> None:
        await self._allowance.pay_for_request()
        host = self._routes.behind(address)
        connection, proxy = await self._routes.connect("http" if port == 80 else "https", host, port)
        try:
            await client.write(await _through(proxy, connection, f"{host}:{port}"))
            await client.join(connection)
        finally:
            connection.discard()

    async def _converse(self, sandbox: Sandbox, client: "_Peer") -> None:
        try:
            while True:
                await self._allowance.pay_for_request()
                if not isinstance(request := await client.receive(), h11.Request):
                    return
                await self._answer(sandbox, client, request)
                if set(client.http.states.values()) != {h11.DONE}:
                    return
                client.http.start_next_cycle()
        except NoRouteError as error:
            await client.refuse(error.status, str(error))
        except h11.ProtocolError:
            is_clients = client.http.their_state is h11.ERROR
            await client.refuse(400 if is_clients else 502, "What arrived is not a whole HTTP message.")

    async def _answer(self, sandbox: Sandbox, client: "_Peer", request: h11.Request) -> None:
        url, host, port = _destination(request)
        host = self._routes.behind(host)
        inside = await self._routes.connect_inside(sandbox, host, port)
        connection, proxy = (
            (inside, None) if inside else await self._routes.connect(url.scheme or "https", host, port)
        )
        authority = f"[{host}]" if ":" in host else host
        try:
            if request.method == b"CONNECT":
                await _tunnel(client, connection, await _through(proxy, connection, f"{authority}:{port}"))
            else:
                authority += f":{port}" * (port != 80)
                server = _Peer(connection, h11.CLIENT)
                await _forward(client, server, proxy, _passed_on(request, url, authority, proxy))
        finally:
            connection.discard()


class _Unwanted(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


class _Peer:
    """`role` is ours."""

    def __init__(self, connection: Connection, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.connection, self.http = connection, h11.Connection(role, _MAX_HEAD_BYTES)

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.connection.read())
        return event

    async def send(self, *events: h11.Event) -> None:
        await self.connection.write(b"".join(self.http.send(event) or b"" for event in events))

    async def refuse(self, status: int, why: str) -> None:
        if self.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = f"{why}\n".encode()
            headers = [("Content-Length", str(len(body))), ("Connection", "close")]
            reason = next((each.phrase for each in HTTPStatus if each == status), "")
            await self.send(h11.Response(status_code=status, reason=reason, headers=headers))
            await self.send(h11.Data(body), h11.EndOfMessage())


def _destination(request: h11.Request) -> tuple[SplitResult, str, int]:
    is_tunnel = request.method == b"CONNECT"
    with suppress(ValueError):
        url = urlsplit("//" * is_tunnel + request.target.decode("ascii"))
        host = (url.hostname or "").removesuffix(".")
        is_host = NAME.fullmatch(host) or (to_address(host) and "%" not in host)
        if is_host and (url.port if is_tunnel else url.scheme == "http"):
            return url, host, url.port or 80
    raise NoRouteError(400, "This is a proxy. Ask it for http://HOST/PATH, or to CONNECT HOST:PORT.")


async def _through(proxy: UsersProxy | None, connection: Connection, authority: str) -> bytes:
    """If it is to a proxy, have it lead on to `authority`. Returns what has come from there already."""
    if not proxy:
        return b""
    peer, headers = _Peer(connection, h11.CLIENT), [(b"Host", authority.encode()), *proxy.login]
    await peer.send(h11.Request(method="CONNECT", target=authority, headers=headers), h11.EndOfMessage())
    answer = await peer.receive()
    if not (isinstance(answer, h11.Response) and answer.status_code < 300):
        raise NoRouteError(502, f"The next proxy did not connect to {authority}.")
    return peer.http.trailing_data[0]


async def _tunnel(client: _Peer, server: Connection, early: bytes) -> None:
    if not isinstance(await client.receive(), h11.EndOfMessage):
        raise NoRouteError(400, "CONNECT takes no body.")
    # Not through h11, which would add headers that some clients take for the start of the tunnel.
    await client.connection.write(b"HTTP/1.1 200 Connection established\r\n\r\n" + early)
    await server.write(client.http.trailing_data[0])
    await client.connection.join(server)


def _passed_on(
    request: h11.Request, url: SplitResult, authority: str, proxy: UsersProxy | None
) -> h11.Request:
    if proxy and request.method.upper() in (b"TRACE", b"TRACK"):
        raise NoRouteError(405, "TRACE is not passed on.")  # Its answer would show the user's login.
    path = (url.path or "/") + f"?{url.query}" * bool(url.query)
    # A proxy might go by the Host header, which has not been checked.
    host = authority.encode() if proxy else dict(request.headers).get(b"host", authority.encode())
    headers = [(b"Host", host), *_end_to_end(request, b"host"), (b"Connection", b"close")]
    if proxy:
        path, headers = f"http://{authority}{path}", [*headers, *proxy.login]
    return h11.Request(method=request.method, target=path, headers=headers)


def _end_to_end(
    message: h11.Request | h11.Response | h11.InformationalResponse, *unwanted: bytes
) -> Sequence[tuple[bytes, bytes]]:
    if b"transfer-encoding" in dict(message.headers):
        unwanted += (b"content-length",)  # With both, the next reader might see a second request.
    return [
        (name, value)
        for name, value in message.headers.raw_items()
        if name.lower() not in (*_FOR_ONE_HOP, *unwanted) and not name.lower().startswith(b"proxy-")
    ]


async def _forward(client: _Peer, server: _Peer, proxy: UsersProxy | None, request: h11.Request) -> None:
    async def send_request() -> None:
        with suppress(h11.ProtocolError):
            await server.send(request)
            while isinstance(event := await client.receive(), h11.Data):
                await server.send(event)
            await server.send(h11.EndOfMessage())
            await client.connection.closed.wait()
        server.connection.discard()

    sending = asyncio.create_task(send_request())  # A server may answer before it has read all.
    try:
        while not isinstance(event := await server.receive(), h11.EndOfMessage):
            if isinstance(event, h11.Response | h11.InformationalResponse):
                if proxy and proxy.login and event.status_code >= 400:
                    # A proxy's error pages quote the request, with the user's login.
                    raise NoRouteError(event.status_code, "The request failed.")
                headers = list(_end_to_end(event))
                await client.send(
                    type(event)(status_code=event.status_code, reason=event.reason, headers=headers)
                )
            elif isinstance(event, h11.Data):
                await client.send(event)
            else:
                raise NoRouteError(502, "The server hung up.")
        await client.send(h11.EndOfMessage())
    finally:
        await background.cancel(sending)
