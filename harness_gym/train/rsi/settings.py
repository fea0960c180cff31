"""The settings of RSI, as keyword arguments and as the [rsi] table of a config."""

from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from harness_gym.train.rsi.runbooks import MAX_CHARACTERS
from harness_gym.train.settings import Count, Positive, PPOSettings, Seed, Settings, SFTSettings

_MOST_SEEDS = 1000

NoneOrMore = Annotated[int, Field(ge=0)]
Name = Annotated[str, Field(min_length=1)]


class RSRSettings(SFTSettings):
    """The settings of self-rewrite, and of the SFT that ends it.

    Attributes:
        tasks: How many tasks each cycle draws. By default it takes all.
        samples: Tries at each task, in each harness.
        rewrites: How often the planner may rewrite a runbook after an objection.
        replays: Tries at a task with each runbook. With 0, successes are learned as they were played.
        planted: The most leaks that are planted in runbooks, to measure the auditor.
        max_tokens: The model's longest reply as planner or auditor.
        max_characters: How much of a success the planner reads. The middle of a longer one is left out.
        epochs: How often SFT goes through the episodes that were kept.
    """

    tasks: Count | None = None
    samples: Count = 1
    rewrites: NoneOrMore = 2
    replays: NoneOrMore = 1
    planted: NoneOrMore = 16
    max_tokens: Count = 2048
    max_characters: Count = MAX_CHARACTERS
    epochs: Count = 1


class RPRSettings(PPOSettings):
    """The settings of policy-refine, which is PPO.

    Attributes:
        critic: As for PPO. "auto" is "adapter" for a policy that has an adapter, and else "model".
        critic_warmup: On this many batches at the start of each cycle, only the critic is trained.
        critic_from: It cannot be set here, since each cycle hands its critic to the next.
        episodes: Episodes in each cycle, including those of `critic_warmup`.
        warmup_episodes: Episodes of the critic's own run before the first cycle. By default, one for each
            task.
        later_learning_rate: The rate from the second cycle on. By default it is `learning_rate`.
        failures: Up to this many of the cycle's failed episodes become tasks that start after the mistake.
    """

    critic: Name = "auto"
    critic_warmup: NoneOrMore = 4
    validate_every: Count = 4
    critic_from: None = None
    episodes: Annotated[int, Field(validate_default=True)] = 1024
    warmup_episodes: Count | None = None
    later_learning_rate: Positive | None = None
    failures: NoneOrMore = 0

    @field_validator("episodes")
    @classmethod
    def _outlast_the_calibration(cls, episodes: int, info: ValidationInfo) -> int:
        if episodes <= (least := info.data.get("critic_warmup", 0) * info.data.get("batch_size", 1)):
            rule = "should be above {n}, since the first critic_warmup batches leave the actor as it is"
            raise PydanticCustomError("calibration", rule, {"n": least})
        return episodes


class RSISettings(Settings):
    """The settings of a whole run of self-improvement.

    Attributes:
        seeds: Each seed is a whole run from the same weights. In a config the default is its `seed`.
        control: Whether to also run PPO alone, from the same weights and on as many episodes.
    """

    seeds: Annotated[list[Seed], Field(min_length=1, max_length=_MOST_SEEDS)] = [0]  # noqa: RUF012
    control: bool = False
    rsr: RSRSettings = RSRSettings()
    rpr: RPRSettings = RPRSettings()

    @field_validator("seeds", mode="before")
    @classmethod
    def _each_once(cls, seeds: object) -> object:
        if isinstance(seeds, list | tuple | range) and len(seeds) <= _MOST_SEEDS:
            return [seed for i, seed in enumerate(seeds) if seed not in seeds[:i]]
        return seeds


class RoleTable(Settings):
    """A model that plans or audits, as `load_policy` takes it.

    Attributes:
        name: A Hugging Face name, a folder, or the model's name at `base_url`.
        base_url: An OpenAI-compatible endpoint.
        api_key_env: The name of the environment variable that holds the endpoint's key.
        temperature: As for `hg.load_policy`.
        max_tokens: The longest reply.
        chat_template_kwargs: As for `hg.load_policy`.
        device: As for `hg.load_policy`.
        dtype: As for `hg.load_policy`.
    """

    name: Name
    base_url: Name | None = None
    api_key_env: Name | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    max_tokens: Count | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    device: Name | None = None
    dtype: Name | None = None


class RSITable(RSISettings):
    """The stage of self-improvement.

    Attributes:
        cycles: How many cycles of self-rewrite and policy-refine to run.
        discover_in: The ids of the envs in which successes are looked for. By default, that of `[env]`.
    """

    cycles: Count = 2
    discover_in: Annotated[list[Name], Field(min_length=1)] | None = None
    planner: RoleTable | None = None
    auditor: RoleTable | None = None
