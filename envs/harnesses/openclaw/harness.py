"""An OpenClaw episode: on a shared warm gateway in the lean profile, and by a boot of its own in stock."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace

from harness_gym.envs.command import Command, CommandHarness
from harness_gym.envs.env import HarnessEnv
from harness_gym.envs.harness import Session, merge
from harness_gym.envs.harnesses.openclaw import gateways, program
from harness_gym.messages import CallKind, Message, Reply, call, text_of
from harness_gym.sandbox import LocalSandbox
from harness_gym.sandbox.runtimes import Runtime
from harness_gym.tasks import Read, Run, Write
from harness_gym.wire.request import Request

# A gateway serves many episodes, so the limits meant for one of them do not apply to it.
_GATEWAY_SANDBOX = LocalSandbox(memory_mb=16384, disk_mb=4096, processes=16384)
_SUMMARISER = "You are a context summarization assistant"


class OpenClaw(CommandHarness):
    name = "OpenClaw"
    runtimes = program.RUNTIMES
    min_context_window = 4000

    @property
    def version(self) -> str:
        return program.OPENCLAW.installed_version()

    @property
    def mounted(self) -> Sequence[Runtime]:
        return self.runtimes if self.profile == "stock" else ()

    @property
    def compacts(self) -> bool:
        return self.profile == "stock"

    def command(self, instruction: str, base_url: str, workdir: str) -> Command:
        arguments = ["agent", "exec", "--cwd", workdir, "--json", "--timeout", "0", "--message-file", "-"]
        config = merge(program.endpoint_config(base_url, self.context_window), self.config)
        return replace(program.command(arguments, config), stdin=instruction)

    def kind_of(self, request: Request) -> CallKind:
        first = request.observation["messages"][0]
        summarising = first["role"] in ("system", "developer") and text_of(first).startswith(_SUMMARISER)
        return "compaction" if summarising else "main"

    def boot_turn(self) -> asyncio.Lock:
        return program.boot_turn()

    async def run(self, session: Session) -> None:
        if self.profile == "stock":
            return await super().run(session)

        def ask(request: Request) -> asyncio.Future[Reply]:
            # With compaction off, OpenClaw goes on asking, but leaves one token for the reply.
            return session.ask(replace(request, context_full=request.sampling.get("max_tokens") == 1))

        async with gateways.lease(self._gateway_settings, self) as gateway:
            return await session.launch(lambda: gateway.play(replace(session, ask=ask)))

    def tool_call_for(self, step: Run | Read | Write) -> Message:
        return call({Run: "exec", Read: "read", Write: "write"}[type(step)], **vars(step))

    async def close(self) -> None:
        await gateways.release(self._gateway_settings, self)

    @property
    def _gateway_settings(self) -> gateways.Settings:
        return gateways.Settings(
            _GATEWAY_SANDBOX, self.context_window, json.dumps(self.config, sort_keys=True)
        )


class OpenClawEnv(HarnessEnv):
    harness_type = OpenClaw
