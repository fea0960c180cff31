"""Proximal policy optimisation, with its critic. An action is a sampled token, and a call is a turn."""

import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import torch
from torch import Tensor

from harness_gym import distributed
from harness_gym.console import plain, progress
from harness_gym.episodes.episode import Episode
from harness_gym.errors import HarnessGymError, UsageError, unknown
from harness_gym.policy.local import count_tokens
from harness_gym.policy.model.files import load_model, present_base
from harness_gym.policy.model.model import Model
from harness_gym.policy.sampling.sampler import Sampler
from harness_gym.train.checkpoints import read_checkpoint
from harness_gym.train.learner import Learner
from harness_gym.train.metrics import Metrics, averaged
from harness_gym.train.on_policy import OnPolicyTrainer, standardized
from harness_gym.train.settings import PPOSettings
from harness_gym.train.trainable_model import TrainableModel
from harness_gym.train.value_head import States, ValueHead

_HEAD_RATE, _ADAPTER_RATE, _MODEL_RATE = 2.0, 1e-4, 1e-5
_BASE = re.compile(r"(?<= weights on ).+?(?=( with freeze_prompt)?$)")  # In what `_kind` gives.


def gae(
    episodes: Sequence[Episode],
    values: Sequence[Tensor],
    gamma: float = 1.0,
    gae_lambda: float = 1.0,
    normalize_advantages: bool = True,
) -> list[Tensor]:
    """Generalised advantage estimation, given for each episode the critic's value before each sampled token.

    `gamma` and `gae_lambda` apply only on the way into a main turn, so a long reply is not discounted for its
    length. Within a turn the errors then telescope, and all its tokens have the same return.
    A compaction or subagent call is never bootstrapped from: its prompt need not show what the call before
    it did, as with two subagents side by side. The next main turn is the first that is sure to.
    """
    advantages = []
    for episode, value in zip(episodes, values, strict=True):
        advantage, following, end = torch.zeros_like(value), 0.0, len(value)
        for call in reversed(episode.calls if episode.valid else ()):
            following += call.reward
            if call.reply.tokens:  # A call that overflowed has none, so its reward goes to the turn before.
                start = end - call.token_count
                advantage[start:end], end = following - value[start:end], start
                if call.kind == "main":
                    following = gamma * float(value[start] + gae_lambda * advantage[start])
        advantages.append(advantage)
    # Where rewards tie, all that is left is the critic's error, which must not be magnified.
    if normalize_advantages and len({episode.reward for episode in episodes}) > 1:
        return list(standardized(torch.cat(advantages)).split([len(each) for each in advantages]))
    return advantages


class PPO(OnPolicyTrainer[PPOSettings]):
    """Plays each task of a batch once, and favours the tokens that did better than a critic expected.

    Args:
        policy: A local policy, which is trained in place.
        pool: What `gym.make_vec` or `gym.make` gave. Its tasks are the ones trained on.
        out: A folder for checkpoints, metrics and the model. If it holds a checkpoint, the run resumes.
        seed: For the choice of tasks, sampling and minibatches.
        validation: Tasks that choose the best model.
        callbacks: Functions that get each batch's metrics and episodes. Returning False ends `learn`.
        **settings: Such as `learning_rate`, `critic`, `loss`, `advantages` and `curriculum`. The guide to
            training lists them all.

    Attributes:
        learner: The `Learner` that takes the policy's steps.
    """

    _name = "PPO"
    _settings_type = PPOSettings
    _bundled_advantages: ClassVar = {"gae": gae}

    def _start(self) -> None:
        settings = self._settings
        self._critic = Critic(self.learner, settings, self._seed)
        super()._start()
        if not self._history and settings.critic_from is not None:
            self._restore(read_checkpoint(settings.critic_from, "ppo")["state"])

    def _update(self, episodes: Sequence[Episode]) -> Metrics:
        settings, critic = self._settings, self._critic
        trains_policy = self._updates >= settings.critic_warmup
        if not self._updates and settings.critic_from is None:  # So that the first update has a baseline.
            critic.head.bias.fill_(fmean(episode.reward for episode in episodes))
        with progress("PPO values", 1):
            values, old_logprobs, states = critic.evaluate(episodes, trains_policy)

        errors = gae(episodes, values, settings.gamma, settings.gae_lambda, normalize_advantages=False)
        returns = [value + error for value, error in zip(values, errors, strict=True)]
        critic.aim(episodes, states, returns, errors)
        del states  # The steps need its memory.
        if trains_policy:
            offered = {"values": values, "gamma": settings.gamma, "gae_lambda": settings.gae_lambda}
            wanted = offered.keys() & inspect.signature(self._advantages).parameters
            advantages = self._advantages_of(episodes, **{name: offered[name] for name in wanted})
            metrics = self._improve_policy(episodes, advantages, old_logprobs, critic.step)
        else:
            metrics = critic.warm_up(self._minibatches(episodes))

        if (variance := torch.cat(returns).var(correction=0).item()) > 1e-10:
            metrics["explained_variance"] = 1 - torch.cat(errors).var(correction=0).item() / variance
        return metrics

    def _state(self) -> dict[str, Any]:
        return {"critic": self._critic.state()}

    def _restore(self, state: dict[str, Any]) -> None:
        self._critic.restore(state["critic"])


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """Nothing is gained by moving a value further than `clip` from what it was before the update."""
    error = (values - returns).square()
    if clip is not None:
        clipped = values.clamp(old_values - clip, old_values + clip)
        error = torch.maximum(error, (clipped - returns).square())
    return 0.5 * error


