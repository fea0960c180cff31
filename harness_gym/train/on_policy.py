"""What PPO and GRPO share: play a batch, update on it, validate, keep a checkpoint, and report."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from harness_gym import distributed
from harness_gym.console import console, progress
from harness_gym.episodes.episode import Episode
from harness_gym.errors import HarnessGymError, UsageError, whole_number
from harness_gym.policy.local import LocalPolicy, count_tokens
from harness_gym.rollouts.reuse import tasks_digest
from harness_gym.tasks import TaskSource, load_tasks
from harness_gym.train.archive import Archive
from harness_gym.train.checkpoints import Checkpoints, running_in
from harness_gym.train.collector import Batch, Collector
from harness_gym.train.curricula import CURRICULA
from harness_gym.train.groups import valid_ones
from harness_gym.train.learner import Learner, by_token, note_origins
from harness_gym.train.losses import OPTIONS, POLICY_LOSSES, objective, options_of
from harness_gym.train.metrics import (
    Metrics,
    Symptoms,
    averaged,
    check_services,
    describe,
    logging_to,
    staleness,
    summary,
)
from harness_gym.train.settings import LearnerSettings, OnPolicySettings

Callback: TypeAlias = Callable[[Metrics, Sequence[Episode]], bool | None]
"""Gets each batch's metrics and episodes. It ends `learn` by returning False."""

S = TypeVar("S", bound=OnPolicySettings)

# How far rounding alone may move a log-probability, on average.
_EXACT, _ROUGH = 1e-3, 0.1


