"""`harness-gym run`"""

import inspect
import itertools
import os
import pkgutil
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium as gym
import numpy as np
import typer

import harness_gym as hg
from harness_gym.cli.options import TASKS_HELP, Profile, env_id
from harness_gym.console import console, plain
from harness_gym.episodes import episode_path, make_folder, save_episode
from harness_gym.errors import UsageError, unknown
from harness_gym.messages import Action, Observation, Policy, tool_call
from harness_gym.registration import ENVS


def run(
    env: Annotated[str, typer.Option(help="The env's id.")] = "OpenClaw-v0",
    tasks: Annotated[str | None, typer.Option(help=f"{TASKS_HELP} By default, the env's own.")] = None,
    task: Annotated[str | None, typer.Option(help="A task's id. By default --seed draws one.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    model: Annotated[
        str | None, typer.Option(help="A Hugging Face name, a folder, or an API's model.")
    ] = None,
    base_url: Annotated[
        str | None,
        typer.Option(help="An OpenAI-compatible endpoint. Its key is read from HARNESS_GYM_API_KEY."),
    ] = None,
    solution: Annotated[bool, typer.Option("--solution", help="Play the task's solution.")] = False,
    profile: Profile = "lean",
    max_steps: Annotated[int | None, typer.Option(min=1, help="By default, the env's own.")] = None,
    out: Annotated[Path | None, typer.Option(help="A folder to keep the episode in.")] = None,
) -> None:
    """Show one episode as it happens, played by a model, by the task's solution, or else by you."""
    if solution and model:
        raise UsageError("Choose one of --solution and --model.")
    if base_url and not model:
        raise UsageError("--base-url needs --model, the server's name for the model.")
    folder = make_folder(out) if out else None
    chosen = _choose(hg.load_tasks(tasks or _default_tasks(env_id(env))), task, seed)
    limits: dict[str, Any] = {"max_steps": max_steps} if max_steps else {}
    with gym.make(env_id(env), tasks=chosen, profile=profile, render_mode="human", **limits) as made:
        policy: Policy | Literal["solution"] = "solution" if solution else _Keyboard(made)
        if model and base_url:
            policy = hg.load_policy(model, base_url=base_url, api_key=os.environ.get("HARNESS_GYM_API_KEY"))
        elif model:
            policy = hg.load_policy(model, seed=seed)
        console.print(plain(f"Starting {env_id(env)} on the task {chosen.id}"))
        [episode] = hg.rollout(made, policy, seed=seed)
    if folder:
        free = next(n for n in itertools.count() if not episode_path(folder, chosen.id, n).exists())
        console.print(f"The episode is in {save_episode(replace(episode, sample=free), folder)}")
    if not episode.valid:
        raise hg.InfraError(episode.error)
    if episode.error:
        console.print(plain(episode.error))


def _default_tasks(env: str) -> str:
    return str(inspect.signature(pkgutil.resolve_name(ENVS[env])).parameters["tasks"].default)


def _choose(tasks: list[hg.Task], wanted: str | None, seed: int) -> hg.Task:
    by_id = {task.id: task for task in tasks}
    if wanted is None:
        return tasks[np.random.default_rng(seed).integers(len(tasks))]
    if wanted not in by_id:
        raise unknown("task", wanted, by_id)
    return by_id[wanted]


class _Keyboard:
    name = "keyboard"

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self._harness = env.get_wrapper_attr("harness")
        self._explained = False

    def __call__(self, observation: Observation) -> Action:
        if not self._explained:
            self._explained = True
            tools = ", ".join(tool["function"]["name"] for tool in observation["tools"])
            console.print(
                f'You are the model. Type !COMMAND, /TOOL {{"name": "value"}}, or an answer.\n'
                f"The tools are {plain(tools)}."
            )
        while not (line := input("> ").strip()):
            pass
        if line.startswith("!"):
            command: Action = self._harness.tool_call_for(hg.Run(line[1:]))
            return command
        name, _, arguments = line[1:].partition(" ")
        if line.startswith("/") and name.isidentifier():
            return {"role": "assistant", "tool_calls": [tool_call(name, arguments or "{}")]}
        return line
