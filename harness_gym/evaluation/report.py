"""The results of a set of episodes."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness_gym import storage
from harness_gym.episodes import Episode, make_folder
from harness_gym.episodes.display import text
from harness_gym.errors import UsageError, unknown, whole_number
from harness_gym.evaluation import scores, viewer
from harness_gym.evaluation.folder import Folder
from harness_gym.evaluation.groups import Group, gather
from harness_gym.evaluation.summary import Summary
from harness_gym.evaluation.tables import Table

SUFFIXES = ".html", ".md", ".json", ".csv"
_VERSION = 1


class Report:
    """The scores and behaviour of a set of episodes. Print it, show it in a notebook, or save it.

    The episodes that a trainer kept count in no table. They are in the HTML file.

    Args:
        episodes: Episodes, or the folder of a rollout, an evaluation, a training run or a Harbor job.
        k: The k of pass@k and pass^k. By default it is the most tries that any task has.

    Attributes:
        scores (Table): Each model's scores in each env and suite, with their intervals.
        differences (Table): The differences between models, taken task by task.
        behaviour (Table): How each model works, such as how often it repeats a call that failed.
        tools (Table): The share of calls that goes to each kind of tool.
    """

    def __init__(
        self,
        episodes: str | os.PathLike[str] | Iterable[Episode] | Iterable[Group],
        *,
        k: int | Sequence[int] | None = None,
    ) -> None:
        self._folder = Path(episodes).expanduser() if isinstance(episodes, str | os.PathLike) else None
        self._groups, self._unscored = _from_folder(self._folder) if self._folder else _grouped(episodes)
        if not (self._groups or self._unscored or (self._folder and viewer.curve_files(self._folder))):
            where = f" in {self._folder}" if self._folder else ""
            raise UsageError(
                f"There are no episodes{where}. Pass the `out` of a rollout, an eval or a training, once one "
                "of its episodes has ended."
            )
        self._ks = checked_ks(k)
        self.scores = scores.scores(self._groups, self._ks)
        self.differences = scores.differences(self._groups)
        self.behaviour = scores.behaviour(self._groups)
        self.tools = scores.tools(self._groups)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the report to a file, whose suffix chooses the form: .html, .md, .json or .csv.

        HTML has every episode too. `x.csv` holds the scores, and the other tables go beside it, as
        `x-behaviour.csv` and so on.
        """
        path = Path(path).expanduser()
        match path.suffix.lower():
            case ".html":
                title = self._folder.resolve().name if self._folder else path.stem
                contents = viewer.Contents(title, self._folder, self._groups, self._unscored, self._ks)
                files = {path: viewer.single_file(contents)}
            case ".md":
                files = {
                    path: "\n".join(table.to_markdown() for table in self._tables.values() if table.rows)
                }
            case ".json":
                rows = {name: table.rows for name, table in self._tables.items()}
                notes = [note for table in self._tables.values() for note in table.notes]
                record = {**storage.header("report", _VERSION), **rows, "notes": notes}
                files = {path: json.dumps(record, indent=2) + "\n"}
            case ".csv":
                files = {
                    path if name == "scores" else path.with_stem(f"{path.stem}-{name}"): table.to_csv()
                    for name, table in self._tables.items()
                    if table.rows
                }
            case _:
                raise unknown("suffix", path.suffix, SUFFIXES)
        make_folder(path.parent)
        try:
            for file, content in files.items():
                storage.write_atomically(file, content.encode())
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
        return path

    @property
    def _tables(self) -> dict[str, Table]:
        return {name: getattr(self, name) for name in ("scores", "differences", "behaviour", "tools")}

    def _repr_html_(self) -> str:
        tables = [table._repr_html_() for table in self._tables.values() if table.rows]
        return "".join(tables) or f"<p>{text(self)}</p>"

    def __repr__(self) -> str:
        tables = [repr(table) for table in (self.scores, self.differences, self.behaviour) if table.rows]
        return "\n\n".join(tables) or (
            "There are no scores, since a trainer's own episodes count in no table. "
            'To see them and the learning curves, call save("report.html").'
        )


def checked_ks(k: int | Sequence[int] | None) -> list[int]:
    ks = [] if k is None else list(k) if isinstance(k, Iterable) else [k]
    return sorted({whole_number("k", number) for number in ks})


def _from_folder(root: Path) -> tuple[list[Group], list[Summary]]:
    folder = Folder(root)
    folder.read()
    return folder.grouped()


def _grouped(source: object) -> tuple[list[Group], list[Summary]]:
    items = list(source) if isinstance(source, Iterable) else [source]
    if all(isinstance(item, Group) for item in items):
        return [item for item in items if isinstance(item, Group)], []
    episodes = [Summary.of(item, None) for item in items if isinstance(item, Episode)]
    if len(episodes) < len(items):
        raise UsageError("A report is of episodes, as hg.rollout returns them, or of one folder.")
    return gather((e, "", None) for e in episodes if e.is_scored), [e for e in episodes if not e.is_scored]
