"""The order of the stages, and what each hands to the next."""

import copy
import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from harness_gym import distributed
from harness_gym.console import console, plain
from harness_gym.episodes import load_episodes, save_episode
from harness_gym.errors import InfraError, UsageError, whole_number
from harness_gym.messages import Policy
from harness_gym.policy.local import LocalPolicy
from harness_gym.policy.model.files import present_base
from harness_gym.pool import Env, Pool, envs_of
from harness_gym.rollouts.reuse import tasks_digest, while_training
from harness_gym.tasks import Task, TaskSource, load_tasks
from harness_gym.train.checkpoints import Checkpoints, read_checkpoint, running_in, save_model
from harness_gym.train.collector import Plan, play_together
from harness_gym.train.learner import Learner
from harness_gym.train.rsi.records import Funnel, Stage, read_record, table, write_once
from harness_gym.train.rsi.rpr import RPR, recoveries
from harness_gym.train.rsi.rsr import RSR, harness_of
from harness_gym.train.rsi.runbooks import Roles
from harness_gym.train.rsi.settings import RSISettings
from harness_gym.train.settings import LearnerSettings, SFTSettings
from harness_gym.train.sft import SFT
from harness_gym.wrappers import typical_checks

_CHECKPOINTS = {"start": "start", "sft": "sft", "ppo": "ppo/best"}


@dataclass(frozen=True)
class Step:
    """A stage to do. `work` gets its folder and a seed, and leaves `trainer`'s checkpoint."""

    name: str
    folder: Path
    trainer: Literal["start", "sft", "ppo"]
    work: Callable[[Path, int], Funnel]

    @property
    def checkpoint(self) -> Path:
        return self.folder / _CHECKPOINTS[self.trainer]


