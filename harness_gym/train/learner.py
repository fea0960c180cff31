"""One step of the optimiser on any loss, and the loop over minibatches that every trainer uses."""

import math
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from harness_gym import distributed
from harness_gym.console import say_once
from harness_gym.episodes import Episode
from harness_gym.errors import HarnessGymError, UsageError, whole_number
from harness_gym.messages import Tokens
from harness_gym.policy.local import LocalPolicy, count_tokens
from harness_gym.pool import Env, Pool
from harness_gym.tasks import Task, TaskSource, load_tasks
from harness_gym.train.checkpoints import Checkpoints, check_storable, working_in
from harness_gym.train.collector import Plan, check_same_tasks, play_together, reseed, tasks_of
from harness_gym.train.groups import valid_ones
from harness_gym.train.losses import LOSSES, POLICY_LOSSES, Loss, LossInputs, is_per_token, value_of
from harness_gym.train.metrics import Metrics
from harness_gym.train.settings import LearnerSettings, function_for
from harness_gym.train.trainable_model import TrainableModel, wants_fsdp

ByEpisode: TypeAlias = Sequence[Any] | np.ndarray | Tensor
"""For each episode, one number, or an array with a number for each of its sampled tokens."""


class Learner:
    """Takes optimiser steps on a loss of your own. SFT, PPO and GRPO are written on it.

    It trains the policy in place, so the next rollout samples from the new weights. Shared prefixes are
    computed once, and a step is cut into as many passes as memory needs. Under `torchrun`, every process
    must make the same calls of it.

    Args:
        policy: A local policy, from `hg.load_policy`.
        out: The folder that `save` writes to. If it holds a checkpoint, the policy and the optimiser take it
            up, and `saved` holds what was saved with it.
        **settings: `learning_rate`, `weight_decay`, `max_grad_norm`, `token_budget`, `gradient_checkpointing`
            and `fsdp`, with the defaults of PPO.

    Attributes:
        policy: The policy that is trained.
        optimizer: The `torch.optim.AdamW` that changes its weights.
        saved: The values that were given to the latest `save`, in this program or an earlier one.
    """

    def __init__(
        self, policy: LocalPolicy, *, out: str | os.PathLike[str] | None = None, **settings: Any
    ) -> None:
        if not isinstance(policy, LocalPolicy):
            raise UsageError(
                f"Only a local model can be trained, not {policy!r}. Use load_policy(model, lora=16)."
            )
        self.policy = policy
        checked = LearnerSettings.checked(settings)
        if policy.server and wants_fsdp(checked) and not policy.model.fsdp and distributed.is_main():
            say_once("Note: each process holds the whole model too. To spare that, load it with fsdp=True.")
        with policy.computing():
            self.trainable = TrainableModel(policy.model, policy.sampler, checked)
            self.trainable.check_head()
        self.optimizer = self.trainable.optimizer
        self.saved: dict[str, Any] = {}
        self._rollouts = Counter[int]()
        self._checkpoints = Checkpoints(out, "learner", policy, self.trainable)
        if record := self._checkpoints.load():
            self._checkpoints.restore(record)
            self.saved = record["state"]

    @property
    def learning_rate(self) -> float:
        """The rate of the next step. Set it to follow a schedule."""
        return float(self.optimizer.param_groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if not 0 <= rate < math.inf:
            raise UsageError(f"learning_rate must be a number, 0 or more, not {rate!r}.")
        self.optimizer.param_groups[0]["lr"] = float(rate)

    def rollout(
        self, pool: Env | Pool, *, tasks: TaskSource | None = None, samples: int = 1, seed: int | None = None
    ) -> list[Episode]:
        """Play every task `samples` times, as `hg.rollout` does, and return the valid episodes.

        Each process plays a share of the tasks, and gets all the episodes. A server that samples for the
        policy is first given the latest weights.

        Args:
            tasks: By default, those of the pool. A task that is listed twice is played twice as often.
            seed: Decides each task's `reset` and what is sampled. By default every rollout has another, which
                follows from the number of steps taken, so a resumed loop goes on alike.
        """
        is_list = isinstance(tasks, Sequence) and tasks and all(isinstance(task, Task) for task in tasks)
        chosen: Any = tasks if is_list else tasks_of(pool) if tasks is None else load_tasks(tasks)
        check_same_tasks(chosen)
        self._rollouts[version := self.policy.version] += 1
        seed = zlib.crc32(ascii((version, self._rollouts[version])).encode()) if seed is None else seed
        plan = Plan(chosen, whole_number("samples", samples), whole_number("seed", seed, 0))
        reseed(self.policy, plan.seed)
        return valid_ones(play_together(pool, self.policy.publish(), plan))

    def step(
        self,
        episodes: Sequence[Episode],
        loss: Loss | str,
        *,
        advantages: ByEpisode | None = None,
        old_logprobs: ByEpisode | None = None,
        reference_logprobs: ByEpisode | None = None,
        entropy: bool = False,
    ) -> Metrics:
        """Take one step of the optimiser. If anything goes wrong, the weights stay as they were.

        The loss sees all the episodes at once, however they are split among passes and processes. Invalid
        episodes keep their index, but have no tokens. If the processes pass different episodes, each has a
        loss of its own, and the step follows the mean of those.

        Args:
            episodes: Played by a local policy, which records the tokens that it samples.
            loss: A function from `LossInputs` to one number, or the name of a bundled loss. If it returns a
                number for each token, their mean is used.
            advantages: For each episode a number, or an array with one for each sampled token.
            old_logprobs: An array for each episode, as `policy.logprobs` gives.
            reference_logprobs: The same, such as a teacher's.
            entropy: Whether the loss needs `inputs.entropy`, which takes longer to compute.

        Returns:
            `loss`, `grad_norm` (before clipping), and whatever the loss recorded.
        """
        given = {
            "advantages": advantages,
            "old_logprobs": old_logprobs,
            "reference_logprobs": reference_logprobs,
        }
        (metrics,) = self.steps(episodes, loss, None, entropy=entropy, **given)  # type: ignore[arg-type]
        return metrics

    def steps(
        self,
        episodes: Sequence[Episode],
        loss: Loss | str,
        minibatches: Iterable[Sequence[int]] | None,
        *,
        advantages: ByEpisode | None = None,
        old_logprobs: ByEpisode | None = None,
        reference_logprobs: ByEpisode | None = None,
        entropy: bool = False,
        before_step: Callable[[Sequence[int], Metrics], None] | None = None,
    ) -> Iterator[Metrics]:
        """Take a `step` on each minibatch as you iterate, and yield its metrics.

        Args:
            minibatches: Each is a list of indices into `episodes`. `None` makes one of them all.
            before_step: Gets the minibatch and its metrics, once the gradient is known to be finite. It can
                add metrics, or raise to prevent the step.
        """
        function, sampled = function_for("loss", loss, LOSSES), self.policy.sampled_tokens(episodes)
        if advantages is None and function in POLICY_LOSSES.values():
            raise UsageError(f"The loss {function.__name__!r} needs advantages. Pass one for each episode.")
        given = {
            "advantages": advantages,
            "old_logprobs": old_logprobs,
            "reference_logprobs": reference_logprobs,
        }
        columns = {name: by_token(name, each, episodes) for name, each in given.items() if each is not None}
        if advantages is not None and not all(call.temperature for each in sampled for call in each.values()):
            raise UsageError(
                "These episodes were played greedily, but a policy gradient needs samples. Play them with a "
                "temperature above 0."
            )
        for chosen in _checked_minibatches(minibatches, len(episodes)):
            if not (calls := [tokens for i in chosen for tokens in sampled[i].values()]):
                continue
            inputs = _inputs(chosen, episodes, sampled, columns)
            with self.policy.computing(), self.trainable.accumulating():
                self.policy.sampler.decoder.reset()  # It is about to go stale, and passes need its memory.
                metrics = self._backward(calls, inputs, function, entropy)
                metrics["grad_norm"] = self.trainable.finish_gradient()
                if before_step:
                    before_step(chosen, metrics)
                with self.policy.updating():
                    self.trainable.step()
                self.trainable.note_version()
            note_origins(self.policy, inputs.episodes)
            yield metrics

    def logprobs(self, episodes: Sequence[Episode], *, reference: bool = False) -> list[Tensor]:
        """As `policy.logprobs`, but as tensors, with this learner's settings, and shared among the processes.

        Args:
            reference: Use the weights as they were when this was first asked for. Checkpoints keep them.
        """
        if reference:
            with self.trainable.as_reference():
                return self.logprobs(episodes)
        calls = [tokens for each in self.policy.sampled_tokens(episodes) for tokens in each.values()]
        with self.policy.computing():
            flat = self.trainable.all_logprobs(calls)
        return list(flat.split([count_tokens(episode) for episode in episodes]))

    def save(self, **values: Any) -> None:
        """Write a checkpoint and `model/` to `out`. A later `Learner` there finds the `values` in `saved`.

        Args:
            **values: Numbers, text and tensors, or lists and dicts of them.
        """
        if self._checkpoints.folder is None:
            raise UsageError("This Learner has no folder to save in. Pass `out` to it, or use policy.save.")
        check_storable(values)
        with working_in(self._checkpoints.folder):
            self._checkpoints.save(values)
        self.saved = values

    def _backward(self, calls: Sequence[Tokens], inputs: LossInputs, loss: Loss, entropy: bool) -> Metrics:
        """The loss never meets the model's graph. Its slope at each token weights that token's backward pass.

        The slopes depend on all log-probabilities. A single pass knows them in time, and so does any pass if
        each token's slope depends on that token alone. Otherwise they take a pass of their own.
        """
        share = self.trainable.share(calls, labels=[episode.reward for episode in inputs.episodes])
        evaluate = partial(_evaluate, loss, inputs, entropy)
        seen, used = torch.zeros(2, 2, len(inputs.episode))  # Each has log-probabilities and entropies.
        exact = None
        if len(share.trees) > 1 and not is_per_token(loss):
            with torch.no_grad():
                for scored in self.trainable.score(calls, share.trees, entropy):
                    seen[:, scored.indices] = torch.stack([scored.logprobs, scored.entropy]).cpu()
            exact = evaluate(share.whole(seen))

        stand_ins = torch.stack([inputs.sampled_logprobs, torch.zeros_like(inputs.sampled_logprobs)])
        for scored in self.trainable.score(calls, share.trees, entropy):
            at, outputs = scored.indices, torch.stack([scored.logprobs, scored.entropy]).cpu()
            seen[:, at] = outputs.detach()
            if len(share.trees) == 1:
                exact = evaluate(share.whole(seen))
            used[:, at] = (exact or evaluate(stand_ins.index_copy(1, at, seen[:, at]))).slopes[:, at]
            outputs.backward(used[:, at] / (1 if share.is_split else distributed.count()))

        if exact is None:
            exact = evaluate(share.whole(seen))
            if (share.whole(used) - exact.slopes).norm() > 1e-4 * exact.slopes.norm():
                raise UsageError(
                    "The loss is marked per_token, but a token's gradient depends on other tokens, or on "
                    "chance. The step was not taken. Remove the mark."
                )
        return exact.metrics


def note_origins(policy: LocalPolicy, episodes: Iterable[Episode]) -> None:
    """The model's folder says in which harnesses it was trained, so that it can be served to them alike."""
    for origin in (episode.origin for episode in episodes):
        place = {"harness": origin.harness, "profile": origin.profile, "settings": dict(origin.settings)}
        if origin.harness and place not in policy.model.trained_in:
            policy.model.trained_in.append(place)


def by_token(name: str, values: ByEpisode, episodes: Sequence[Episode]) -> list[Tensor]:
    """For each episode, a tensor with a number for each of its sampled tokens."""
    rule = (
        f"{name} must hold, for each of the {len(episodes)} episodes, a number or one for each sampled token"
    )
    try:
        plain = (
            value.detach().float().cpu().numpy() if isinstance(value, Tensor) else value for value in values
        )
        tensors = [torch.tensor(np.array(value, np.float32)) for value in plain]
    except (TypeError, ValueError) as error:
        raise UsageError(f"{rule}: {error}.") from None
    if len(tensors) != len(episodes):
        raise UsageError(f"{rule}, but it has {len(tensors)} entries.")
    for episode, tensor in zip(episodes, tensors, strict=True):
        if tensor.shape not in ((), (count := count_tokens(episode),)):
            raise UsageError(f"{rule}. {episode!r} has {count} tokens, and got the shape {[*tensor.shape]}.")
        if count and not tensor.isfinite().all():
            raise UsageError(f"The {name} of {episode!r} are not finite. Is there a division by zero?")
    return [tensor.expand(count_tokens(episode)) for episode, tensor in zip(episodes, tensors, strict=True)]


def _checked_minibatches(minibatches: Any, count: int) -> Iterator[Sequence[int]]:
    given = [range(count)] if minibatches is None else minibatches
    for chosen in given if isinstance(given, Iterable) else [given]:
        if not isinstance(chosen, Iterable) or not all(i in range(count) for i in chosen):
            raise UsageError(
                f"A minibatch is a list of indices below {count}, as in [[0, 1], [2, 3]], not {chosen!r}."
            )
        yield [int(i) for i in chosen]


def _inputs(
    chosen: Sequence[int],
    episodes: Sequence[Episode],
    sampled: Sequence[Mapping[int, Tokens]],
    columns: Mapping[str, Sequence[Tensor]],
) -> LossInputs:
    """Of one minibatch. Until the model has run, the sampler's log-probabilities stand in for its own."""
    calls = [(number, *call) for number, i in enumerate(chosen) for call in sampled[i].items()]
    numbers, places, tokens = zip(*calls, strict=True)
    lengths = torch.tensor([len(each.sampled) for each in tokens])
    logprobs = torch.tensor(np.concatenate([each.logprobs for each in tokens]), dtype=torch.float32)
    flat: dict[str, Any] = {name: torch.cat([each[i] for i in chosen]) for name, each in columns.items()}
    flat.setdefault("old_logprobs", logprobs)
    return LossInputs(
        logprobs=logprobs,
        sampled_logprobs=logprobs,
        episode=torch.tensor(numbers).repeat_interleave(lengths),
        call=torch.tensor(places).repeat_interleave(lengths),
        episodes=[episodes[i] for i in chosen],
        **flat,
    )


class _Evaluated(NamedTuple):
    slopes: Tensor
    metrics: Metrics


def _evaluate(loss: Loss, inputs: LossInputs, entropy: bool, outputs: Tensor) -> _Evaluated:
    """`outputs` and the slopes have two rows: log-probabilities and entropies."""
    leaf = outputs.clone().requires_grad_()
    inputs = replace(inputs, logprobs=leaf[0], entropy=leaf[1] if entropy else inputs.entropy, metrics={})
    value = value_of(loss, inputs, taken=("loss", "grad_norm"))
    (slopes,) = torch.autograd.grad(value, leaf, allow_unused=True) if value.requires_grad else (None,)
    if slopes is None:
        raise UsageError("The loss has no gradient. Compute it from inputs.logprobs, without detaching them.")
    if not math.isfinite(number := value.item()):
        raise HarnessGymError(
            f"The loss is {number}, not finite, so the step was not taken. Check the size of the rewards, or "
            "lower learning_rate."
        )
    return _Evaluated(slopes, {**inputs.metrics, "loss": number})
