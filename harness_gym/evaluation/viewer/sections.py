"""The parts of the page that are written here and not by its script: the tables and the charts."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from harness_gym.episodes.display import count, interval_bar, text
from harness_gym.evaluation import scores
from harness_gym.evaluation.groups import Group, pairs
from harness_gym.evaluation.tables import Row, Style, Table, label
from harness_gym.evaluation.viewer.charts import LEAST_SAMPLE, Curve, before_and_after, line_chart
from harness_gym.evaluation.viewer.contents import Contents, Source
from harness_gym.evaluation.viewer.curves import read_curves

_TOP_CURVES, _MAX_NAMED_POINTS = 3, 4
_MEANINGS = {
    "pass@1": "tries that succeed",
    "gain": "points of pass@1",
    "score": "with partial credit",
    "tasks": "scored",
    "episodes": "valid",
    "invalid": "not scored",
    "steps": "model calls",
    "prompt_tokens": "per episode",
    "completion_tokens": "per episode",
}


def sections(contents: Contents) -> dict[str, str]:
    """Markup, by the id of the element that shows it."""
    sources = {source.group: source for source in contents.sources if source.group}
    groups = list(sources)
    table, behaviour = scores.scores(groups, contents.ks), scores.behaviour(groups)
    baselines = _baselines(groups)
    curves = [*_by_version(groups, table), *(read_curves(contents.root) if contents.root else ())]
    top = [curve for curve in sorted(curves, key=_interest) if len(curve.points) > 1][:_TOP_CURVES]
    tables = scores.differences(groups), behaviour, scores.tools(groups)
    return {
        "scores": _scores(table, sources, baselines) if groups else "",
        "curves": _charts("Learning curves", top),
        "changes": _changes(dict(zip(groups, behaviour.rows, strict=True)), baselines),
        "tables": "".join(f'<div class="card">{each._repr_html_()}</div>' for each in tables if each.rows),
        "all-curves": _charts("Every metric", sorted(curves, key=lambda curve: len(curve.points) == 1)),
    }


def _baselines(groups: Sequence[Group]) -> dict[Group, Group]:
    """The first that each is compared with: of its own suite, unless rollouts have a folder each."""
    suites: dict[str | None, list[Group]] = {}
    sizes = Counter(group.suite for group in groups)
    for group in groups:
        suites.setdefault(group.suite if sizes[group.suite] > 1 or _is_stage(group) else None, []).append(
            group
        )
    found: dict[Group, Group] = {}
    for before, after in (pair for suite in suites.values() for pair in pairs(suite)):
        found.setdefault(after, before)
    return found


def _is_stage(group: Group) -> bool:
    return not group.cell and group.model != group.origin.model


def _scores(table: Table, sources: Mapping[Group, Source], baselines: Mapping[Group, Group]) -> str:
    rows = {g: row | _gain(baselines.get(g), g) for g, row in zip(sources, table.rows, strict=True)}
    columns: dict[str, Style] = (
        {"pass@1": "percent", "gain": "points"} if baselines else {"pass@1": "percent"}
    )
    columns |= {key: style for key, style in table.columns.items() if style == "percent"} | dict(
        table.columns
    )
    shown = Table(table.title, columns, list(rows.values()))
    head = "".join(f"<th>{label(key)}<small>{_meaning(key)}</small></th>" for key in columns)
    shared = _shared_facts(list(sources))
    body = "".join(_score_row(shown, row, sources[group], shared) for group, row in rows.items())
    legend = "Brackets and the lines on bars are 95% intervals over tasks."
    legend += " A gain is over the first row that has the same tasks, taken task by task." * bool(baselines)
    return (
        f"<h2>Scores <small>{text(' · '.join(shared))}</small></h2>{''.join(_headlines(rows, baselines))}"
        f'<div class="wide"><table><thead><tr><th></th><th></th>{head}</tr></thead><tbody>{body}</tbody>'
        f"</table></div>{''.join(map(_note, [legend, *table.notes]))}"
    )


def _shared_facts(groups: Sequence[Group]) -> list[str]:
    """They are said once, above the table."""
    policies = {group.origin.policy for group in groups if _is_stage(group)}
    kinds = policies, {group.harness for group in groups}, {group.suite for group in groups}
    return [fact for facts in kinds if len(facts) == 1 for fact in facts if fact]


def _score_row(table: Table, row: Row, source: Source, shared: Sequence[str]) -> str:
    group = source.group
    assert group
    link = f'<a href="#episodes?source={source.id}">{text(group.model)}</a>'
    weights = [group.origin.policy, f"v{group.origin.policy_version}"] if _is_stage(group) else []
    about = " · ".join(fact for fact in [*weights, group.harness, group.suite] if fact and fact not in shared)
    ends = [row[f"pass@1{end}"] for end in ("", "_low", "_high")]
    bar = "" if None in ends else interval_bar(*ends)
    cells = "".join("<td>{} <small>{}</small></td>".format(*table.cell(row, key)) for key in table.columns)
    return f"<tr><td>{link}<small>{text(about)}</small></td><td>{bar}</td>{cells}</tr>"


def _gain(before: Group | None, after: Group) -> Row:
    found = scores.gain(before, after) if before else [None] * 3
    return dict(zip(["gain", "gain_low", "gain_high"], found, strict=True))


def _meaning(key: str) -> str:
    k = key[len("pass@") :]
    return _MEANINGS.get(key) or (f"any of {k} tries" if "@" in key else f"all of {k} tries")


def _headlines(rows: Mapping[Group, Row], baselines: Mapping[Group, Group]) -> Iterator[str]:
    for before, after in _ends(baselines).items():
        row, tasks = rows[after], count(len(before.tasks.keys() & after.tasks.keys()), "task")
        tone = "passed" if row["gain_low"] > 0 else "failed" if row["gain_high"] < 0 else ""
        gain, low, high = (f"{100 * row[key]:+z.1f}" for key in ("gain", "gain_low", "gain_high"))
        versus = f"from “{before.model}” to “{after.model}”"
        if before.model == after.model:
            versus = f"from {before.harness} on {before.suite} to {after.harness} on {after.suite}"
        where = f" ({', '.join(filter(None, [after.harness, after.suite]))})" * (len(_ends(baselines)) > 1)
        doubt = "" if tone else " That may be chance."
        yield (
            f'<p class="headline"><b class="{tone}">{gain} points</b> of pass@1 {text(versus + where)}. '
            f"On {tasks}, the 95% interval is {low} to {high}.{doubt}</p>"
        )


def _ends(baselines: Mapping[Group, Group]) -> dict[Group, Group]:
    """Each first baseline, and the last group that is compared with it."""
    return {before: after for after, before in baselines.items() if before not in baselines}


def _by_version(groups: Sequence[Group], table: Table) -> Iterator[Curve]:
    series: dict[tuple[str, str, str], dict[int, tuple[Group, Row]]] = {}
    for group, row in zip(groups, table.rows, strict=True):
        if isinstance(version := group.origin.policy_version, int) and row["pass@1"] is not None:
            key = group.origin.policy, group.origin.harness, group.suite
            series.setdefault(key, {}).setdefault(version, (group, row))
    for (_, harness, suite), found in ((key, found) for key, found in series.items() if len(found) > 1):
        versions = sorted(found)
        names, rows = [found[v][0].model for v in versions], [found[v][1] for v in versions]
        is_named = len(names) <= _MAX_NAMED_POINTS and all(_is_stage(g) for g, _ in found.values())
        yield Curve(
            f"pass@1 in {harness}" + (f": {suite}" if suite else ""),
            "policy version",
            list(zip(range(len(rows)) if is_named else versions, [r["pass@1"] for r in rows], strict=True)),
            [(row["pass@1_low"], row["pass@1_high"]) for row in rows],
            names if is_named else (),
        )


def _interest(curve: Curve) -> tuple[bool, bool]:
    return not curve.is_rate, not curve.title.endswith((": reward", ": loss"))


def _charts(title: str, curves: Sequence[Curve]) -> str:
    return f'<h2>{title}</h2><div class="charts">{"".join(map(line_chart, curves))}</div>' * bool(curves)


def _changes(rows: Mapping[Group, Row], baselines: Mapping[Group, Group]) -> str:
    tables = [
        _note(" on ".join(filter(None, [after.harness, after.suite])))
        + f'<div class="wide">{before_and_after(rows[before], rows[after])}</div>'
        for before, after in _ends(baselines).items()
    ]
    note = _note(f"With fewer than {LEAST_SAMPLE} cases, only the counts are given.")
    return f"<h2>Behaviour before and after</h2>{''.join(tables)}{note}" * bool(tables)


def _note(words: str) -> str:
    return f'<p class="note">{text(words)}</p>'