class RSI:
    """Trains `policy` on the tasks of `pool`, whose harness is the target. It may also be a single env.

    Args:
        out: The folder in which each stage keeps its work. The run resumes from it.
        validation: The tasks that choose each RPR's best checkpoint.
        test: The tasks that score each stage.
        discover_in: A pool or env for each harness in which successes are looked for. By default `pool`.
        planner: The policy that writes runbooks. By default the model itself, as it is at that stage.
        auditor: The policy that screens them. By default the model itself, greedy.
        **settings: `seeds`, `control`, and the dicts `rsr` and `rpr`.
    """

    def __init__(
        self,
        policy: LocalPolicy,
        pool: Env | Pool,
        *,
        out: str | os.PathLike[str],
        validation: TaskSource,
        test: TaskSource,
        discover_in: Sequence[Env | Pool] | None = None,
        planner: Policy | None = None,
        auditor: Policy | None = None,
        **settings: Any,
    ) -> None:
        self._settings = RSISettings.checked(settings)
        if not isinstance(policy, LocalPolicy) or policy.temperature == 0:
            raise UsageError(f"RSI needs a local model with a temperature above 0, not {policy!r}.")
        if not isinstance(out, str | os.PathLike):
            raise UsageError(
                f"RSI hands work from stage to stage in files, so out must be a folder: {out!r}."
            )
        if not all(role is None or callable(role) for role in (planner, auditor)):
            raise UsageError("planner and auditor must be policies, such as hg.load_policy gives.")
        self._discover_in = [pool] if discover_in is None else discover_in
        is_list = isinstance(self._discover_in, Sequence) and self._discover_in
        if not is_list or len(set(map(harness_of, self._discover_in))) < len(self._discover_in):
            raise UsageError(
                "discover_in must be a list of pools or envs, each of another harness or profile."
            )
        self._policy, self._pool, self._planner, self._auditor = policy, pool, planner, auditor
        self._out = Path(out).expanduser()
        self._tasks: list[Task] = list(envs_of(pool)[0].get_wrapper_attr("tasks"))
        self._validation, self._test = load_tasks(validation), load_tasks(test)
        if seen := {task.id for task in self._test} & {task.id for task in self._tasks + self._validation}:
            console.print(f"Warning: RSI learns from or chooses by {len(seen)} of its test tasks.")

    def learn(self, cycles: int = 2) -> list[Stage]:
        """Run each seed until `cycles` are done, counting earlier ones, and return the stages.

        `out/model` is then the model of the last seed.
        """
        whole_number("cycles", cycles)
        with running_in(self._out):
            ledger = Ledger(self._policy, self._pool, self._test, self._settings, self._out)
            ledger.open({"training": self._tasks, "validation": self._validation, "test": self._test})
            stages = []
            for seed in self._settings.seeds:
                root = self._out / f"seed-{seed}"
                steps = self._steps(root, cycles)
                stages += (done := ledger.run(steps, seed))
                if self._settings.control:
                    stages.append(self._control(ledger, done, root / f"ppo-alone-{cycles}"))
            ledger.take_up(steps[-1])
            save_model(self._policy, self._out / "model")
            console.print(f"\n{table(stages)}")
        return stages

    def _steps(self, root: Path, cycles: int) -> list[Step]:
        steps: list[Step] = []
        for cycle in range(1, cycles + 1):
            refine = partial(self._refine, cycle, steps[-1].checkpoint if steps else None)
            steps.append(Step(f"RSR-{cycle}", root / f"rsr-{cycle}", "sft", self._rewrite))
            steps.append(Step(f"RPR-{cycle}", root / f"rpr-{cycle}", "ppo", refine))
        return steps

    def _rewrite(self, out: Path, seed: int) -> Funnel:
        """No critic exists meanwhile: it rests in the last RPR's checkpoint."""
        settings, playing = self._settings.rsr, self._policy.publish()
        if not (funnel := read_record(out / "funnel.json", "funnel", Funnel)):
            writer = copy.copy(playing)
            writer.max_tokens = settings.max_tokens
            roles = Roles(self._planner or writer, self._auditor or writer.greedy(), settings.max_characters)
            rsr = RSR(playing, self._pool, self._discover_in, roles, settings, out, seed)
            kept, funnel = rsr.run(self._tasks)
            if distributed.is_main():
                shutil.rmtree(out / "kept", ignore_errors=True)
                for episode in kept:
                    save_episode(episode, out / "kept")
            write_once(out / "funnel.json", "funnel", funnel)
        sft = SFT(self._policy, out / "kept", out=out / "sft", seed=seed, **settings.only(SFTSettings))
        sft.learn(settings.epochs)
        return funnel

    def _refine(self, cycle: int, critic_from: Path | None, out: Path, seed: int) -> Funnel:
        rpr = self._rpr(f"RPR-{cycle}", out, seed)
        if count := self._settings.rpr.failures:
            tried = load_episodes(out.parent / f"rsr-{cycle}/discovered")
            rpr = replace(rpr, recoveries=recoveries(self._pool, tried, count, seed))
        return rpr.later(critic_from) if critic_from else rpr.first()

    def _control(self, ledger: "Ledger", done: Sequence[Stage], out: Path) -> Stage:
        episodes = sum(stage.funnel.episodes for stage in done)
        name = "PPO alone"
        step = Step(name, out, "ppo", lambda out, seed: self._rpr(name, out, seed).alone(episodes))
        _, alone = ledger.run([step], done[0].seed)
        if alone.funnel.episodes != episodes:
            console.print(plain(f"Warning: the stages now have {episodes} episodes. Delete {out} to match."))
        return alone

    def _rpr(self, name: str, out: Path, seed: int) -> RPR:
        typical = typical_checks(self._tasks, load_episodes(out.parent / "rsr-1/discovered"))
        tasks, settings = self._tasks, self._settings.rpr
        return RPR(name, self._policy, self._pool, tasks, self._validation, typical, settings, out, seed)


