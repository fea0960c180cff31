"""GRPO through Tinker: play a batch here, take one step there, and note where the weights are."""

import math
import os
import reprlib
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

import numpy as np
import tinker
from pydantic import Field

from harness_gym.console import console, plain
from harness_gym.envs.recording import core_of
from harness_gym.episodes import Episode, make_folder
from harness_gym.episodes.files import OUTDATED
from harness_gym.errors import HarnessGymError, UsageError, whole_number
from harness_gym.integrations.tinker.checkpoint import Checkpoint
from harness_gym.integrations.tinker.data import to_rows
from harness_gym.integrations.tinker.policy import TinkerPolicy
from harness_gym.rollouts.reuse import OtherRunError, tasks_digest
from harness_gym.rollouts.running import play_all, rollout
from harness_gym.storage import held_for_training
from harness_gym.tasks import TaskSource, load_tasks
from harness_gym.train.archive import Archive
from harness_gym.train.groups import by_task, group_relative, valid_ones
from harness_gym.train.metrics import Metrics, Symptoms, describe, logging_to, summary
from harness_gym.train.settings import EPISODES_MB, Count, Function, Megabytes, Positive, Settings


class TinkerSettings(Settings):
    batch_size: Count = 32
    group_size: Annotated[int, Field(ge=2)] = 8
    learning_rate: Positive = 2e-5
    max_grad_norm: Positive = 1.0
    loss: Literal["importance_sampling", "ppo", "cispo"] = "importance_sampling"
    advantages: Function = "group_relative"
    normalize_advantages: bool = True
    max_logprob_gap: Positive = 0.1
    validate_every: Count = 10
    episodes_mb: Megabytes = EPISODES_MB


