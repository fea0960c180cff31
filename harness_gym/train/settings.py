"""The trainers' settings, which are the same as keyword arguments and in a config file."""

import inspect
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import PydanticCustomError

from harness_gym.console import plain
from harness_gym.errors import UsageError, unknown
from harness_gym.importing import imported

Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Megabytes = Annotated[float, Field(ge=0)]

EPISODES_MB = 1000


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: object) -> object:
    return list(value) if isinstance(value, list | tuple) else [value]


def _name_or_function(value: object) -> object:
    if not (callable(value) or isinstance(value, str)):
        raise PydanticCustomError("function", "should be a name, an import path or a function")
    return value


def _name_of(value: Any) -> str:
    named = getattr(value, "func", value)  # A partial's.
    return value if isinstance(value, str) else getattr(named, "__qualname__", type(named).__qualname__)


Function = Annotated[
    str | Callable[..., Any],
    PlainValidator(_name_or_function),
    PlainSerializer(_name_of, when_used="json"),
]


def function_for(
    kind: str, given: str | Callable[..., Any], bundled: Mapping[str, Callable[..., Any]]
) -> Callable[..., Any]:
    """A function as it is, a bundled one by its name, or one of the user's by its import path."""
    if isinstance(given, str) and ":" not in given and given not in bundled:
        raise UsageError(
            f"{unknown(kind, given, bundled)} For your own, pass a function, 'path/to/file.py:name' or "
            "'package.module:name'."
        )
    function = bundled.get(given) or imported(given, kind) if isinstance(given, str) else given
    if not callable(function):
        raise UsageError(f"The {kind} must be a function or a name, not {reprlib.repr(function)}.")
    return function


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            # A mistyped key explains a missing one, so it goes first.
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        *tables, key = cls._names(problem["loc"])
        name = plain(".".join([*tables, key]))
        if problem["type"] == "extra_forbidden":
            raise unknown("setting", name, [".".join([*tables, known]) for known in cls._keys(tables)])
        if problem["type"] == "missing":
            raise UsageError(f"The setting {name!r} is missing.")
        rule = (
            "should be a table" if problem["type"] == "model_type" else problem["msg"].removeprefix("Input ")
        )
        raise UsageError(f"The setting {name!r} is {reprlib.repr(problem['input'])}: {rule}.")

    def only(self, kind: type["Settings"]) -> dict[str, Any]:
        """Those that `kind` has too. What was not set stays so, unless its default is another there."""
        fields = kind.model_fields
        return {
            name: value
            for name, value in self
            if name in fields and (name in self.model_fields_set or value != fields[name].default)
        }

    def bound(self, kind: str, bundled: Mapping[str, Callable[..., Any]], *options: str) -> partial[Any]:
        """The function that the setting `kind` names, with those `options` that were set as its keywords."""
        function = function_for(kind, getattr(self, kind), bundled)
        chosen = {name: value for name, value in self if name in {*options} & self.model_fields_set}
        for name, value in chosen.items():
            try:
                inspect.signature(function).bind_partial(**{name: value})
            except TypeError:
                raise UsageError(
                    f"The setting {name!r} would have no effect, since {_name_of(function)} has no such "
                    "parameter. Drop the setting, or add the parameter."
                ) from None
        return partial(function, **{name: value for name, value in chosen.items() if value is not None})

    @classmethod
    def _names(cls, location: Sequence[int | str]) -> list[str]:
        """Down to the key. Anything deeper names a member of a union, or a place in a list."""
        name, *deeper = map(str, location)
        kind: Any = cls.model_fields[name].annotation if name in cls.model_fields else None
        table = (get_args(kind) or [kind])[0]
        return [name, *(table._names(deeper) if deeper and hasattr(table, "_names") else [])]

    @classmethod
    def _keys(cls, tables: list[str]) -> list[str]:
        if not tables:
            return list(cls.model_fields)
        kind: Any = cls.model_fields[tables[0]].annotation
        return list((get_args(kind) or [kind])[0]._keys(tables[1:]))


class LearnerSettings(Settings):
    """The settings of the optimiser, and of how a step is computed.

    Attributes:
        learning_rate: The rate of AdamW. For an adapter it is by default 5e-4 in SFT and 2e-5 otherwise. For
            all weights it is 1e-5 in SFT and 1e-6 otherwise.
        max_grad_norm: A larger gradient is scaled down to this norm.
        weight_decay: AdamW's weight decay.
        token_budget: The most tokens in one pass through the model. By default it follows the free memory.
        gradient_checkpointing: Whether each layer is computed twice, to save memory. By default it is on for
            a pass that would take most of the free memory.
        fsdp: Whether the weights, gradients and optimiser are sharded among the processes.
    """

    adapter_rate: ClassVar[float] = 2e-5
    all_weights_rate: ClassVar[float] = 1e-6

    learning_rate: Positive | None = None
    max_grad_norm: Positive = 1.0
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    token_budget: Count | None = None
    gradient_checkpointing: bool | None = None
    fsdp: bool = False

    def rate_for(self, *, adapter: bool) -> float:
        return self.learning_rate or (self.adapter_rate if adapter else self.all_weights_rate)


