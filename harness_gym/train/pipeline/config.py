"""The TOML file that `harness-gym train` reads, and whether it describes the run that a folder holds."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from harness_gym.console import console, plain
from harness_gym.episodes.files import OUTDATED
from harness_gym.errors import UsageError
from harness_gym.storage import check_header, header, write_atomically
from harness_gym.train.rsi.settings import RSITable
from harness_gym.train.settings import Count, GRPOSettings, Positive, PPOSettings, Seed, Settings, SFTSettings

_MAX_BYTES = 1 << 20
_VERSION = 2
# What may change between the parts of one run. The stages of [rsi] check their own settings.
_FREE = re.compile(
    r"out|env\.num_envs|model\.(device|sampler)|(ppo|grpo)\.episodes|rsi\..*"
    r"|.*\.(token_budget|gradient_checkpointing|fsdp|log_to|validate_every|checkpoint_every|max_staleness)"
    r"|.*\.episodes_mb"
)
_RATE = re.compile(r"(sft|ppo|grpo)\.(critic_)?learning_rate")
# Nothing stored depends on a stage's settings until it has a checkpoint, or a later stage has.
_DEPENDANTS = {
    "sft": ["sft/checkpoint.pt", "ppo/checkpoint.pt", "grpo/checkpoint.pt", "rsi"],
    "ppo": ["ppo/checkpoint.pt"],
    "grpo": ["grpo/checkpoint.pt"],
}

Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


class ModelTable(Settings):
    """The model to train, as `load_policy` takes it.

    Attributes:
        name: A Hugging Face name, or a folder.
        lora: The rank of a new LoRA adapter. `false` trains all weights.
        lora_layers: Put the adapter on only this many of the top layers.
        sampler: "vllm" starts a server that samples for the model. Or give the URL of one, whose key is read
            from `HARNESS_GYM_API_KEY`.
        freeze_prompt: Whether the adapter acts only on the reply. Such an adapter cannot be exported.
        images: `false` shows a note in place of each image. A table sets options of the image processor.
        chat_template_kwargs: Variables of the chat template, such as `{enable_thinking = false}`.
        temperature: The temperature at which it samples in training. Scores are always greedy.
        max_tokens: The longest reply.
        device: By default "cuda" if there is one, and else "cpu".
        dtype: "float32" or "bfloat16". By default it is "bfloat16" on a GPU that has it.
    """

    name: Text
    lora: Count | Literal[False] = 16
    lora_layers: Count | None = None
    sampler: Text | None = None
    freeze_prompt: bool = False
    images: bool | dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    temperature: Positive = 1.0
    max_tokens: Count = 1024
    device: Text | None = None
    dtype: Literal["float32", "bfloat16"] | None = None


class EnvTable(Settings):
    """The envs, as `gym.make_vec` takes them. What is left out takes the env's own default.

    Attributes:
        id: An env's id. With a list of ids, the episodes are shared among those envs.
        num_envs: Episodes at a time, in each process.
        max_steps: Model calls in an episode. By default the task's, or the env's.
        time_limit: Seconds for the harness and its tools in an episode. By default the task's, or the env's.
        sandbox: "auto", which is the default, "local", "docker", "kubernetes", or the name of your own.
        profile: "lean", which is the default, or "stock".
        home: In place of a profile, your harness's own folder.
        mcp: The home's MCP servers to leave out, as in `{ helpdesk = false }`.
        context_window: The window that the harness is told, in tokens.
        config: The harness's own settings, which are laid over ours.
        wrappers: A list of wrappers, from the inside out. Each is a bundled wrapper's name, an import path,
            or a table with that as its `name` and the wrapper's arguments.
    """

    id: Text | Annotated[list[Text], Field(min_length=1)]
    num_envs: Count = 8
    max_steps: Count | None = None
    time_limit: Positive | None = None
    sandbox: Text | None = None
    profile: Text | None = None
    home: Text | None = None
    mcp: dict[str, Literal[False]] | None = None
    context_window: Count | None = None
    config: dict[str, Any] | None = None
    wrappers: list[Text | dict[str, Any]] | None = None

    @property
    def ids(self) -> list[str]:
        return [self.id] if isinstance(self.id, str) else self.id


class TasksTable(Settings):
    """The tasks, each as `load_tasks` takes them.

    Attributes:
        train: The tasks to train on, in any form that `hg.load_tasks` takes.
        validation: The tasks that choose the best model of PPO, GRPO or RSI.
        validation_count: Validate on a seeded sample of this many.
        test: The tasks on which the model is scored, at the start and after each stage.
        test_count: Score on a seeded sample of this many.
    """

    train: Text
    validation: Text | None = None
    validation_count: Count | None = None
    test: Text
    test_count: Count | None = None


class SFTTable(SFTSettings):
    """The stage of SFT.

    Attributes:
        episodes: How many solutions of training tasks to play and learn. Give either this or `data`.
        data: The path of stored episodes, or of conversations.
        include_failures: Whether episodes that failed are learned too.
        epochs: How often SFT goes through its data.
    """

    episodes: Count | None = None
    data: Text | None = None
    include_failures: bool = False
    epochs: Count = 1


class PPOTable(PPOSettings):
    """The stage of PPO.

    Attributes:
        episodes: How many episodes to play in all.
    """

    episodes: Count


class GRPOTable(GRPOSettings):
    """The stage of GRPO.

    Attributes:
        episodes: How many episodes to play in all.
    """

    episodes: Count


class Config(Settings):
    """A whole run. The reference's tables of keys are made from the docstrings of these classes.

    Attributes:
        out: The run's folder. If it holds a run already, that run is resumed.
        seed: The seed for the new adapter, for sampling, and for the choice and order of tasks.
    """

    out: Text
    seed: Seed = 0
    model: ModelTable
    env: EnvTable
    tasks: TasksTable
    sft: SFTTable | None = None
    ppo: PPOTable | None = None
    grpo: GRPOTable | None = None
    rsi: RSITable | None = None


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Each override is `table.key=value`. A value that is not TOML is taken as text."""
    values = _read(path)
    for override in overrides:
        _apply(override, values)
    config = Config.checked(values)
    methods = [f"[{name}]" for name in ("ppo", "grpo", "rsi") if name in values]
    if not config.sft and not methods:
        raise UsageError(
            f"{path} trains nothing. Add an [sft] table, one of [ppo], [grpo] and [rsi], or both."
        )
    if len(methods) > 1:
        raise UsageError(f"{path} has {' and '.join(methods)}, with its overrides. Keep one of them.")
    if config.sft and (config.sft.episodes is None) == (config.sft.data is None):
        raise UsageError("Give [sft] either episodes, a count of solutions to play, or data, a path.")
    if (config.rsi or config.tasks.validation_count) and not config.tasks.validation:
        needy = "[rsi], to choose among checkpoints," if config.rsi else "tasks.validation_count"
        raise UsageError(f"{needy} needs tasks.validation, such as 'files:validation'.")
    return config


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} is over 1 MB, so it is no config. Pass a TOML file.")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {plain(str(error))}.") from None


