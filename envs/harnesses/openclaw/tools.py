"""The host's side of the plugin: the gateway's file operations and commands, done in an episode's sandbox."""

import asyncio
import errno
import stat
from collections.abc import Mapping

from aiohttp import web

from harness_gym import background
from harness_gym.sandbox import Sandbox, SandboxLostError
from harness_gym.sandbox.runtimes import PYTHON
from harness_gym.wire.request import load_json

_ON_A_PTY = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"
_EXIT = 0


class ToolRoutes:
    """A request's body is a line of JSON, and then any bytes. A failure is status 422, with its errno's name."""

    def __init__(self, sandboxes: Mapping[str, Sandbox]) -> None:
        self._sandboxes = sandboxes

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/episodes/{episode}/{operation:read|write|stat|run}", self._handle)]

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        sandbox = self._sandboxes.get(http.match_info["episode"])
        line, _, data = (await http.read()).partition(b"\n")
        fields = load_json(line)
        try:
            if sandbox is None:
                raise SandboxLostError
            match http.match_info["operation"]:
                case "read":
                    return web.Response(body=await sandbox.read(fields["path"]))
                case "write":
                    await sandbox.write(fields["path"], data)
                    return web.Response()
                case "stat":
                    info = await sandbox.stat(fields["path"])
                    kind = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}.get(stat.S_IFMT(info.mode), "other")
                    return web.json_response({"type": kind, "size": info.size, "mtimeMs": info.mtime * 1000})
                case _:
                    return await _run(http, sandbox, data, **fields)
        except SandboxLostError:
            return _failure(errno.ESHUTDOWN, "The sandbox is gone")
        except OSError as error:
            return _failure(error.errno or errno.EIO, f"{error.strerror}: {error.filename}")


async def _run(
    http: web.Request, sandbox: Sandbox, stdin: bytes, command: str, env: dict[str, str], tty: bool
) -> web.StreamResponse:
    """Output goes back as it comes, in frames: 1 or 2 and a length, or at the end 0 and the exit code."""
    argv = [*([PYTHON.command, "-I", "-c", _ON_A_PTY] if tty else []), "/bin/sh", "-c", command]
    response = web.StreamResponse()
    await response.prepare(http)
    frames: asyncio.Queue[bytes] = asyncio.Queue()

    async def run() -> None:
        code = 255
        try:
            code = await sandbox.stream(
                argv, lambda fd, data: frames.put_nowait(_header(fd, len(data)) + data), env=env, cwd="/", stdin=stdin
            )
        finally:
            frames.put_nowait(_header(_EXIT, code))

    running = asyncio.create_task(run())
    try:
        while (frame := await frames.get())[0] != _EXIT:
            await response.write(frame)
        await response.write(frame)
    finally:
        await background.cancel(running)
    return response


def _header(kind: int, number: int) -> bytes:
    return bytes([kind]) + number.to_bytes(4)


def _failure(number: int, message: str) -> web.Response:
    code = errno.errorcode.get(number, "EIO")
    return web.json_response({"code": code, "message": f"{code}: {message}"}, status=422)