class OnPolicyTrainer(ABC, Generic[S]):
    _name: ClassVar[str]
    _settings_type: type[S]
    _bundled_advantages: ClassVar[Mapping[str, Callable[..., Any]]]

    def __init__(
        self,
        policy: LocalPolicy,
        pool: Any,
        *,
        out: str | os.PathLike[str] | None = None,
        seed: int = 0,
        validation: TaskSource | None = None,
        callbacks: Sequence[Callback] = (),
        **settings: Any,
    ) -> None:
        self._settings = checked = self._settings_type.checked(settings)
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise UsageError(f"callbacks is a list of functions of metrics and episodes, not {callbacks!r}.")
        check_services(checked.log_to, out)
        self._callbacks = callbacks
        self._validation = [] if validation is None else load_tasks(validation)
        self._validation_digest = self._validated_on = tasks_digest(self._validation)
        self._seed = whole_number("seed", seed, 0)
        self._loss, self._advantages, curriculum = self.functions(checked)
        self._collector = Collector(pool, policy, curriculum, checked, self._seed, self._name)
        self._collected: dict[str, Any] = {}
        self.learner = Learner(policy, **checked.only(LearnerSettings))
        if policy.temperature == 0:
            raise UsageError(
                f"{self._name} explores by sampling. Load the policy with a temperature above 0."
            )
        self._history: list[Metrics] = []
        self._at_start: Metrics = {"episodes": 0}
        self._updates = self._unsaved = 0
        self._checkpoints = Checkpoints(out, self._name.lower(), policy, self.learner.trainable)
        self.archive = Archive(self._checkpoints.folder, self._name, checked.episodes_mb)
        self._by_call: dict[int, list[float | None]] = {}
        """The advantages of the latest update, by `id(episode)`."""
        self._start()

    @classmethod
    def functions(cls, settings: OnPolicySettings) -> tuple[partial[Any], partial[Any], partial[Any]]:
        """The loss, the advantages and the curriculum."""
        return (
            settings.bound("loss", POLICY_LOSSES, *OPTIONS),
            settings.bound("advantages", cls._bundled_advantages, "normalize_advantages"),
            settings.bound("curriculum", CURRICULA),
        )

    def learn(self, episodes: int) -> list[Metrics]:
        """Train until `episodes` are played, counting earlier ones. Returns the metrics of every batch."""
        whole_number("episodes", episodes)
        settings, folder = self._settings, self._checkpoints.folder
        symptoms = Symptoms(settings.samples > 1, self.learner.policy.max_tokens)
        logged = settings.model_dump(mode="json") | options_of(self._loss)
        with running_in(folder), ExitStack() as at_end:
            if self._history and not self._unsaved:
                self._checkpoints.save_model()  # A kill may have come between a checkpoint and its model/,
            self._save()  # or its best/.
            if self._validation and not self._history:
                self._validate_start(episodes)
            elif self._validation and any(
                distributed.gather([self._validated_on != self._validation_digest])
            ):
                self._validate_anew()
            logged["learning_rate"] = self.learner.learning_rate
            log = at_end.enter_context(logging_to(folder, "episodes", self._history, logged))
            batches = self._collector.batches(self._collected, self._played, episodes)
            waiting_since = time.monotonic()
            for batch in at_end.enter_context(closing(batches)):
                number, self._by_call = len(self._history) + 1, {}
                try:
                    metrics = self._learn_from(batch, waiting_since, symptoms)
                finally:  # The episodes may show why an update has failed.
                    self.archive.keep(number, batch.played, self._by_call)
                if self._validation and (
                    number % settings.validate_every == 0 or metrics["episodes"] >= episodes
                ):
                    metrics |= self._validate(number)
                if number == 1:
                    metrics |= {f"start_{k}": v for k, v in self._at_start.items() if k != "episodes"}
                self._history.append(metrics)
                self._collected = batch.state
                self._unsaved += 1
                if self._unsaved >= settings.checkpoint_every or self._best() == number:
                    self._save()
                log(metrics)
                self._show(metrics, episodes)
                if not self._call_back(metrics, batch.played):
                    break
                waiting_since = time.monotonic()
            batches.close()
            self._save()
        return list(self._history)

    def update(self, episodes: Sequence[Episode]) -> Metrics:
        """Learn from episodes that you have played yourself, as `learn` does from each of its batches.

        Invalid episodes are left out. Nothing is saved or logged. Returns the metrics of the update.
        """
        sampled = [episode for episode in valid_ones(episodes) if count_tokens(episode)]
        if not sampled and not self._updates:
            raise UsageError(
                "No token was sampled in any episode. If their first prompt fills the model's context, use "
                "another model."
            )
        with self.learner.policy.computing():
            metrics = self._update(sampled) if sampled else {}
        self._updates += 1
        note_origins(self.learner.policy, sampled)
        return metrics

    def load_best(self) -> Metrics:
        """Go back to `out/best`, with the policy and all else. Returns its metrics."""
        for part in "", "best":
            if (record := self._checkpoints.load(part)) and len(record["state"]["history"]) == self._best():
                self._take_up_weights(record)
                self._history = self._history[: self._best()]
                self._unsaved = 1  # The latest checkpoint stands until training goes on from here.
                return self._candidates[-1]
        raise UsageError(f"There is no best model. Give {self._name} `out` and `validation`, and learn.")

    @abstractmethod
    def _update(self, episodes: Sequence[Episode]) -> Metrics:
        """Of valid episodes that have sampled tokens."""

    def _advantages_of(self, episodes: Sequence[Episode], **inputs: Any) -> list[Tensor]:
        advantages = by_token("advantages", self._advantages(episodes, **inputs), episodes)
        self._by_call = {id(e): _by_call(e, each) for e, each in zip(episodes, advantages, strict=True)}
        return advantages

    def _minibatches(self, episodes: Sequence[Episode]) -> list[list[int]]:
        """Even parts of each epoch. A task's episodes stay together, as they share a prompt."""
        by_task: dict[str, list[int]] = {}
        for i, episode in enumerate(episodes):
            by_task.setdefault(episode.task_id, []).append(i)
        groups, random = list(by_task.values()), np.random.default_rng([self._seed, self._updates])
        count = math.ceil(len(episodes) / self._settings.minibatch_size)
        epochs = (
            np.concatenate([groups[i] for i in random.permutation(len(groups))])
            for _ in range(self._settings.epochs)
        )
        return [part.tolist() for order in epochs for part in np.array_split(order, count)]

    def _improve_policy(
        self,
        episodes: Sequence[Episode],
        advantages: Sequence[Tensor],
        old_logprobs: Sequence[Tensor] | None = None,
        before_step: Callable[[Sequence[int], Metrics], None] | None = None,
    ) -> Metrics:
        """Pass `old_logprobs` if a pass has given them anyway."""
        learner, settings, minibatches = self.learner, self._settings, self._minibatches(episodes)
        allowed_gap = _allowed_gap(learner.policy, episodes)
        # A pass of their own is the last resort: the sampler's may be exact, and one step starts from them.
        is_one_step = old_logprobs is None and len(minibatches) == 1
        if old_logprobs is None and not is_one_step and allowed_gap > _EXACT:
            old_logprobs = learner.logprobs(episodes)
        taken: list[Metrics] = []

        def approve(minibatch: Sequence[int], metrics: Metrics) -> None:
            metrics["policy_loss"] = metrics.pop("loss")
            if taken:
                del metrics["logprob_gap"]
            elif (gap := metrics["logprob_gap"]) > allowed_gap:
                raise HarnessGymError(
                    f"The trainer's log-probabilities differ from the sampler's by {gap:.2g} a token, so an "
                    "update would be wrong. Nothing else may change the weights during training, and a "
                    "server must run the same model and report its log-probabilities after temperature."
                )
            if before_step:
                before_step(minibatch, metrics)

        needs_reference = settings.kl_coef or "reference_logprobs" in settings.loss_needs
        steps = learner.steps(
            episodes,
            objective(
                self._loss, settings.kl_coef, settings.entropy_coef, settings.max_importance, is_one_step
            ),
            minibatches,
            advantages=advantages,
            old_logprobs=old_logprobs,
            reference_logprobs=learner.logprobs(episodes, reference=True) if needs_reference else None,
            entropy=settings.entropy_coef > 0 or "entropy" in settings.loss_needs,
            before_step=approve,
        )
        with progress(f"{self._name} update", len(minibatches)) as advance:
            for metrics in steps:
                taken.append(metrics)
                advance(1)
        return averaged(taken) | {"learning_rate": learner.learning_rate}

    def _start(self) -> None:
        """Resume, if there is a checkpoint. A subclass first makes what `_restore` fills."""
        if record := self._checkpoints.load():
            self._take_up(record)
        self._updates = len(self._history)

    def _state(self) -> dict[str, Any]:
        """What a checkpoint must hold besides the actor."""
        return {}

    def _restore(self, state: dict[str, Any]) -> None:
        """Take up what `_state` gave."""
        return

    @property
    def _played(self) -> int:
        return int(self._history[-1]["episodes"]) if self._history else 0

    @property
    def _candidates(self) -> list[Metrics]:
        """The metrics of the model after each count of batches, from 0."""
        return [self._at_start, *self._history]

    def _learn_from(self, batch: Batch, waiting_since: float, symptoms: Symptoms) -> Metrics:
        started, valid = time.monotonic(), valid_ones(batch.played)
        symptoms.note(valid)
        metrics = {
            "episodes": self._played + len(batch.played),
            "invalid": len(batch.played) - len(valid),
            **describe(valid),
        }
        if self._settings.refills:
            metrics["refilled"] = len(batch.played) - len(batch.kept)
        if self._settings.max_staleness:
            metrics |= {"staleness": staleness(batch.kept, self.learner.policy.version), "oldest": batch.age}
        self._updates = len(self._history)  # An update that was interrupted, or gone back on, does not count.
        updated = self.update(batch.kept)
        timed = {"play_seconds": started - waiting_since, "update_seconds": time.monotonic() - started}
        return metrics | updated | timed

    def _validate(self, batches: int) -> Metrics:
        episodes = self._collector.validate(self._validation)
        self.archive.keep(batches, episodes, {}, "validation")
        valid = valid_ones(episodes)
        scores = {**describe(valid), "invalid": len(episodes) - len(valid)}
        return {f"validation_{name}": scores[name] for name in ("success", "reward", "invalid")}

    def _validate_start(self, episodes: int) -> None:
        self._at_start |= self._validate(0)
        self._validated_on = self._validation_digest
        self._show(self._at_start, episodes)
        self._checkpoints.save_start_as_best(self._whole_state())

    def _validate_anew(self) -> None:
        """Scores on other tasks cannot be compared. Of earlier models, only the best is left to measure."""
        console.print(
            "The validation tasks have changed, so the best model and the latest are validated anew."
        )
        best, scores = self._best(), {len(self._history): self._validate(len(self._history))}
        record = None if best is None or best in scores else self._checkpoints.load("best")
        if record and (latest := self._checkpoints.load()):
            self._take_up_weights(record)
            try:
                batches = len(record["state"]["history"])
                scores[batches] = self._validate(batches)
            finally:
                self._take_up_weights(latest)
        self._at_start, *self._history = (
            {
                name: value
                for name, value in metrics.items()
                if not name.startswith(("validation_", "start_validation_"))
            }
            | scores.get(number, {})
            for number, metrics in enumerate(self._candidates)
        )
        self._validated_on, self._unsaved = self._validation_digest, 1
        self._save()

    def _best(self) -> int | None:
        """The number of the batch that validated best, or 0 for the start. A tie goes to the later one."""
        scores = [
            (metrics["validation_success"], metrics["validation_reward"], number)
            for number, metrics in enumerate(self._candidates)
            if "validation_success" in metrics
        ]
        return max(scores)[-1] if scores else None

    def _save(self) -> None:
        if self._unsaved:
            self._checkpoints.save(self._whole_state())
            self._unsaved = 0
        if self._history and self._best() == len(self._history):
            self._checkpoints.save_best()

    def _whole_state(self) -> dict[str, Any]:
        validated = {"at_start": self._at_start, "validated_on": self._validated_on}
        return {**self._state(), "results": self._collected, "history": self._history, **validated}

    def _take_up(self, record: dict[str, Any]) -> None:
        self._take_up_weights(record)
        self._history = record["state"]["history"]
        self._at_start = record["state"].get("at_start", {"episodes": 0})
        self._validated_on = record["state"].get("validated_on", self._validation_digest)

    def _take_up_weights(self, record: dict[str, Any]) -> None:
        self._checkpoints.restore(record)
        self._collected = record["state"].get("results", {})
        self._restore(record["state"])

    def _show(self, metrics: Metrics, episodes: int) -> None:
        console.print(f"{self._name} {metrics['episodes']}/{episodes} episodes: {summary(metrics)}")

    def _call_back(self, metrics: Metrics, batch: Sequence[Episode]) -> bool:
        """Whether to go on."""

        def call() -> bool:
            answers = [callback(dict(metrics), batch) for callback in self._callbacks]
            return all(answer for answer in answers if answer is not None)

        return distributed.from_main(call, self.learner.policy.model.shards)  # One may save the model.


def standardized(numbers: Tensor) -> Tensor:
    return (numbers - numbers.mean()) / (numbers.std(correction=0) + 1e-8)


def _by_call(episode: Episode, by_token: Tensor) -> list[float | None]:
    lengths = [call.token_count for call in episode.calls]
    return [part.double().mean().item() if len(part) else None for part in by_token.split(lengths)]


def _allowed_gap(policy: LocalPolicy, episodes: Sequence[Episode]) -> float:
    """Between the trainer's log-probabilities and the sampler's."""
    if any(episode.origin.policy_version != policy.model.version for episode in episodes):
        return math.inf
    return _EXACT if policy.server is None and policy.model.network.dtype == torch.float32 else _ROUGH