class TinkerGRPO:
    """Plays each task `group_size` times in a batch, and has Tinker make the better episodes more likely.

    Args:
        policy: The policy, which is trained in place.
        pool: What `gym.make_vec` or `gym.make` gave. Its tasks are the ones trained on.
        out: A folder for the checkpoint, metrics and episodes. If it holds a checkpoint, the run resumes.
        seed: For the order of tasks, and their resets.
        validation: Tasks that choose the best adapter.
        **settings: Such as `learning_rate`, `batch_size`, `group_size` and `advantages`. The guide to Tinker
            lists them all.
    """

    def __init__(
        self,
        policy: TinkerPolicy,
        pool: Any,
        *,
        out: str | os.PathLike[str],
        seed: int = 0,
        validation: TaskSource | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(policy, TinkerPolicy) or policy.temperature != 1:
            raise UsageError(f"TinkerGRPO trains a TinkerPolicy that is not greedy, and not {policy!r}.")
        self._settings = checked = TinkerSettings.checked(settings)
        if checked.batch_size % checked.group_size:
            raise UsageError(f"group_size must divide batch_size, which is {checked.batch_size}.")
        self._advantages = checked.bound(
            "advantages", {"group_relative": group_relative}, "normalize_advantages"
        )
        self._policy, self._pool, self._seed = policy, pool, whole_number("seed", seed, 0)
        tasks = core_of(getattr(pool, "envs", [pool])[0], "TinkerGRPO").tasks
        self._tasks = [tasks[i] for i in np.random.default_rng(seed).permutation(len(tasks))]
        self._validation = [] if validation is None else load_tasks(validation)
        self._validation_digest = tasks_digest(self._validation)
        self._out, self._adapter, self._start = Path(out).expanduser(), policy.adapter, policy.adapter.weights
        self._archive = Archive(self._out, "Tinker", checked.episodes_mb)
        self._resume()

    def learn(self, episodes: int) -> list[Metrics]:
        """Train until `episodes` are played, counting earlier ones. Returns the metrics of every batch."""
        whole_number("episodes", episodes)
        try:
            with held_for_training(self._out):
                return self._learn(self._resume(), episodes)
        except KeyboardInterrupt:
            console.print(
                plain(f"Stopped. To go on from what is saved in {self._out}, run the same code again.")
            )
            raise
        except HarnessGymError:
            self._adapter.disconnect()  # After a fault, the SDK's clients may refuse all further work.
            raise

    def load_best(self) -> None:
        """Give the policy the adapter that validated best. A later `learn` still goes on from the latest."""
        if not (best := self._resume().best):
            raise UsageError("There is no best adapter. Give TinkerGRPO `validation`, and learn.")
        self._adapter.load(best)
        console.print(f"The best adapter is the one after {best.version} steps.")

    def _learn(self, run: Checkpoint, episodes: int) -> list[Metrics]:
        symptoms = Symptoms(True, self._policy.max_tokens)
        if self._validate(run, episodes):
            console.print(f"Tinker {run.played}/{episodes} episodes: {summary(run.last)}")
        with logging_to(self._out, "episodes", run.history, {"log_to": []}) as log:
            while run.played < episodes:
                began = time.monotonic()
                played = self._play(run, min(self._settings.batch_size, episodes - run.played))
                valid, ended = valid_ones(played), time.monotonic()
                symptoms.note(valid)
                counts = {"episodes": run.played + len(played), "invalid": len(played) - len(valid)}
                advantages = _one_each(self._advantages(valid), valid)
                metrics = {**counts, **describe(valid), **self._update(valid, advantages)}
                metrics |= {"play_seconds": ended - began, "update_seconds": time.monotonic() - ended}
                run.latest, run.history = self._adapter.weights, [*run.history, metrics]
                self._save(run)
                by_call = {id(e): [each] * len(e.calls) for e, each in zip(valid, advantages, strict=True)}
                self._archive.keep(len(run.history), played, by_call)
                self._validate(run, episodes)
                log(run.last)
                console.print(f"Tinker {run.played}/{episodes} episodes: {summary(run.last)}")
        return run.history

    def _play(self, run: Checkpoint, count: int) -> list[Episode]:
        """The episodes are stored as they end, so a batch that was stopped is not paid for twice."""
        size = self._settings.group_size
        first = run.played // size
        chosen = [self._tasks[(first + i) % len(self._tasks)] for i in range(math.ceil(count / size))]
        folder = self._out / "episodes" / f"batch-{len(run.history) + 1:04}"
        play = partial(
            play_all,
            lambda episode: episode,
            self._pool,
            self._policy,
            list({task.id: task for task in chosen}.values()),
            size,
            self._seed + run.played,
            folder,
            title="Tinker episodes",
            tasks_may_change=True,
            repeats=Counter(task.id for task in chosen),
        )
        try:
            return play()
        except OtherRunError:
            console.print("The settings have changed, so the unfinished batch is played anew.")
            folder.rename(make_folder(folder.parent / OUTDATED) / f"{folder.name}-{secrets.token_hex(4)}")
            return play()

    def _update(self, episodes: Sequence[Episode], advantages: list[float]) -> Metrics:
        settings = self._settings
        tied = fmean(len({each.reward for each in group}) == 1 for group in by_task(episodes).values())
        if not any(call.reply.tokens for episode in episodes for call in episode.calls):
            raise UsageError("No token was sampled, since no prompt fits in the policy's context_window.")
        if not (rows := to_rows(episodes, advantages)):
            return {"tied_groups": tied, "trained_tokens": 0}
        adam = tinker.AdamParams(learning_rate=settings.learning_rate, grad_clip_norm=settings.max_grad_norm)
        stepped = self._adapter.step(rows, settings.loss, adam, settings.max_logprob_gap)
        return {**stepped, "tied_groups": tied, "trained_tokens": sum(len(row.sampled) for row in rows)}

    def _validate(self, run: Checkpoint, episodes: int) -> bool:
        """Whether it was due, and not yet done."""
        is_due = len(run.history) % self._settings.validate_every == 0 or run.played >= episodes
        are_new = run.validated_on != self._validation_digest
        if not self._validation or not (are_new or (is_due and "validation_success" not in run.last)):
            return False
        if are_new and run.best:  # Scores on other tasks cannot be compared.
            self._adapter.load(run.best)
            run.best_scores = self._scores(None)
            self._adapter.load(run.latest)
        run.last.update(scores := self._scores(len(run.history)))
        if not run.best or _rank(scores) >= _rank(run.best_scores):
            run.best, run.best_scores = run.latest, scores
        run.validated_on = self._validation_digest
        self._save(run)
        return True

    def _scores(self, batches: int | None) -> Metrics:
        greedy, tasks = self._policy.greedy(), self._validation
        played = rollout(self._pool, greedy, tasks=tasks, seed=self._seed, title="Tinker validation")
        if batches is not None:
            self._archive.keep(batches, played, {}, "validation")
        valid = valid_ones(played)
        scores = {**describe(valid), "invalid": len(played) - len(valid)}
        return {f"validation_{name}": scores[name] for name in ("success", "reward", "invalid")}

    def _resume(self) -> Checkpoint:
        policy = {"model": self._adapter.model, "lora": self._adapter.rank, **self._policy.format.settings}
        run = Checkpoint.read(self._out) or Checkpoint(policy=policy, start=self._start, latest=self._start)
        if run.policy != policy:
            raise UsageError(
                f"The run in {self._out} is of {run.policy}, not {policy}. Make the policy as that run did, "
                "or choose another out."
            )
        self._adapter.load(run.latest)
        self._on_server = run.paths
        return run

    def _save(self, run: Checkpoint) -> None:
        run.write(self._out)
        replaced, self._on_server = self._on_server - run.paths, run.paths
        for path in replaced:
            self._adapter.service.delete(path)


def _rank(scores: Metrics) -> tuple[float, float]:
    return scores["validation_success"], scores["validation_reward"]


def _one_each(advantages: Any, episodes: Sequence[Episode]) -> list[float]:
    with suppress(TypeError, ValueError):
        numbers = [float(each) for each in advantages]
        if len(numbers) == len(episodes) and all(map(math.isfinite, numbers)):
            return numbers
    raise UsageError(
        f"advantages must return a finite number for each of {len(episodes)} episodes, not "
        f"{reprlib.repr(advantages)}."
    )
