"""The CPU cost of an episode on the warm gateway, against a one-shot `openclaw agent exec`.

Both play the same two tool calls and an answer, with the same four tools. The one-shot run gets the lean
profile's settings, less the gateway's. Each figure counts this process, the sandboxes and the gateway.
"""

import time

import gymnasium as gym
from _cpu import cpu_seconds

import harness_gym as hg
from harness_gym.envs.harnesses.openclaw import program

TASK = hg.Task(
    id="greet",
    instruction="Copy the name in name.txt to hello.txt.",
    files={"name.txt": "Ada"},
    solution=[hg.Read("name.txt"), hg.Run("cp name.txt hello.txt")],
    verify=lambda end: end.read_text("hello.txt") == "Ada",
)


def lean_settings_for_one_shot():
    config = program.gateway_config("", 128_000)
    del (
        config["models"],
        config["gateway"],
        config["agents"]["defaults"]["sandbox"],
        config["tools"]["exec"]["host"],
    )
    return config | {"plugins": {"enabled": False}}


def measure(name, env, episodes):
    cpu, wall = cpu_seconds(), time.monotonic()
    assert all(episode.reward == 1 for episode in hg.rollout(env, "solution", samples=episodes))
    cpu, wall = (cpu_seconds() - cpu) / episodes, (time.monotonic() - wall) / episodes
    print(f"{name:34}{cpu:7.2f} CPU s{wall:7.2f} s an episode (mean of {episodes})", flush=True)
    return cpu


with gym.make("OpenClaw-v0", tasks=TASK) as env:
    measure("gateway: boot and first episode", env, 1)
    warm = measure("gateway: warm", env, 100)
with gym.make("OpenClaw-v0", tasks=TASK, profile="stock", config=lean_settings_for_one_shot()) as env:
    one_shot = measure("one-shot, lean settings", env, 3)
with gym.make("OpenClaw-v0", tasks=TASK, profile="stock") as env:
    measure("one-shot, stock", env, 3)
with gym.make("ReAct-v0", tasks=TASK) as env:
    measure("ReAct-v0", env, 100)
print(f"A warm episode costs 1/{one_shot / warm:.0f} of the CPU of a one-shot run with the same settings.")