class Ledger:
    """Does each stage once: from the weights of the one before, with a score and a record at its end."""

    def __init__(
        self, policy: LocalPolicy, pool: Env | Pool, test: Sequence[Task], settings: RSISettings, out: Path
    ) -> None:
        self._policy, self._pool, self._test, self._settings, self._out = policy, pool, test, settings, out
        self._base = Step("Base", out / "base", "start", lambda *_: Funnel())
        self._test_digest = tasks_digest(test)

    def open(self, tasks: Mapping[str, Sequence[Task]]) -> None:
        """Refuse another run's folder, and keep the weights that every seed starts from."""
        now = {"model": self._policy.model.network.name_or_path, "target harness": harness_of(self._pool)}
        for kind, given in tasks.items():
            digest = hashlib.sha256(ascii([task.id for task in given]).encode())
            now[f"set of {kind} tasks, by their ids"] = digest.hexdigest()[:16]
        before = read_record(self._out / "rsi.json", "run", dict[str, str])
        if before and "model" in before:
            before["model"] = present_base(before["model"], self._out)
        if changed := [key for key in now if before and before.get(key, now[key]) != now[key]]:
            raise UsageError(f"{self._out} holds a run with another {changed[0]}. Choose another out.")
        write_once(self._out / "rsi.json", "run", now)
        if all(distributed.gather([not (self._base.checkpoint / "checkpoint.pt").exists()])):
            self._checkpoints(self._base).save({})

    def run(self, steps: Sequence[Step], seed: int) -> list[Stage]:
        """The base, which the seeds share, and then each step."""
        steps = [self._base, *steps]
        for step, following in pairwise(steps):
            if following.folder.exists() and not step.folder.exists():
                raise UsageError(
                    f"{step.folder} is gone, so delete {following.folder} too, which built on it."
                )
        stages = []
        for before, step in zip([self._base, *steps], steps, strict=False):
            stage = read_record(step.folder / "stage.json", "stage", Stage) or self._do(step, before, seed)
            if any(distributed.gather([stage.test_digest not in (None, self._test_digest)])):
                stage = self._scored(step, stage)
            stages.append(replace(stage, seed=seed))
            console.print(plain(str(stages[-1])))
            for key, value in self._settings_of(step).items():
                if (then := stage.settings.get(key, value)) != value:
                    console.print(plain(f"It was done with {key} = {then!r}, and stays as it is."))
        return stages

    def take_up(self, step: Step) -> None:
        """Give the policy the weights that a step ended with."""
        checkpoints = self._checkpoints(step)
        checkpoints.restore(checkpoints.load() or read_checkpoint(step.checkpoint, step.trainer))

    def _do(self, step: Step, before: Step, seed: int) -> Stage:
        console.print(f"{step.name}, seed {seed}")
        self.take_up(before)
        own_seed = zlib.crc32(f"{seed} {step.name}".encode())
        self._policy.reseed(own_seed + distributed.index())
        with while_training(self._test):
            funnel = step.work(step.folder, own_seed)
        stage = Stage(name=step.name, seed=seed, funnel=funnel, solved={}, settings=self._settings_of(step))
        return self._scored(step, stage)

    def _scored(self, step: Step, stage: Stage) -> Stage:
        self.take_up(step)
        greedy, out = self._policy.publish().greedy(), step.folder / "scores"
        episodes = play_together(
            self._pool, greedy, Plan(self._test, 1, 0), out=out, title=f"Scoring {step.name}"
        )
        if not (solved := {e.task_id: e.verdict.success for e in episodes if e.valid}):
            raise InfraError(f"No episode could be scored. The last error: {episodes[-1].error}")
        invalid = len(episodes) - len(solved)
        stage = replace(stage, solved=solved, invalid=invalid, test_digest=self._test_digest)
        write_once(step.folder / "stage.json", "stage", stage)
        return stage

    def _checkpoints(self, step: Step) -> Checkpoints:
        learner = Learner(self._policy, **self._settings.rsr.only(LearnerSettings))
        return Checkpoints(step.checkpoint, step.trainer, self._policy, learner.trainable)

    def _settings_of(self, step: Step) -> dict[str, Any]:
        table = {"sft": "rsr", "ppo": "rpr"}.get(step.trainer)
        values = getattr(self._settings, table).model_dump(mode="json") if table else {}
        return {f"{table}.{key}": value for key, value in values.items()}
