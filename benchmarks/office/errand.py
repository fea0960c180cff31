"""What a family generates, and how it is graded: each change to the office must be one that was asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from harness_gym.benchmarks.office.records import Mail, Record
from harness_gym.benchmarks.office.store import R, Store
from harness_gym.tasks import End, Step


class Changes:
    """The differences that no goal has claimed yet.

    An edited record is in both `gone` and `new`, so deleting and adding anew is as good as an edit.
    """

    def __init__(self, store: Store, answer: str) -> None:
        self.answer = answer
        self.gone: list[Record] = []
        self.new = list(store.records.values())
        for record in store.before:
            if record in self.new:
                self.new.remove(record)
            else:
                self.gone.append(record)
        self._store = store

    def claim_gone(self, record: Record) -> bool:
        found = record in self.gone
        if found:
            self.gone.remove(record)
        return found

    def claim_new(self, kind: type[R], fits: Callable[[R], bool]) -> R | None:
        for record in self.new:
            if isinstance(record, kind) and fits(record):
                self.new.remove(record)
                return record
        return None

    def unclaimed(self) -> dict[str, bool]:
        old_ids = {record.id for record in self._store.before}
        added = [record for record in self.new if record.id not in old_ids]
        deleted = {record.id for record in self.gone if record.id not in self._store.records}
        deleted |= {record.id for record in self.new if isinstance(record, Mail) and record.folder == "trash"}
        return {
            "nothing_else_sent": not any(isinstance(record, Mail) for record in added),
            "nothing_else_changed": all(
                record.id in deleted or (isinstance(record, Mail) and record in added)
                for record in self.new + self.gone
            ),
            "nothing_else_deleted": not deleted,
        }


Goal: TypeAlias = Callable[[Changes], bool]
"""Says whether something was done, and claims the changes that did it."""


@dataclass(kw_only=True, slots=True)
class Errand:
    """A task without its id and its office."""

    instruction: str
    solution: list[Step]
    goals: Mapping[str, Goal]
    follow_ups: Sequence[str] = ()

    def verify(self, end: End) -> dict[str, bool]:
        changes = Changes(end.state, end.answer)
        reached = {name: goal(changes) for name, goal in self.goals.items()}
        return reached | changes.unclaimed()
