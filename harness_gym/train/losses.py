"""What a loss is given, the bundled losses, and the terms that PPO and GRPO add to any loss."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, Literal, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from harness_gym.episodes import Episode
from harness_gym.errors import UsageError, unknown

Loss: TypeAlias = Callable[["LossInputs"], Tensor]
MeanOver: TypeAlias = Literal["tokens", "episodes"]
F = TypeVar("F", bound=Callable[..., Tensor])

OPTIONS = "clip", "clip_high", "max_importance", "mean_over"
"""The settings that a trainer hands to a loss's parameters of the same name."""

_ABSENT = cast(Tensor, None)
_TRAINERS_METRICS = (
    "episodes", "invalid", "refilled", "success", "reward", "reward_std", "calls", "sampled_tokens",
    "cut_off", "staleness", "policy_loss", "value_loss", "learning_rate", "kl", "reference_kl", "entropy",
    "logprob_gap", "explained_variance", "tied_groups", "play_seconds", "update_seconds",
    "validation_success", "validation_reward", "validation_invalid", "oldest",
    "start_validation_success", "start_validation_reward", "start_validation_invalid",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """What a loss is computed from: flat tensors with a number for each sampled token of a step's episodes.

    The tokens are in the order of the episodes and their calls. The tensors are on the CPU wherever the model
    is, so a loss never has to move anything. One that was not asked for or not given is `None`.

    Attributes:
        logprobs: The token's log-probability under the model as it is now. This has the gradient.
        sampled_logprobs: Its log-probability as the sampler reported it.
        old_logprobs: In PPO and GRPO, its log-probability before the batch's first step. In a loop of your
            own it is `sampled_logprobs`, unless you pass others.
        advantages: How much better than expected the token turned out.
        reference_logprobs: Its log-probability under a reference model. PPO and GRPO give the model that the
            run started from, if `kl_coef` is set or `loss_needs` lists this.
        entropy: The entropy of the whole distribution that the token was drawn from, with a gradient. PPO
            and GRPO give it if `entropy_coef` is set or `loss_needs` lists it.
        episode: The token's episode, as an index into `episodes`.
        call: The token's model call, as an index into that episode's `calls`.
        episodes: The episodes of this step.
        metrics: What `record` has noted.
    """

    logprobs: Tensor
    sampled_logprobs: Tensor
    episode: Tensor
    call: Tensor
    old_logprobs: Tensor = _ABSENT
    advantages: Tensor = _ABSENT
    reference_logprobs: Tensor = _ABSENT
    entropy: Tensor = _ABSENT
    episodes: Sequence[Episode] = ()
    metrics: dict[str, float] = field(default_factory=dict)

    def mean(self, terms: Tensor, over: MeanOver = "tokens") -> Tensor:
        """Average a term for each token. Over "episodes", a long episode weighs no more than a short one."""
        if over not in ("tokens", "episodes"):
            raise unknown("mean", over, ["tokens", "episodes"])
        if over == "tokens":
            return terms.mean()
        lengths = self.episode.bincount()
        return (terms / lengths[self.episode]).sum() / lengths.count_nonzero()

    def episode_mean(self, terms: Tensor) -> Tensor:
        """For each token, the mean of the terms of its episode."""
        lengths = self.episode.bincount()
        return (terms.new_zeros(len(lengths)).index_add(0, self.episode, terms) / lengths.clamp(1))[
            self.episode
        ]

    def importance(self, limit: float = 2.0) -> Tensor:
        """`p_old / p_sampled`, at most `limit`. It corrects for stale episodes and a server's rounding."""
        return (self.old_logprobs - self.sampled_logprobs).exp().clamp(max=limit)

    def record(self, **values: Tensor | float) -> None:
        """Add the mean of each value to the step's metrics."""
        for name, value in values.items():
            self.metrics[name] = torch.as_tensor(value).detach().double().mean().item()


def per_token(loss: F) -> F:
    """Mark a loss as a sum of terms that each depend on one token's `logprobs` and `entropy` alone.

    A step that needs several passes then saves a forward pass. The loss is called once for each pass, with
    stand-ins for the log-probabilities of the other passes, and once more at the end, so keep it cheap. A
    wrong mark is found out before the step is taken, and raises an error.
    """

    @wraps(loss)
    def marked(*arguments: Any, **options: Any) -> Tensor:
        return loss(*arguments, **options)

    vars(marked)["is_per_token"] = True
    return cast(F, marked)


def is_per_token(loss: Any) -> bool:
    return bool(getattr(getattr(loss, "func", loss), "is_per_token", False))  # `func` is a partial's.


@per_token
def cross_entropy(inputs: LossInputs, mean_over: MeanOver = "tokens") -> Tensor:
    """SFT's loss: make every token more likely."""
    return inputs.mean(-inputs.logprobs, mean_over)


@per_token
def clipped(
    inputs: LossInputs,
    clip: float = 0.2,
    clip_high: float | None = None,
    max_importance: float = 2.0,
    mean_over: MeanOver = "tokens",
) -> Tensor:
    """PPO's loss: nothing is gained by moving a token's ratio below `1 - clip` or above `1 + clip_high`."""
    ratio = (inputs.logprobs - inputs.old_logprobs).exp()
    bounded = ratio.clamp(1 - clip, 1 + (clip_high or clip))
    gain = torch.minimum(ratio * inputs.advantages, bounded * inputs.advantages)
    inputs.record(clipped=gain < ratio * inputs.advantages)
    return inputs.mean(-inputs.importance(max_importance) * gain, mean_over)


@per_token
def cispo(
    inputs: LossInputs,
    clip: float = 1.0,
    clip_high: float = 3.0,
    max_importance: float = 2.0,
    mean_over: MeanOver = "tokens",
) -> Tensor:
    """CISPO (arXiv 2506.13585): the clipped ratio is only a weight, so every token keeps its gradient."""
    ratio = (inputs.logprobs.detach() - inputs.old_logprobs).exp()
    weight = ratio.clamp(1 - clip, 1 + clip_high)
    inputs.record(clipped=weight != ratio)
    gain = weight * inputs.advantages * inputs.logprobs
    return inputs.mean(-inputs.importance(max_importance) * gain, mean_over)


def gspo(
    inputs: LossInputs,
    clip: float = 3e-4,
    clip_high: float = 4e-4,
    max_importance: float = 2.0,
    mean_over: MeanOver = "episodes",
) -> Tensor:
    """GSPO (arXiv 2507.18071): an episode has one ratio, the geometric mean of its tokens', to clip."""
    of_episode = inputs.episode_mean(inputs.logprobs.detach() - inputs.old_logprobs)
    # The value is the episode's and the gradient the token's, so advantages may differ within an episode.
    ratio = (of_episode + inputs.logprobs - inputs.logprobs.detach()).exp()
    bounded = ratio.clamp(1 - clip, 1 + clip_high)
    gain = torch.minimum(ratio * inputs.advantages, bounded * inputs.advantages)
    inputs.record(clipped=gain < ratio * inputs.advantages)
    return inputs.mean(-inputs.importance(max_importance) * gain, mean_over)


POLICY_LOSSES: dict[str, Callable[..., Tensor]] = {"clipped": clipped, "cispo": cispo, "gspo": gspo}
LOSSES = {"cross_entropy": cross_entropy, **POLICY_LOSSES}


def objective(
    loss: Loss, kl_coef: float, entropy_coef: float, max_importance: float, is_one_step: bool = False
) -> Loss:
    """The loss with the KL and entropy terms, which are averaged as it is.

    An update that `is_one_step` starts from the old policy, so that needs no pass of its own.
    """
    over = options_of(loss).get("mean_over", "tokens")

    def whole(inputs: LossInputs) -> Tensor:
        logprobs = inputs.logprobs
        if is_one_step:
            inputs = replace(inputs, old_logprobs=logprobs.detach())
        value = value_of(loss, inputs, _TRAINERS_METRICS)
        inputs.record(
            kl=_approximate_kl(inputs.old_logprobs, logprobs),
            entropy=-inputs.sampled_logprobs,
            logprob_gap=(logprobs - inputs.sampled_logprobs).abs(),
        )
        if kl_coef:
            # Without the ratio the value would be right, but the gradient that of the opposite KL.
            kl = (logprobs - inputs.old_logprobs).exp() * _approximate_kl(logprobs, inputs.reference_logprobs)
            inputs.record(reference_kl=kl)
            value = value + kl_coef * inputs.mean(inputs.importance(max_importance) * kl, over)
        if entropy_coef:
            value = value - entropy_coef * inputs.mean(inputs.entropy, over)
        return value

    return per_token(whole) if is_per_token(loss) else whole


def options_of(loss: Loss) -> dict[str, Any]:
    """The settings that a loss runs with, whether they were bound to it or are its own defaults."""
    parameters = inspect.signature(loss).parameters
    return {name: parameters[name].default for name in OPTIONS if name in parameters}


def value_of(loss: Loss, inputs: LossInputs, taken: Collection[str]) -> Tensor:
    """A user's loss as one number. It may not record the metrics whose names are `taken`."""
    try:
        value = loss(inputs)
    except (TypeError, AttributeError) as error:
        absent = [
            name for name in ("advantages", "reference_logprobs", "entropy") if getattr(inputs, name) is None
        ]
        if "NoneType" not in str(error) or not absent:
            raise
        raise UsageError(
            f"The loss failed: {error}. These inputs are None: {', '.join(absent)}. Pass the one that it "
            "needs to Learner.step, or list it in the setting loss_needs of PPO or GRPO."
        ) from error
    if not isinstance(value, Tensor) or (value.numel() != 1 and value.shape != inputs.logprobs.shape):
        found = f"the shape {[*value.shape]}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise UsageError(f"A loss must return a tensor of one number, or of one for each token, not {found}.")
    for name in inputs.metrics.keys() & taken:
        raise UsageError(
            f"The loss records {name!r}, which is one of the trainer's metrics. Choose another name."
        )
    return value.mean()


def _approximate_kl(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """For tokens sampled with `logprobs`, an unbiased estimate of KL(that, other) that is never negative."""
    log_ratio = other_logprobs - logprobs
    return log_ratio.expm1() - log_ratio
