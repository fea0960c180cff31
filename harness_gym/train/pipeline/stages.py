"""A whole run: score, SFT, score, reinforcement learning, score. Each stage resumes, so the run does."""

import inspect
import os
import random
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from harness_gym import distributed, wrappers
from harness_gym.console import console, plain
from harness_gym.episodes import Episode, load_episodes
from harness_gym.episodes.chat import check_data
from harness_gym.errors import InfraError, UsageError
from harness_gym.evaluation.statistics import estimate
from harness_gym.messages import Policy
from harness_gym.policy import load_policy
from harness_gym.policy.local import LocalPolicy
from harness_gym.pool import Env, Pool, checked_pool, tell_homes_the_window
from harness_gym.rollouts.reuse import set_aside_all_but, while_training
from harness_gym.tasks import Task, load_tasks
from harness_gym.train.checkpoints import check_replaceable, read_checkpoint, running_in, save_model
from harness_gym.train.collector import Plan, play_together
from harness_gym.train.grpo import GRPO
from harness_gym.train.pipeline.config import (
    Config,
    EnvTable,
    GRPOTable,
    PPOTable,
    SFTTable,
    check_same_run,
    record_run,
)
from harness_gym.train.ppo import PPO
from harness_gym.train.rsi.settings import RoleTable, RSISettings
from harness_gym.train.rsi.trainer import RSI
from harness_gym.train.settings import GRPOSettings, PPOSettings, SFTSettings, TrainerSettings, function_for
from harness_gym.train.sft import SFT
from harness_gym.train.trainable_model import wants_fsdp


@dataclass(frozen=True)
class Score:
    """Of the valid episodes on the test tasks."""

    stage: str
    solved: int
    count: int
    invalid: int

    def interval(self) -> tuple[float, float]:
        """The one that a report of the run shows."""
        return estimate([1] * self.solved + [0] * (self.count - self.solved))[1:]


@dataclass(frozen=True)
class Run:
    """What the stages share."""

    config: Config
    out: Path
    policy: LocalPolicy
    pool: Pool
    train_tasks: list[Task]
    validation_tasks: list[Task]
    test_tasks: list[Task]
    scored: dict[str, int] = field(default_factory=dict)

    def record(self, *, finished: bool = False) -> None:
        distributed.from_main(partial(record_run, self.out, self.config, self.scored, finished=finished))

    def play(self, player: Any, tasks: Sequence[Task], folder: str, title: str) -> list[Episode]:
        console.print(f"{title}: {len(tasks)} tasks")
        plan = Plan(tasks, 1, self.config.seed)
        return play_together(self.pool, player, plan, out=self.out / folder, title=title)

    def score(self, stage: str) -> Score:
        greedy, self.scored[stage] = self.policy.publish().greedy(), self.policy.version
        self.record()
        episodes = self.play(greedy, self.test_tasks, f"scores/{self.policy.version}", f"Scoring {stage}")
        valid = [episode for episode in episodes if episode.valid]
        if not valid:
            raise InfraError(f"No episode could be scored. The last error: {episodes[-1].error}")
        solved = sum(episode.verdict.success for episode in valid)
        console.print(f"Solved {solved} of {len(valid)}")
        return Score(stage, solved, len(valid), len(episodes) - len(valid))


def run(config: Config) -> list[Score]:
    """Leaves the trained model in `out/model`."""
    out, seed, names = Path(config.out).expanduser(), config.seed, config.tasks
    tasks, validation = load_tasks(names.train), load_tasks(names.validation) if names.validation else []
    validation = _some(validation, names.validation_count, seed, "tasks.validation_count")
    test = _some(load_tasks(names.test), names.test_count, seed, "tasks.test_count")
    _check_functions(config)
    to_imitate = _to_imitate(config.sft, tasks, seed) if config.sft else []

    with running_in(out), closing(make_pool(config.env, tasks)) as pool:
        for kind, others in ("training", tasks), ("validation", validation):
            if both := {task.id for task in others} & {task.id for task in test}:
                console.print(
                    f"Warning: {len(both)} test tasks are also {kind} tasks, so the scores flatter."
                )
        config = check_same_run(out, config)
        this = Run(config, out, _load(config), pool, tasks, validation, test)
        if not config.env.context_window:
            tell_homes_the_window(pool.envs, this.policy)
        check_replaceable(this.policy, out / "model")
        if distributed.is_main() and (out / "scores").exists():
            set_aside_all_but(test, out / "scores")  # Also of versions that this run will not score again.
        distributed.wait()
        scores = [this.score("at the start")]
        if config.sft:
            scores.append(_imitate(this, config.sft, to_imitate))
        if table := config.ppo or config.grpo:
            scores.append(_reinforce(this, table))
        if config.rsi:
            scores += _self_improve(this)
        save_model(this.policy, out / "model")
        this.record(finished=True)
    return scores


