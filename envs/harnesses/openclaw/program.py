"""How OpenClaw is installed, configured and started."""

import asyncio
import functools
import json
from collections.abc import Mapping
from typing import Any

from harness_gym.envs.harness import Log
from harness_gym.sandbox import HOME, Sandbox
from harness_gym.sandbox.runtimes import NODE, NpmRuntime

OPENCLAW = NpmRuntime("openclaw", "2026.9.6", "openclaw.mjs")
RUNTIMES = NODE, OPENCLAW
PLUGIN = f"{HOME}/plugin"
MIN_CONTEXT_WINDOW = 4000

Config = dict[str, Any]

_CONFIG_PATH = f"{HOME}/openclaw.json"
_WEEK = 7 * 24 * 3600


def endpoint_config(port: int, key: str, context_window: int) -> Config:
    """All that the stock profile changes: where the model is, and how long it may take."""
    model = {"id": "policy", "name": "policy", "reasoning": True, "contextWindow": context_window}
    provider = {
        "api": "openai-completions",
        "baseUrl": f"http://127.0.0.1:{port}/v1",
        "apiKey": key,
        "timeoutSeconds": _WEEK,
        "models": [{**model, "maxTokens": min(8192, context_window // 8)}],
    }
    return {
        "models": {"mode": "replace", "catalogRefresh": {"enabled": False}, "providers": {"gym": provider}},
        "agents": {"defaults": {"model": {"primary": "gym/policy"}, "timeoutSeconds": _WEEK}},
        "update": {"checkOnStart": False},
    }


def gateway_config(port: int, key: str, context_window: int) -> Config:
    """The lean profile: four tools, no extras, and nothing by which one episode could reach another."""
    config = endpoint_config(port, key, context_window)
    config["models"]["providers"]["gym"]["models"][0]["compat"] = {"sendSessionAffinityHeaders": True}
    agents = {
        "workspace": "/workspace",
        "sandbox": {"mode": "all", "backend": "harness-gym", "scope": "session", "workspaceAccess": "rw"},
        "maxConcurrent": 4096,
        "skills": [],
        "skipBootstrap": True,
        "contextInjection": "never",
        "userTimezone": "UTC",
        "heartbeat": {"every": "0m"},
        "compaction": {"enabled": False, "memoryFlush": {"enabled": False}},
    }
    lean = {
        "agents": {"defaults": agents},
        "tools": {
            "allow": ["read", "write", "edit", "exec"],
            "toolSearch": False,
            "elevated": {"enabled": False},
            "exec": {"host": "sandbox", "notifyOnExit": False},
        },
        "plugins": {
            "allow": ["harness-gym"],
            "load": {"paths": [PLUGIN]},
            "entries": {"harness-gym": {"enabled": True}},
            "slots": {"memory": "none"},
        },
        "skills": {"workshop": {"autonomous": {"mode": "off"}}},
        "cron": {"enabled": False},
        "gateway": {
            "mode": "local",
            "bind": "loopback",
            "auth": {"mode": "token", "token": key},
            "controlUi": {"enabled": False},
            "http": {"endpoints": {"chatCompletions": {"enabled": True}}},
        },
    }
    return merge(config, lean)


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> Config:
    """Dicts merge key by key; anything else in `over` wins."""
    merged = dict(base)
    for key, value in over.items():
        both_dicts = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if both_dicts else value
    return merged


async def run(
    sandbox: Sandbox, arguments: list[str], config: Config, log: Log, env: Mapping[str, str], **options: Any
) -> int:
    await sandbox.write(_CONFIG_PATH, json.dumps(config))
    env = {"OPENCLAW_CONFIG_PATH": _CONFIG_PATH, "OPENCLAW_NO_RESPAWN": "1", **env}
    return await sandbox.stream([NODE.command, OPENCLAW.command, *arguments], log.write, env=env, **options)


def boot_turn() -> asyncio.Lock:
    """Boots take turns: four at once on two cores take three times as long as in a row, and some fail."""
    return _lock_of(asyncio.get_running_loop())


@functools.cache
def _lock_of(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
