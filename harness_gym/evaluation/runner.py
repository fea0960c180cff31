"""Playing every model in every env on every suite."""

import gc
import itertools
import os
import random
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, cast

from harness_gym.console import console, plain
from harness_gym.episodes import Episode, episode_path, make_folder
from harness_gym.episodes.episode import model_name
from harness_gym.episodes.files import episode_files
from harness_gym.errors import UsageError, require_extra, whole_number
from harness_gym.evaluation.eval_json import Cell, claim, folder_of, weights_digest
from harness_gym.evaluation.groups import Group, gather
from harness_gym.evaluation.report import Report, checked_ks
from harness_gym.evaluation.summary import Summary
from harness_gym.messages import Policy
from harness_gym.policy import load_policy
from harness_gym.pool import checked_pool, known_env, tell_homes_the_window
from harness_gym.rollouts import play_all
from harness_gym.rollouts.reuse import set_aside_edited
from harness_gym.tasks import Task, TaskSource, load_tasks
from harness_gym.tasks.tables import holds_rows

T = TypeVar("T")
Folder: TypeAlias = str | os.PathLike[str]
Model: TypeAlias = Policy | Folder


def evaluate(
    models: Model | Sequence[Model] | Mapping[str, Model],
    envs: str | Sequence[str],
    tasks: TaskSource | Sequence[TaskSource] | Mapping[str, TaskSource],
    *,
    samples: int = 1,
    k: int | Sequence[int] | None = None,
    limit: int | None = None,
    seed: int = 0,
    num_envs: int = 8,
    judge: Policy | Literal[False] | None = None,
    model_options: Mapping[str, Any] | None = None,
    home: Folder | Sequence[Folder] | None = None,
    out: Folder | None = None,
    **env_arguments: Any,
) -> Report:
    """Play each task `samples` times with each model in each env, and report.

    Args:
        models: Policies, "solution", or what `hg.load_policy` takes; a dict names them. Names are loaded one
            at a time, with `model_options`. The first model is the baseline.
        envs: Their ids. `env_arguments`, such as `profile`, go to `gym.make_vec`.
        tasks: Suites, each as `hg.load_tasks` takes it; a dict names them.
        k: For pass@k and pass^k. By default `samples`.
        limit: At most this many tasks of each suite, drawn by `seed`.
        judge: A policy, for benchmarks that have a judge. False takes only what needs none.
        home: As for `gym.make`. Several are versions of one agent, and each is compared with the first.
        out: A folder that gets each episode as it ends. The same call then resumes.
    """
    samples, num_envs = whole_number("samples", samples), whole_number("num_envs", num_envs)
    seed, limit = whole_number("seed", seed, 0), None if limit is None else whole_number("limit", limit)
    ks = checked_ks(k) or [samples]
    if ks[-1] > samples:
        raise UsageError(f"pass@{ks[-1]} needs at least {ks[-1]} samples, and there are {samples}.")
    env_ids = [known_env(env) for env in _named("env", cast(Any, envs))]
    homes = {"": None} if home is None else _named("home", cast(Any, home))
    places = {
        f"{env} {name}".strip(): (env, env_arguments | ({"home": folder} if name else {}))
        for env, (name, folder) in itertools.product(env_ids, homes.items())
    }
    policies = {name: _checked(model, model_options or {}) for name, model in _named("model", models).items()}
    whole_suites = {name: load_tasks(source, judge=judge) for name, source in _suites(tasks).items()}
    suites = {name: _some(whole, limit, seed) for name, whole in whole_suites.items()}
    judged_by = _name(judge) if judge else "left out" if judge is False else None
    weights = {name: weights_digest(model) for name, model in policies.items()}
    cells = {
        (model, env, suite): Cell(
            model=model,
            weights=weights[model],
            suite=suite,
            judge=judged_by,
            seed=seed,
            planned=len(chosen) * samples,
        )
        for model in policies
        for env in places
        for suite, chosen in suites.items()
    }
    for env_id, arguments in places.values() if len(homes) > 1 else ():
        # A mistake in the last home must not wait until the others have played.
        checked_pool([env_id], 1, tasks=next(iter(suites.values())), **arguments).close()
    folders = {}
    if out is not None:
        root = make_folder(out)
        folders = {key: folder_of(root, *key) for key in cells}
        claim(root, {folders[key]: cell for key, cell in cells.items()})
        for suite, whole in whole_suites.items():  # Also of the models and tasks that are not played now.
            set_aside_edited(whole, root.glob(f"*/*/{folder_of(root, suite).name}"))

    def play(model: str) -> Iterator[Group]:
        stored = sum(len(episode_files(folder)) for key, folder in folders.items() if key[0] == model)
        # With the same seed, the samples that a resumed run adds would repeat those that it has.
        policy = _loaded(policies[model], zlib.crc32(ascii((seed, stored)).encode()), model_options or {})
        for env, (env_id, arguments) in places.items():
            size = min(num_envs, samples * max(map(len, suites.values())))
            first_suite = next(iter(suites.values()))
            with closing(checked_pool([env_id], size, tasks=first_suite, **arguments)) as pool:
                if "context_window" not in arguments:
                    tell_homes_the_window(pool.envs, policy)
                for suite, chosen in suites.items():
                    key, title = (model, env, suite), plain(f"{model} in {env} on {suite}")
                    console.print(f"[{list(cells).index(key) + 1}/{len(cells)}] {title}")
                    kept = folders.get(key)
                    played = play_all(partial(_summary, kept), pool, policy, chosen, samples, seed, kept)
                    yield from gather((episode, suite, cells[key]) for episode in played)

    groups: list[Group] = []
    for model in policies:
        groups += play(model)
        gc.collect()  # One model's weights must go before the next one's come.
    return Report(groups, k=ks)