class TrainerSettings(LearnerSettings):
    """What SFT, PPO and GRPO all take.

    Attributes:
        minibatch_size: Episodes in each optimiser step.
        mean_over: Whether the loss is a mean over "tokens" or over "episodes". By default, as the loss has
            it.
        log_to: "tensorboard", "wandb", or a list of both.
    """

    minibatch_size: Count = 4
    mean_over: Literal["tokens", "episodes"] | None = None
    log_to: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_as_list)] = Field(default=[])


class SFTSettings(TrainerSettings):
    """The settings of SFT.

    Attributes:
        loss: A bundled loss's name, or the import path of your own. In Python it may be a function.
    """

    adapter_rate: ClassVar[float] = 5e-4
    all_weights_rate: ClassVar[float] = 1e-5

    loss: Function = "cross_entropy"


class OnPolicySettings(TrainerSettings):
    """What PPO and GRPO both take. In Python, a function can stand wherever an import path can.

    Attributes:
        batch_size: Episodes that are played between updates, by all processes together.
        max_staleness: Above 0, the envs play on while the trainer learns. An episode is then trained on
            within this many updates of its start.
        validate_every: Batches between validations.
        checkpoint_every: Batches between checkpoints. A best batch and the last one are always saved.
        episodes_mb: How many megabytes of episodes are kept in `out`. Past that, a fair sample of every batch
            is. With 0, none are written.
        curriculum: How tasks are chosen: "round_robin", "recent_success", or the import path of a function.
        loss: "clipped", "cispo", "gspo", or the import path of a function.
        loss_needs: Costly inputs that your own loss reads: "entropy", "reference_logprobs" or a list of both.
        epochs: How often an update goes through its batch.
        clip: How far a probability ratio may fall below 1. The default here is that of "clipped", and other
            losses have their own.
        clip_high: How far it may rise above 1. By default, as the loss has it.
        kl_coef: The weight of the KL divergence from the starting model. Above 0, it costs a forward pass.
        entropy_coef: The weight of the entropy bonus.
        max_importance: The cap on the weight that corrects for stale episodes.
        normalize_advantages: Whether the bundled advantages are divided by their standard deviation.
    """

    batch_size: Count = 32
    minibatch_size: Count = 16
    max_staleness: Annotated[int, Field(ge=0)] = 0
    validate_every: Count = 10
    checkpoint_every: Count = 1
    episodes_mb: Megabytes = EPISODES_MB
    curriculum: Function = "round_robin"
    loss: Function = "clipped"
    loss_needs: Annotated[list[Literal["entropy", "reference_logprobs"]], BeforeValidator(_as_list)] = Field(
        default=[]
    )
    epochs: Count = 1
    clip: Positive = 0.2
    clip_high: Positive | None = None
    kl_coef: Annotated[float, Field(ge=0)] = 0.0
    entropy_coef: Annotated[float, Field(ge=0)] = 0.0
    max_importance: Annotated[float, Field(ge=1)] = 2.0
    normalize_advantages: bool = True

    @property
    def samples(self) -> int:
        """How many episodes a chosen task gets."""
        return 1

    @property
    def refills(self) -> int:
        return 0


class PPOSettings(OnPolicySettings):
    """The settings of PPO.

    Attributes:
        advantages: "gae", or the import path of a function.
        critic: "head", "adapter", "model", or the name or folder of a model.
        critic_from: Another run's folder, whose critic this one starts from.
        critic_learning_rate: The critic's rate. Its meaning and default depend on the kind of critic.
        critic_warmup: On this many batches at the start, only the critic is trained.
        value_clip: The critic gains nothing by moving a value further than this in one batch.
        gamma: The discount from one main model call to the next.
        gae_lambda: GAE's lambda, which also applies from one main call to the next.
    """

    advantages: Function = "gae"
    critic: Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)] = "head"
    critic_from: Annotated[str | None, BeforeValidator(_path_as_text)] = None
    critic_learning_rate: Positive | None = None
    critic_warmup: Annotated[int, Field(ge=0)] = 0
    value_clip: Positive | None = None
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 1.0


class GRPOSettings(OnPolicySettings):
    """The settings of GRPO.

    Attributes:
        advantages: "group_relative", "tree_relative", or the import path of a function.
        max_refills: How often a batch may replace the groups whose rewards tie with groups of other tasks.
        group_size: Episodes of each task. It must divide `batch_size`.
    """

    advantages: Function = "group_relative"
    max_refills: Annotated[int, Field(ge=0)] = 0
    group_size: Annotated[int, Field(ge=2, validate_default=True)] = 8

    @property
    def samples(self) -> int:
        return self.group_size

    @property
    def refills(self) -> int:
        return self.max_refills

    @field_validator("group_size")
    @classmethod
    def _whole_groups(cls, size: int, info: ValidationInfo) -> int:
        if (batch_size := info.data.get("batch_size", size)) % size:
            raise PydanticCustomError("groups", "should divide batch_size, which is {n}", {"n": batch_size})
        return size
