"""The scores as the first screen has them: the gain in a sentence, and what each column means."""

from collections import Counter
from collections.abc import Mapping, Sequence

from harness_gym.episodes.display import count, interval_bar, text
from harness_gym.evaluation.groups import Group, pairs
from harness_gym.evaluation.scores import gain, with_interval
from harness_gym.evaluation.tables import Row, Style, Table, label
from harness_gym.evaluation.viewer.stages import is_stage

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
_INTERVALS = "Brackets and the lines on bars are 95% intervals over tasks."
_GAINS = " A gain is taken task by task, over the first row with the same tasks and harness."


def baselines_of(groups: Sequence[Group]) -> dict[Group, Group]:
    """The first that each is compared with: of its own suite, unless rollouts have a folder each."""
    sizes = Counter(group.suite for group in groups)
    suites: dict[str | None, list[Group]] = {}
    for group in groups:
        is_alone = sizes[group.suite] == 1 and not is_stage(group)
        suites.setdefault(None if is_alone else group.suite, []).append(group)
    found: dict[Group, Group] = {}
    for before, after in (pair for suite in suites.values() for pair in pairs(suite)):
        found.setdefault(after, before)
    return found


def first_and_last(baselines: Mapping[Group, Group]) -> dict[Group, Group]:
    """Each baseline that has none itself, and the last group that is compared with it."""
    return {before: after for after, before in baselines.items() if before not in baselines}


def scoreboard(scores: Table, ids: Mapping[Group, str], baselines: Mapping[Group, Group]) -> str:
    """`ids` has the group of each row, with the id of its episodes' source."""
    rows = {
        group: row | with_interval("gain", gain(baselines[group], group) if group in baselines else None)
        for group, row in zip(ids, scores.rows, strict=True)
    }
    columns: dict[str, Style] = {"pass@1": "percent"}
    if baselines:
        columns["gain"] = "points"
    columns |= sorted(scores.columns.items(), key=lambda column: column[1] != "percent")
    table, shared = Table(scores.title, columns, list(rows.values())), _shared_facts(list(ids))

    ends = first_and_last(baselines)
    headlines = (_headline(before, after, rows[after], len(ends) > 1) for before, after in ends.items())
    head = "".join(f"<th>{label(key)}<small>{_meaning(key)}</small></th>" for key in columns)
    body = "".join(f"<tr>{_name(g, ids[g], shared)}{_cells(table, row)}</tr>" for g, row in rows.items())
    notes = [_INTERVALS + _GAINS * bool(baselines), *scores.notes]
    return (
        f"<h2>Scores <small>{text(' · '.join(shared))}</small></h2>{''.join(headlines)}"
        f'<div class="wide"><table><thead><tr><th></th><th></th>{head}</tr></thead><tbody>{body}</tbody>'
        "</table></div>" + "".join(f'<p class="note">{text(note)}</p>' for note in notes)
    )


def _headline(before: Group, after: Group, row: Row, is_one_of_several: bool) -> str:
    tone = "passed" if row["gain_low"] > 0 else "failed" if row["gain_high"] < 0 else ""
    mean, low, high = (f"{100 * row[key]:+z.1f}" for key in ("gain", "gain_low", "gain_high"))
    versus = f"from “{before.model}” to “{after.model}”"
    if before.model == after.model:
        versus = f"from {before.place} to {after.place}"
    elif is_one_of_several:
        versus += f" in {after.place}"
    tasks = count(len(before.tasks.keys() & after.tasks.keys()), "task")
    return (
        f'<p class="headline"><b class="{tone}">{mean} points</b> of pass@1 {text(versus)}. '
        f"On {tasks}, the 95% interval is {low} to {high}.{'' if tone else ' That may be chance.'}</p>"
    )


def _shared_facts(groups: Sequence[Group]) -> list[str]:
    """They are said once, above the table."""
    policies = {group.origin.policy for group in groups if is_stage(group)}
    kinds = policies, {group.harness for group in groups}, {group.suite for group in groups}
    return [fact for facts in kinds if len(facts) == 1 for fact in facts if fact]


def _meaning(key: str) -> str:
    k = key[len("pass@") :]
    return _MEANINGS.get(key) or (f"any of {k} tries" if "@" in key else f"all of {k} tries")


def _name(group: Group, id: str, shared: Sequence[str]) -> str:
    weights = [group.origin.policy, f"v{group.origin.policy_version}"] if is_stage(group) else []
    about = " · ".join(fact for fact in [*weights, group.harness, group.suite] if fact and fact not in shared)
    return f'<td><a href="#episodes?source={id}">{text(group.model)}</a><small>{text(about)}</small></td>'


def _cells(table: Table, row: Row) -> str:
    ends = [row[f"pass@1{end}"] for end in ("", "_low", "_high")]
    cells = ("<td>{} <small>{}</small></td>".format(*table.cell(row, key)) for key in table.columns)
    return f"<td>{'' if None in ends else interval_bar(*ends)}</td>{''.join(cells)}"
