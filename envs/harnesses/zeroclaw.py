"""ZeroClaw-v0: the unmodified `zeroclaw agent`."""

from typing import Any

import tomli_w

from harness_gym.envs.command import API_KEY, PATIENCE_SECONDS, Command, CommandHarness, Job
from harness_gym.envs.env import HarnessEnv
from harness_gym.envs.harness import merge
from harness_gym.messages import Message, call
from harness_gym.proxy import SERVER_NAME
from harness_gym.sandbox.crates import CrateRuntime
from harness_gym.tasks import Read, Run, Write

ZEROCLAW = CrateRuntime(
    "zeroclaw",
    "0.8.7",
    releases="https://github.com/zeroclaw-labs/zeroclaw/releases/download",
    features="agent-runtime",
)

_NO_LIMIT = 1_000_000
_LEAN = {
    "agents": {"gym": {"memory": {"backend": "none"}}},
    "risk_profiles": {
        "gym": {
            "allowed_tools": ["shell", "file_read", "file_write", "file_edit"],
            "workspace_only": False,
            "forbidden_paths": [],
        }
    },
}


class ZeroClaw(CommandHarness):
    name = "ZeroClaw"
    runtimes = (ZEROCLAW,)
    tool_prefix = f"{SERVER_NAME}__"

    @property
    def version(self) -> str:
        return ZEROCLAW.installed_version()

    def command(self, job: Job) -> Command:
        config = merge(merge(self._unattended(job), _LEAN if self.profile == "lean" else {}), self.config)
        folder = f"{job.home}/.zeroclaw"
        files = {f"{folder}/config.toml": tomli_w.dumps(config)}
        argv = [ZEROCLAW.command, "--config-dir", folder, "agent", "--agent", "gym"]
        if not job.keeps_history:
            return Command([*argv, f"--message={job.instruction}"], files=files)
        # Only its interactive mode keeps a history, and there each line is a message.
        line = " ".join(job.instruction.splitlines())
        return Command([*argv, "--session-state-file", f"{folder}/session.json"], files=files, stdin=line)

    def _unattended(self, job: Job) -> dict[str, Any]:
        provider = {
            "uri": job.base_url,
            "model": "policy",
            "api_key": API_KEY,
            "native_tools": True,
            "context_window": self.context_window,
            "timeout_secs": PATIENCE_SECONDS,
        }
        agent = {
            "model_provider": "custom.gym",
            "risk_profile": "gym",
            "runtime_profile": "gym",
            "workspace": {"path": job.workdir},
        }
        # No one is there to approve, its own sandbox cannot nest inside ours, and the env has the limits.
        risk = {
            "level": "full",
            "allowed_commands": ["*"],
            "block_high_risk_commands": False,
            "sandbox_enabled": False,
        }
        runtime = {"max_tool_iterations": _NO_LIMIT, "max_actions_per_hour": _NO_LIMIT}
        config: dict[str, Any] = {
            "schema_version": 3,
            "providers": {"models": {"custom": {"gym": provider}}},
            "agents": {"gym": agent},
            "risk_profiles": {"gym": risk},
            "runtime_profiles": {"gym": runtime},
        }
        if job.mcp_url:
            agent["mcp_bundles"] = [SERVER_NAME]
            config["mcp_bundles"] = {SERVER_NAME: {"servers": [SERVER_NAME]}}
            config["mcp"] = {"servers": [{"name": SERVER_NAME, "transport": "http", "url": job.mcp_url}]}
        return config

    def tool_call_for(self, step: Run | Read | Write) -> Message:
        return call({Run: "shell", Read: "file_read", Write: "file_write"}[type(step)], **vars(step))


class ZeroClawEnv(HarnessEnv):
    harness_type = ZeroClaw