def make_pool(env: EnvTable, tasks: Sequence[Task]) -> Pool:
    if env.num_envs < len(env.ids):
        raise UsageError(f"env.num_envs must be at least {len(env.ids)}: one for each env.id.")
    arguments = env.model_dump(exclude={"id", "num_envs", "wrappers"}, exclude_none=True)
    wrap = [_wrapper(entry) for entry in env.wrappers or ()]
    return checked_pool(env.ids, env.num_envs, tasks=tasks, env_wrappers=wrap, **arguments)


def _wrapper(entry: str | dict[str, Any]) -> Callable[[Env], Env]:
    """A name or an import path, or a table with that as `name` and with the wrapper's arguments."""
    arguments = {"name": entry} if isinstance(entry, str) else dict(entry)
    if not isinstance(name := arguments.pop("name", None), str):
        raise UsageError('Each of env.wrappers needs a name, as in {name = "StepPenalty", cost = 0.02}.')
    bundled = {key: kind for key in wrappers.__all__ if isinstance(kind := getattr(wrappers, key), type)}
    wrap = function_for("wrapper", name, bundled)
    try:
        inspect.signature(wrap).bind("env", **arguments)
    except TypeError as error:
        raise UsageError(f"The wrapper {name} cannot be made with these arguments: {error}.") from None

    def checked(env: Env) -> Env:
        if not isinstance(wrapped := wrap(env, **arguments), gym.Env):
            raise UsageError(f"The wrapper {name} must return an env, not {type(wrapped).__name__}.")
        return wrapped

    return checked


def _trainers(config: Config) -> list[tuple[Any, TrainerSettings]]:
    rsr, rpr = (config.rsi.rsr, config.rsi.rpr) if config.rsi else (None, None)
    stages = (SFT, config.sft), (SFT, rsr), (PPO, config.ppo), (PPO, rpr), (GRPO, config.grpo)
    return [(kind, table) for kind, table in stages if table]


def _check_functions(config: Config) -> None:
    """A mistyped import path should not wait for the stages before its own."""
    for kind, table in _trainers(config):
        kind.functions(table)


def _load(config: Config) -> LocalPolicy:
    console.print(plain(f"Loading {config.model.name}"))
    options = config.model.model_dump(exclude={"name"}, exclude_none=True)
    options["lora"] = config.model.lora or None
    if config.model.sampler:
        options["api_key"] = os.environ.get("HARNESS_GYM_API_KEY")
        options["fsdp"] = any(wants_fsdp(table) for _, table in _trainers(config))
    return load_policy(config.model.name, seed=config.seed, **options)  # type: ignore[no-any-return]


def _to_imitate(table: SFTTable, tasks: Sequence[Task], seed: int) -> list[Task]:
    if not table.data:
        return _some([task for task in tasks if task.solution], table.episodes, seed, "sft.episodes")
    distributed.from_main(partial(check_data, table.data))
    return []


def _imitate(run: Run, table: SFTTable, to_imitate: list[Task]) -> Score:
    taught = table.data or _played_solutions(run, to_imitate)
    settings: dict[str, Any] = {"include_failures": table.include_failures, "env": run.pool}
    settings |= table.only(SFTSettings)
    _drop_stale_scores(run, "sft")
    SFT(run.policy, taught, out=run.out / "sft", seed=run.config.seed, **settings).learn(table.epochs)
    return run.score("after SFT")


