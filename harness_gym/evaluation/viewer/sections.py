"""The parts of the page that are written here and not by its script: the tables and the charts."""

from collections.abc import Iterator, Mapping, Sequence

from harness_gym.episodes.display import text
from harness_gym.evaluation import scores
from harness_gym.evaluation.groups import Group
from harness_gym.evaluation.tables import Row, Table
from harness_gym.evaluation.viewer.charts import LEAST_SAMPLE, Curve, before_and_after, line_chart
from harness_gym.evaluation.viewer.contents import Contents
from harness_gym.evaluation.viewer.curves import read_curves
from harness_gym.evaluation.viewer.scoreboard import baselines_of, first_and_last, scoreboard
from harness_gym.evaluation.viewer.stages import is_stage

_TOP_CURVES, _MAX_NAMED_POINTS = 3, 4


def sections(contents: Contents) -> dict[str, str]:
    """Markup, by the id of the element that shows it."""
    ids = {source.group: source.id for source in contents.sources if source.group}
    groups = list(ids)
    table, behaviour = scores.scores(groups, contents.ks), scores.behaviour(groups)
    baselines = baselines_of(groups)
    curves = [*_by_version(groups, table), *(read_curves(contents.root) if contents.root else ())]
    top = [curve for curve in sorted(curves, key=_interest) if len(curve.points) > 1][:_TOP_CURVES]
    tables = scores.differences(groups), behaviour, scores.tools(groups)
    return {
        "scores": scoreboard(table, ids, baselines) if groups else "",
        "curves": _charts("Learning curves", top),
        "changes": _changes(dict(zip(groups, behaviour.rows, strict=True)), baselines),
        "tables": "".join(f'<div class="card">{each._repr_html_()}</div>' for each in tables if each.rows),
        "all-curves": _charts("Every metric", sorted(curves, key=lambda curve: len(curve.points) == 1)),
    }


def _by_version(groups: Sequence[Group], table: Table) -> Iterator[Curve]:
    series: dict[tuple[str, str, str], dict[int, tuple[Group, Row]]] = {}
    for group, row in zip(groups, table.rows, strict=True):
        if isinstance(version := group.origin.policy_version, int) and row["pass@1"] is not None:
            key = group.origin.policy, group.origin.harness, group.suite
            series.setdefault(key, {}).setdefault(version, (group, row))
    for (_, harness, suite), found in ((key, found) for key, found in series.items() if len(found) > 1):
        versions = sorted(found)
        names, rows = [found[v][0].model for v in versions], [found[v][1] for v in versions]
        is_named = len(names) <= _MAX_NAMED_POINTS and all(is_stage(g) for g, _ in found.values())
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
        _note(after.place) + f'<div class="wide">{before_and_after(rows[before], rows[after])}</div>'
        for before, after in first_and_last(baselines).items()
    ]
    note = _note(f"With fewer than {LEAST_SAMPLE} cases, only the counts are given.")
    return f"<h2>Behaviour before and after</h2>{''.join(tables)}{note}" * bool(tables)


def _note(words: str) -> str:
    return f'<p class="note">{text(words)}</p>'