def _apply(override: str, values: dict[str, Any]) -> None:
    name, equals, text = override.partition("=")
    *tables, key = name.strip().split(".")
    if not equals or not all([*tables, key]):
        raise UsageError(f"An override looks like ppo.episodes=64, not {override!r}.")
    for table in tables:
        values = values.setdefault(table, {})
        if not isinstance(values, dict):
            raise UsageError(f"Cannot set {name!r}, since {table!r} is not a table.")
    try:
        values[key] = text if isinstance(values.get(key), str) and text[:1] not in "\"'[" else _value(text)
    except (ValueError, RecursionError):
        values[key] = text


def _value(text: str) -> Any:
    return tomllib.loads(f"value = {text}")["value"]


def check_same_run(out: Path, config: Config) -> Config:
    """Returns the config to go on with."""
    # Until an episode is stored there is nothing to resume, and a mistake can still be corrected.
    if not any(path.name == OUTDATED or path.name[0] != "." for path in out.glob("scores/*/*")):
        return config
    try:
        record = json.loads((path := out / "run.json").read_bytes())
    except (OSError, ValueError):
        raise UsageError(f"{path} is missing or damaged. Delete {out}, or set out=NEW.") from None
    check_header(record, "run", _VERSION, path)
    before = record["config"]
    config = _with_recorded_rates(out, config, before)
    now, chosen = _flat(config), _flat(config, exclude_unset=True)
    # A setting that is newer than the run is no change while it has its default.
    before = {key: value for key, value in now.items() if key not in chosen} | before
    changed = [key for key in sorted(before.keys() | now.keys()) if before.get(key) != now.get(key)]
    changed = [key for key in changed if _has_begun(out, key.split(".")[0]) and not _FREE.fullmatch(key)]
    for key in changed:
        # A new rate is for the steps to come, and a stage that a later one builds on has none.
        later = _DEPENDANTS.get(key.split(".")[0], [])[1:]
        if not _RATE.fullmatch(key) or any((out / name).exists() for name in later):
            then = (
                f"with {key} = {before[key]!r}, not {now.get(key)!r}" if key in before else f"without {key}"
            )
            raise UsageError(
                f"{out} holds a run {then}. "
                "Set that back, set out=NEW to start another run, or delete that folder."
            )
    console.print(f"Resuming the run in {out}")
    for key in changed:
        console.print(f"The steps that are still to come use {key} = {now.get(key, 'its default')}.")
    return config


def _has_begun(out: Path, table: str) -> bool:
    return any((out / name).exists() for name in _DEPENDANTS.get(table, ["."]))


def _with_recorded_rates(out: Path, config: Config, recorded: dict[str, Any]) -> Config:
    """A run may have recorded an adapter's rate as the default for all weights. Its stages keep it."""
    for stage in _DEPENDANTS:
        table, rate = getattr(config, stage), recorded.get(f"{stage}.learning_rate")
        if table and table.learning_rate is None and rate == table.adapter_rate and _has_begun(out, stage):
            config = config.model_copy(update={stage: table.model_copy(update={"learning_rate": rate})})
    return config


def record_run(out: Path, config: Config, stages: Mapping[str, int], *, finished: bool) -> None:
    """`stages` are those scored so far, each with the policy's version.

    Until a run has `finished`, its model/ is missing or that of an earlier end.
    """
    record = {**header("run", _VERSION), "config": _flat(config), "stages": stages, "finished": finished}
    write_atomically(out / "run.json", json.dumps(record, indent=2).encode())


def _flat(config: Config, exclude_unset: bool = False) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.model_dump(mode="json", exclude_none=True, exclude_unset=exclude_unset).items():
        flat |= (
            {f"{name}.{key}": item for key, item in value.items()}
            if isinstance(value, dict)
            else {name: value}
        )
    return flat