def _played_solutions(run: Run, to_imitate: list[Task]) -> list[Episode]:
    if (run.out / "sft/checkpoint.pt").exists() and (run.out / "teacher").exists():
        # An SFT that has begun keeps its examples, though a task was edited or an episode was invalid.
        ids = read_checkpoint(run.out / "sft", "sft")["state"].get("tasks", [task.id for task in to_imitate])
        solved = {e.task_id: e for e in load_episodes(run.out / "teacher") if e.verdict.success}
        if taught := [solved[id] for id in ids if id in solved]:
            return taught
    played = run.play("solution", to_imitate, "teacher", "Playing solutions")
    if not (taught := [episode for episode in played if episode.verdict.success]):
        raise UsageError("No task's solution passed. Run harness-gym doctor --tasks on them to see why.")
    console.print(f"SFT on {len(taught)} solved episodes")
    return taught


def _reinforce(run: Run, table: PPOTable | GRPOTable) -> Score:
    method = PPO if isinstance(table, PPOTable) else GRPO
    stage, settings = method.__name__.lower(), table.only(PPOSettings if method is PPO else GRPOSettings)
    _drop_stale_scores(run, stage)
    validation = run.validation_tasks or None
    trainer = method(
        run.policy, run.pool, out=run.out / stage, seed=run.config.seed, validation=validation, **settings
    )
    with while_training(run.test_tasks):
        trainer.learn(table.episodes)
    if validation:
        played = trainer.load_best()["episodes"]
        when = f"after {played} episodes" if played else f"from before {method.__name__}"
        console.print(f"The model {when} validated best, so it is the one kept.")
    return run.score(f"after {method.__name__}")


def _drop_stale_scores(run: Run, stage: str) -> None:
    """If a stage's checkpoint was deleted, the scores of later versions are of weights that are gone."""
    if distributed.is_main() and not (run.out / stage / "checkpoint.pt").exists():
        for folder in (run.out / "scores").iterdir():
            if folder.name.isdecimal() and int(folder.name) > run.policy.version:
                shutil.rmtree(folder)


def _some(tasks: Sequence[Task], count: int | None, seed: int, setting: str) -> list[Task]:
    if count is not None and count > len(tasks):
        raise UsageError(f"{setting} is {count}, but only {len(tasks)} tasks can serve for it. Lower it.")
    return list(tasks) if count is None else random.Random(seed).sample(list(tasks), count)


def _self_improve(run: Run) -> list[Score]:
    table, env, out = run.config.rsi, run.config.env, run.out / "rsi"
    assert table
    seeds = table.seeds if "seeds" in table.model_fields_set else [run.config.seed]
    # The run has just scored these weights.
    if distributed.is_main() and not (out / "rsi.json").exists():
        shutil.copytree(run.out / f"scores/{run.policy.version}", out / "base/scores", dirs_exist_ok=True)
    with ExitStack() as opened:
        # These are one harness's own, and another would refuse them.
        own = dict.fromkeys(["config", "home", "mcp"])
        others = [env.model_copy(update={"id": id, **own}) for id in table.discover_in or env.ids]
        pools = [
            run.pool
            if other.ids == env.ids
            else opened.enter_context(closing(make_pool(other, run.train_tasks)))
            for other in others
        ]
        stages = RSI(
            run.policy,
            run.pool,
            out=out,
            validation=run.validation_tasks,
            test=run.test_tasks,
            discover_in=pools,
            planner=_load_role(table.planner),
            auditor=_load_role(table.auditor),
            **table.only(RSISettings) | {"seeds": seeds},
        ).learn(table.cycles)
    return [
        Score(s.name + f" #{s.seed}" * (len(seeds) > 1), sum(s.solved.values()), len(s.solved), s.invalid)
        for s in stages
        if s.name != "Base"
    ]


def _load_role(role: RoleTable | None) -> Policy | None:
    if role is None:
        return None
    options = role.model_dump(exclude={"name", "api_key_env"}, exclude_none=True)
    if role.api_key_env:
        if role.api_key_env not in os.environ:
            raise UsageError(
                f"The variable {role.api_key_env!r} is not set. Put the key of {role.name!r} in it."
            )
        options["api_key"] = os.environ[role.api_key_env]
    return load_policy(role.name, **options)  # type: ignore[no-any-return]