def _summary(folder: Path | None, episode: Episode) -> Summary:
    return Summary.of(episode, folder and episode_path(folder, episode.task_id, episode.sample))


def _name(thing: object) -> str:
    if isinstance(thing, str | os.PathLike):
        return str(thing)
    name = getattr(thing, "name", None) or getattr(thing, "__name__", type(thing).__name__)
    return model_name(str(name), getattr(thing, "version", None))


def _named(kind: str, given: T | Sequence[T] | Mapping[str, T]) -> dict[str, T]:
    if isinstance(given, Mapping):
        named = {str(name): thing for name, thing in given.items()}
    else:
        things = cast(list[T], list(given) if isinstance(given, list | tuple) else [given])
        named = {_name(thing): thing for thing in things}
        if len(named) < len(things):
            raise UsageError(f"Two {kind}s have the same name. Drop one, or name them in a dict.")
    if not named:
        raise UsageError(f"Pass at least one {kind}.")
    return named


def _suites(tasks: Any) -> dict[str, TaskSource]:
    """A list of tasks is one suite, and any other list is several."""
    if isinstance(tasks, str | os.PathLike | Mapping):
        return _named("suite", cast(Any, tasks))
    if holds_rows(tasks):
        return {"tasks": tasks}
    listed = list(tasks) if isinstance(tasks, Iterable) else [tasks]
    if all(isinstance(item, str | os.PathLike) for item in listed):
        return _named("suite", listed)
    if all(isinstance(item, Task) for item in listed):
        return {"tasks": listed}
    return {item if isinstance(item, str) else f"suite {n}": item for n, item in enumerate(listed, 1)}


def _some(tasks: list[Task], limit: int | None, seed: int) -> list[Task]:
    """A larger limit keeps the tasks of a smaller one, so their episodes still count."""
    chosen = {task.id for task in random.Random(seed).sample(tasks, len(tasks))[:limit]}
    return [task for task in tasks if task.id in chosen]


def _checked(model: Any, options: Mapping[str, Any]) -> Model:
    """A mistyped folder must not wait until the models before it have played."""
    if not callable(model) and not isinstance(model, str | os.PathLike):
        raise UsageError(f"A model is a policy, a name, a folder or 'solution', not {model!r}.")
    if not callable(model) and model != "solution" and not options.get("base_url"):
        require_extra("train", "A local model")
        from harness_gym.policy.model.files import located

        located(os.fspath(model))
    return cast(Model, model)


def _loaded(model: Model, seed: int, options: Mapping[str, Any]) -> Policy | Literal["solution"]:
    if model == "solution":
        return "solution"
    return model if callable(model) else load_policy(model, **{"seed": seed, **options})