class Critic:
    """A linear head on the last hidden states of `body`, or else of the policy, which it only reads."""

    def __init__(self, learner: Learner, settings: PPOSettings, seed: int) -> None:
        self._policy, self._clip = learner.policy, settings.value_clip
        self.body = None if settings.critic == "head" else _body(learner, settings, seed)
        self._source = self.body or learner.trainable
        width = self._source.model.network.get_output_embeddings().weight.shape[1]
        self.head = ValueHead(*(torch.zeros(size, device=self._source.device) for size in (width, width, ())))
        self._rate = _HEAD_RATE if self.body else settings.critic_learning_rate or _HEAD_RATE

    @torch.no_grad()
    def evaluate(self, episodes: Sequence[Episode], with_logprobs: bool) -> tuple[Any, Any, States]:
        """Each token's value, and its log-probability if that is wanted and the same pass can give it."""
        calls = [tokens for each in self._policy.sampled_tokens(episodes) for tokens in each.values()]
        share, lengths = self._source.share(calls), [count_tokens(episode) for episode in episodes]
        if not share.is_split:
            raise UsageError("Every process must update PPO on the same episodes. Use learner.rollout.")
        states = States([len(call.sampled) for call in calls], len(self.head.token), self._source.device)
        values, logprobs = torch.zeros(2, sum(lengths))

        def read(indices: Tensor, hidden: Tensor) -> None:
            values[indices] = self.head.of_tokens(hidden)
            states.add(indices, hidden)

        if scores := with_logprobs and not self.body:
            for scored in self._source.score(calls, share.trees):
                read(scored.indices, scored.hidden)
                logprobs[scored.indices] = scored.logprobs.cpu()
        else:
            for indices, hidden in self._source.hidden(share.trees):
                read(indices, hidden)
        states.join(share.whole)
        whole = share.whole(values) + self.head.of_calls(states)
        return whole.split(lengths), share.whole(logprobs).split(lengths) if scores else None, states

    def aim(
        self, episodes: Sequence[Episode], states: States, returns: Sequence[Tensor], errors: Sequence[Tensor]
    ) -> None:
        """Fit the head, which the first step takes up. The steps' minibatches are indices into these."""
        # An episode's tokens share one outcome, so it is episodes that count as evidence.
        weight = self._rate * len(episodes)
        self._fitted = self.head.fitted(states, torch.cat(list(errors)), weight, self._clip)
        self._of_calls = self._fitted.of_calls(states).split([len(each) for each in errors])
        self._episodes, self._returns, self._errors = episodes, returns, errors

    def step(self, minibatch: Sequence[int], metrics: Metrics) -> None:
        """Adds `value_loss` to the metrics. If anything goes wrong, the weights stay as they were."""
        errors, returns, of_calls = (
            torch.cat([each[i] for i in minibatch]) for each in (self._errors, self._returns, self._of_calls)
        )
        if self.body:
            with self.body.accumulating():
                loss = self._backward(minibatch, returns - errors, returns, of_calls)
                metrics["value_loss"] = _finite(loss)
                self.body.finish_gradient()
                self.body.step()
        else:
            metrics["value_loss"] = _finite(0.5 * errors.square().mean())
        self.head = self._fitted

    def warm_up(self, minibatches: Sequence[Sequence[int]]) -> Metrics:
        steps: list[Metrics] = [{} for _ in minibatches]
        with progress("PPO critic", len(minibatches)) as advance:
            for minibatch, metrics in zip(minibatches, steps, strict=True):
                self.step(minibatch, metrics)
                advance(1)
        return averaged(steps)

    def state(self) -> dict[str, Any]:
        return {
            "kind": self._kind(),
            "head": self.head._asdict(),
            "body": self.body.state() if self.body else None,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """The learning rates stay those of the settings."""
        kind = _BASE.sub(lambda base: present_base(base[0], "The stored critic"), state["kind"])
        if kind != self._kind():
            raise UsageError(
                f"The stored critic is {plain(kind)}, but this one is {self._kind()}. "
                "Set critic and load the policy as that run did, or start a new critic in another out."
            )
        head = {name: part.to(self._source.device, copy=True) for name, part in state["head"].items()}
        if "weight" in head:  # Version 2 had a token's part alone, on another scale.
            weight = head.pop("weight")
            head |= {"token": weight / len(weight) ** 0.5, "call": torch.zeros_like(weight)}
        self.head = ValueHead(**head)
        if self.body:
            self.body.restore(state["body"])

    def _backward(self, minibatch: Sequence[int], old: Tensor, returns: Tensor, of_calls: Tensor) -> Tensor:
        """The body learns what the head has left, through each token's own part. Returns the loss."""
        sampled = self._policy.sampled_tokens([self._episodes[i] for i in minibatch])
        share = self._source.share([tokens for each in sampled for tokens in each.values()])
        total = torch.zeros(())
        for at, hidden in self._source.hidden(share.trees):
            values = self._fitted.of_tokens(hidden) + of_calls[at]
            (loss := value_loss(values, old[at], returns[at], self._clip).sum() / len(returns)).backward()
            total += loss.detach()
        return distributed.total(total)

    def _kind(self) -> str:
        if self.body is None:
            return f"a head of width {len(self.head.token)}"
        model, count = self.body.model, sum(weight.numel() for weight in self.body.weights.values())
        if model.adapter is None:
            return f"a {model.network.config.model_type} model of {count} weights"
        frozen = " with freeze_prompt" if model.invocation else ""
        return f"an adapter of {count} weights on {model.network.name_or_path}{frozen}"


def _finite(value_loss: Tensor) -> float:
    if not math.isfinite(loss := value_loss.item()):
        raise HarnessGymError(
            f"The value loss is {loss}, not finite, so the step was not taken. Check the size of the "
            "rewards, or lower critic_learning_rate."
        )
    return loss


def _body(learner: Learner, settings: PPOSettings, seed: int) -> TrainableModel:
    policy, model, kind = learner.policy, learner.policy.model, settings.critic
    if kind == "adapter" and model.adapter is None:
        raise UsageError(
            "critic='adapter' shares the frozen weights under the policy's adapter, but this policy trains "
            "all its weights. Load it with lora=16, or pass critic='model'."
        )
    if kind in ("adapter", "model"):
        with policy.sampler.paused():
            own = model.twin() if kind == "adapter" else model.merged()
    else:
        own = _loaded(kind, model, seed)
    rate = settings.critic_learning_rate or (_ADAPTER_RATE if own.adapter else _MODEL_RATE)
    sampler = policy.sampler if kind == "adapter" else Sampler(own, seed)
    return TrainableModel(own, sampler, settings.model_copy(update={"learning_rate": rate}))


def _loaded(name: str, actor: Model, seed: int) -> Model:
    """A model that can read the actor's token ids."""
    if "/" not in name and not Path(name).expanduser().is_dir():
        raise unknown("critic", name, ["head", "adapter", "model", "a model's folder or owner/name"])
    dtype = str(actor.network.dtype).removeprefix("torch.")
    # It reads the actor's tokens, so it need not be a model whose own calls we can read.
    sees, variables = actor.vision is not None, {"tools": False}
    model = load_model(
        name,
        None,
        False,
        str(actor.device),
        dtype,
        seed,
        sees,
        chat_template_kwargs=variables,
        fsdp=actor.fsdp,
    )
    if model.format.tokenizer.get_vocab() != actor.format.tokenizer.get_vocab():
        problem = "has another tokenizer than the policy"
    elif model.context_window < actor.context_window:
        problem = f"holds {model.context_window} tokens of context, and the policy {actor.context_window}"
    elif actor.vision and model.network.config.model_type != actor.network.config.model_type:
        problem = "does not see images as the policy does"
    else:
        return replace(model, format=actor.format)
    raise UsageError(f"The critic {name} {problem}. Choose a model of its family, or pass critic='model'.")
