"""The tables of a report."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean

from harness_gym.episodes.analysis.dialects import TOOL_KINDS
from harness_gym.evaluation.behaviour import MEASURES
from harness_gym.evaluation.groups import Group, pairs
from harness_gym.evaluation.statistics import Estimate, estimate, pass_all_k, pass_at_k
from harness_gym.evaluation.summary import Summary
from harness_gym.evaluation.tables import Row, Style, Table

_OfTask = Callable[[Sequence[Summary]], float]


def scores(groups: Sequence[Group], ks: Sequence[int]) -> Table:
    """Without `ks`, k is the most tries that any task has."""
    ks = ks or [max((len(tries) for group in groups for tries in group.tasks.values()), default=1)]
    measures: dict[str, tuple[int, _OfTask]] = {"score": (1, _score), "pass@1": (1, _success)}
    for k in (k for k in ks if k > 1):
        measures[f"pass@{k}"] = k, partial(_of_tries, pass_at_k, k)
        measures[f"pass^{k}"] = k, partial(_of_tries, pass_all_k, k)

    rows = []
    for group in groups:
        valid = [episode for episode in group.episodes if episode.valid]
        row = _named(group) | {"tasks": len(group.tasks), "episodes": len(valid)}
        row |= {"invalid": len(group.episodes) - len(valid)}
        for name, (k, measure) in measures.items():
            values = [measure(tries) for tries in group.tasks.values() if len(tries) >= k]
            row |= with_interval(name, estimate(values) if values else None)
        usages = [episode.usage for episode in valid if episode.usage]
        row["steps"] = _mean([episode.steps for episode in valid if episode.steps])
        row["prompt_tokens"] = _mean([usage.prompt_tokens for usage in usages])
        row["completion_tokens"] = _mean([usage.completion_tokens for usage in usages])
        rows.append(row)

    columns: dict[str, Style] = dict.fromkeys(["tasks", "episodes", "invalid"], "count")
    columns |= dict.fromkeys(measures, "percent")
    columns |= {"steps": "number", "prompt_tokens": "count", "completion_tokens": "count"}
    return Table("Scores", columns, rows, [note for group in groups for note in _notes(group, ks)])


def differences(groups: Sequence[Group]) -> Table:
    rows, notes = [], []
    for before, after in pairs(groups):
        shared = _shared(before, after)
        baseline = before.model if before.suite == after.suite else f"{before.model} in {before.suite}"
        if before.harness != after.harness:
            baseline += f" with {before.origin.profile}"
        row = _named(after) | {"baseline": baseline, "tasks": len(shared)}
        gains = [_score(new) - _score(old) for old, new in shared]
        row |= with_interval("score", estimate(gains, least=-1))
        row |= with_interval("pass@1", gain(before, after))
        rows.append(row | {"better": sum(g > 1e-9 for g in gains), "worse": sum(g < -1e-9 for g in gains)})
        if unequal := _unequal(before.settings, after.settings):
            notes.append(f"{_title(after)}: its baseline, {baseline}, had another {unequal}.")
        if regraded := sum(
            len({e.origin.digests.get("verify") for e in a + b} - {None}) > 1 for a, b in shared
        ):
            notes.append(f"{_title(after)}: tasks on which {baseline} had another verifier: {regraded}.")
    columns: dict[str, Style] = {"baseline": "text", "tasks": "count", "score": "points", "pass@1": "points"}
    return Table("Paired differences", columns | {"better": "count", "worse": "count"}, rows, notes)


def gain(before: Group, after: Group) -> Estimate:
    """In pass@1, on the tasks that both have."""
    return estimate([_success(new) - _success(old) for old, new in _shared(before, after)], least=-1)


def behaviour(groups: Sequence[Group]) -> Table:
    return _shares("Behaviour", groups, MEASURES)


def tools(groups: Sequence[Group]) -> Table:
    seen = {key for group in groups for episode in group.episodes for key in episode.behaviour}
    return _shares(
        "Calls by kind of tool",
        groups,
        {k: (f"kind {k}", "calls") for k in TOOL_KINDS if f"kind {k}" in seen},
    )


def _shared(before: Group, after: Group) -> list[tuple[list[Summary], list[Summary]]]:
    return [(before.tasks[key], tries) for key, tries in after.tasks.items() if key in before.tasks]


def _shares(title: str, groups: Sequence[Group], measures: Mapping[str, tuple[str, str]]) -> Table:
    rows = []
    for group in groups:
        counts: Counter[str] = Counter()
        for episode in group.episodes:
            counts.update(episode.behaviour if episode.valid and episode.steps else {})
        row = _named(group)
        for name, (part, whole) in measures.items():
            share = counts[part] / counts[whole] if counts[whole] else None
            row |= {name: share, f"{name}_count": counts[part], f"{name}_of": counts[whole]}
        rows.append(row)
    return Table(title, dict.fromkeys(measures, "share"), rows if measures else [])


def _notes(group: Group, ks: Sequence[int]) -> Iterator[str]:
    name = _title(group)
    if mixed := [key for key, values in group.settings.items() if len(values) > 1]:
        yield f"{name}: its episodes differ in {', '.join(mixed)}."
    if group.cell and len(group.episodes) < group.cell.planned:
        yield f"{name}: unfinished, with {len(group.episodes)} of {group.cell.planned} episodes."
    if group.cell and group.cell.judge:
        yield f"{name}: the judge was {group.cell.judge}."
    if lost := len({episode.task for episode in group.episodes}) - len(group.tasks):
        yield f"{name}: tasks left out for having no valid episode: {lost}."
    if retries := sum(episode.retries for episode in group.episodes):
        yield f"{name}: invalid tries that were played again: {retries}."
    valid = [episode for episode in group.episodes if episode.valid]
    if errors := [e.error for e in valid if e.error and e.outcome == "finished"]:
        yield f"{name}: episodes that could not be graded in full: {len(errors)}, as in {errors[0][:200]!r}."
    if unfit := sum(e.outcome == "context_limit" and e.steps == 1 for e in valid):
        yield f"{name}: episodes whose first request filled the model's context: {unfit}."
    for k in ks:
        if few := sum(len(tries) < k for tries in group.tasks.values()):
            yield f"{name}: tasks left out of pass@{k} and pass^{k} for too few valid episodes: {few}."


def _unequal(a: Mapping[str, set[str]], b: Mapping[str, set[str]]) -> str:
    return ", ".join(key for key in a if key in b and key != "home" and a[key] != b[key])


def _title(group: Group) -> str:
    return f"{group.model} in {group.place}"


def _named(group: Group) -> Row:
    origin = group.origin
    harness = {"harness": origin.harness, "version": origin.harness_version, "profile": origin.profile}
    return {"model": group.model, **harness, "suite": group.suite}


def with_interval(name: str, found: Estimate | None) -> Row:
    return dict(zip([name, f"{name}_low", f"{name}_high"], found or [None] * 3, strict=True))


def _of_tries(measure: Callable[[int, int, int], float], k: int, tries: Sequence[Summary]) -> float:
    return measure(len(tries), sum(episode.success for episode in tries), k)


def _score(tries: Sequence[Summary]) -> float:
    return fmean(episode.score for episode in tries)


def _success(tries: Sequence[Summary]) -> float:
    return fmean(episode.success for episode in tries)


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
