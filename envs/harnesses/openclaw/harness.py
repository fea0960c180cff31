"""An OpenClaw episode: on a shared warm gateway in the lean profile, and by a boot of its own in stock."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from aiohttp import web

from harness_gym import proxy
from harness_gym.envs.env import HarnessEnv
from harness_gym.envs.harness import Harness, HarnessExitError, Session
from harness_gym.envs.harnesses.openclaw import gateways, program
from harness_gym.errors import UsageError
from harness_gym.messages import Message, Reply, call, text_of
from harness_gym.sandbox import Backend, LocalSandbox
from harness_gym.sandbox.runtimes import Runtime
from harness_gym.tasks import Read, Run, Write
from harness_gym.wire.request import Request

# A gateway serves many episodes, so the limits meant for one of them do not apply to it.
_GATEWAY_SANDBOX = LocalSandbox(memory_mb=16384, disk_mb=4096, processes=16384)
_SUMMARISER = "You are a context summarization assistant"


class OpenClaw(Harness):
    name = "OpenClaw"
    runtimes = program.RUNTIMES

    def __init__(
        self, backend: Backend, profile: str, context_window: int, config: Mapping[str, Any]
    ) -> None:
        super().__init__(backend, profile, context_window, config)
        if context_window < program.MIN_CONTEXT_WINDOW:
            raise UsageError(f"OpenClaw needs a context_window of at least {program.MIN_CONTEXT_WINDOW}.")
        try:
            self._settings = gateways.Settings(
                _GATEWAY_SANDBOX, context_window, json.dumps(dict(config), sort_keys=True)
            )
        except (TypeError, ValueError) as error:
            raise UsageError(f"config must hold only what JSON can: {error}") from None

    @property
    def version(self) -> str:
        """Read from the package, which may be the user's own."""
        return str(json.loads((program.OPENCLAW.ensure() / "package.json").read_bytes())["version"])

    @property
    def mounted(self) -> Sequence[Runtime]:
        return self.runtimes if self.profile == "stock" else ()

    async def run(self, session: Session) -> None:
        def ask(request: Request) -> asyncio.Future[Reply]:
            return session.ask(replace(request, context_full=_context_is_full(request)))

        marked = replace(session, ask=ask)
        if self.profile == "stock":
            await self._boot_and_run(marked)
        else:
            async with gateways.lease(self._settings, self) as gateway:
                await marked.launch(lambda: gateway.play(marked))

    def tool_call_for(self, step: Run | Read | Write) -> Message:
        return call({Run: "exec", Read: "read", Write: "write"}[type(step)], **vars(step))

    async def close(self) -> None:
        await gateways.release(self._settings, self)

    async def _boot_and_run(self, session: Session) -> None:
        sandbox, key = session.sandbox, proxy.new_key()
        route = web.post("/v1/chat/completions", proxy.Endpoint(session.ask).chat_completions)
        async with proxy.serve(sandbox, [route], key=key) as port:
            config = program.merge(program.endpoint_config(port, key, self.context_window), self.config)
            arguments = [
                "agent",
                "exec",
                "--cwd",
                sandbox.workdir,
                "--json",
                "--timeout",
                "0",
                "--message-file",
                "-",
            ]

            async def one_shot() -> None:
                instruction = session.instruction.encode(errors="replace")
                if code := await program.run(sandbox, arguments, config, session.log, {}, stdin=instruction):
                    raise HarnessExitError(session.log.explain(f"OpenClaw exited with code {code}."))

            await session.launch(one_shot, program.boot_turn())


def _context_is_full(request: Request) -> bool:
    """OpenClaw then asks for a summary or, with compaction off, leaves one token for the reply."""
    first = request.observation["messages"][0]
    summarising = first["role"] in ("system", "developer") and text_of(first).startswith(_SUMMARISER)
    return summarising or request.sampling.get("max_tokens") == 1


class OpenClawEnv(HarnessEnv):
    harness_type = OpenClaw
