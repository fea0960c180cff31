"""What a batch shows, and where metrics go: `metrics.jsonl`, TensorBoard and Weights & Biases."""

import json
import math
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from harness_gym import ranks
from harness_gym.console import console
from harness_gym.episodes import Episode
from harness_gym.errors import SetupError, UsageError, require_extra
from harness_gym.storage import header, write_atomically

Metrics: TypeAlias = dict[str, float]
Log: TypeAlias = Callable[[Metrics], None]

_VERSION = 1
_ENOUGH_EPISODES = 16
_SHOWN = "success", "reward", "kl", "refilled", "invalid", "validation_success"
_COUNTS = "refilled", "invalid"
_NO_GRADIENT = 1e-6


def describe(episodes: Sequence[Episode]) -> Metrics:
    """Of valid episodes."""
    calls = [call for episode in episodes for call in episode.calls]
    rewards = [episode.reward for episode in episodes]
    return {
        "success": float(np.mean([episode.verdict.success for episode in episodes])),
        "reward": float(np.mean(rewards)),
        "reward_std": float(np.std(rewards)),
        "calls": len(calls) / len(episodes),
        "sampled_tokens": sum(call.token_count for call in calls) / len(episodes),
        "cut_off": sum(call.reply.finish_reason == "length" for call in calls) / max(len(calls), 1),
    }


def staleness(episodes: Sequence[Episode], version: int) -> float:
    """The optimiser steps since a call was sampled, in the mean over the calls that can be trained on."""
    sampled = (call.reply.tokens for episode in episodes if episode.valid for call in episode.calls)
    steps = [version - tokens.version for tokens in sampled if tokens and tokens.version is not None]
    return sum(steps) / max(len(steps), 1)


def averaged(steps: Iterable[Mapping[str, float]]) -> Metrics:
    """Each metric, over the steps that have it."""
    values: dict[str, list[float]] = {}
    for step in steps:
        for name, value in step.items():
            values.setdefault(name, []).append(value)
    return {name: float(np.mean(each)) for name, each in values.items()}


def summary(metrics: Metrics) -> str:
    """For a batch's progress line."""
    formats = {name: ".0f" if name in _COUNTS else ".2g" for name in _SHOWN if name in metrics}
    names = [name for name in formats if metrics[name] or name not in _COUNTS]
    shown = ", ".join(f"{name.replace('_', ' ')} {metrics[name]:{formats[name]}}" for name in names)
    if "success" not in metrics or metrics.get("grad_norm", 0) >= _NO_GRADIENT:
        return shown
    if "value_loss" in metrics and "policy_loss" not in metrics:
        return f"{shown}. Only the critic learned."
    if not metrics["sampled_tokens"]:
        cause = "no token was sampled"
    elif metrics["reward_std"] < _NO_GRADIENT:
        cause = "all its rewards tie"
    elif metrics.get("tied_groups") == 1:
        cause = "the rewards tie within every group"
    else:
        cause = "the loss has no gradient"
    return f"{shown}. This batch taught nothing: {cause}."


class Symptoms:
    """Looks at enough episodes at a time that small batches raise no false alarm, and warns of each once."""

    def __init__(self, within_tasks: bool, max_tokens: int) -> None:
        self._within_tasks = within_tasks
        self._max_tokens = max_tokens
        self._episodes: list[Episode] = []
        self._warned: set[str] = set()

    def note(self, episodes: Sequence[Episode]) -> None:
        self._episodes += episodes
        if len(self._episodes) < _ENOUGH_EPISODES:
            return
        seen, self._episodes = self._episodes, []
        rewards = defaultdict(set)
        for episode in seen:
            rewards[episode.task_id if self._within_tasks else ""].add(episode.reward)
        if all(len(values) == 1 for values in rewards.values()):
            where = " within any task" * self._within_tasks
            advice = (
                "Choose harder tasks."
                if all(episode.verdict.success for episode in seen)
                else "Start with SFT, use tasks that the model sometimes solves, or reward partial success."
            )
            self._warn(
                "rewards",
                f"the rewards of the last {len(seen)} episodes do not vary{where}, so they teach nothing. "
                + advice,
            )
        if (share := describe(seen)["cut_off"]) > 0.5:
            self._warn(
                "cut off",
                f"{share:.0%} of the latest replies were cut off. Raise max_tokens, which is "
                f"{self._max_tokens}, or teach the model with SFT to end its replies.",
            )

    def _warn(self, symptom: str, message: str) -> None:
        if symptom not in self._warned:
            self._warned.add(symptom)
            console.print(f"Warning: {message}")


def check_services(log_to: Sequence[str], out: object) -> None:
    for service in log_to:
        if out is None:
            raise UsageError(f"Logs for {service} are kept in the trainer's folder. Pass `out` too.")
        require_extra(service, f"Logging to {service}")


@contextmanager
def logging_to(
    folder: Path | None, x: str, history: Sequence[Metrics], settings: Mapping[str, Any]
) -> Iterator[Log]:
    """`x` is the metric that counts the work. Each log starts from `history`, whatever a kill left in it."""
    with ExitStack() as at_end:
        logs: list[Log] = []
        if folder and ranks.is_main():
            logs.append(_json_lines(folder / "metrics.jsonl", history))
            if "tensorboard" in settings["log_to"]:
                logs.append(at_end.enter_context(_tensorboard(folder, x, history)))
            if "wandb" in settings["log_to"]:
                logs.append(at_end.enter_context(_wandb(folder, x, history, settings)))

        def log(metrics: Metrics) -> None:
            for each in logs:
                each(metrics)

        yield log


def _json_lines(path: Path, history: Sequence[Metrics]) -> Log:
    def line(metrics: Metrics) -> bytes:
        numbers = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        return json.dumps(header("metrics", _VERSION) | numbers).encode() + b"\n"

    def log(metrics: Metrics) -> None:
        with _explained(path), path.open("ab") as file:
            file.write(line(metrics))

    with _explained(path):
        write_atomically(path, b"".join(map(line, history)))
    return log


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Mend that and run again.") from None


@contextmanager
def _tensorboard(folder: Path, x: str, history: Sequence[Metrics]) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder / "tensorboard"), purge_step=0) as writer:

        def log(metrics: Metrics) -> None:
            for name in metrics.keys() - {x}:
                writer.add_scalar(name, metrics[name], int(metrics[x]))

        for metrics in history:
            log(metrics)
        yield log


@contextmanager
def _wandb(folder: Path, x: str, history: Sequence[Metrics], settings: Mapping[str, Any]) -> Iterator[Log]:
    import wandb

    id_file = folder / ".wandb-id"
    if not history or not id_file.exists():
        write_atomically(id_file, secrets.token_hex(8).encode())
    try:
        run = wandb.init(
            id=id_file.read_text(),
            resume="allow",
            reinit="create_new",
            project=os.environ.get("WANDB_PROJECT", "harness-gym"),
            name=os.environ.get("WANDB_NAME", "/".join(folder.resolve().parts[-2:])),
            dir=folder,
            config=dict(settings),
            allow_val_change=True,
        )
    except wandb.Error as error:
        raise SetupError(
            f"Weights & Biases cannot start: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None

    def log(metrics: Metrics) -> None:
        if metrics[x] >= run.step:  # A resumed run refuses the steps that it has.
            run.log(metrics, step=int(metrics[x]), commit=True)

    with run:
        for metrics in history:
            log(metrics)
        yield log
