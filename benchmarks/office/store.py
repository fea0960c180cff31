"""The records of one episode, kept within bounds whatever the policy asks for."""

from collections.abc import Iterable
from dataclasses import astuple, replace
from typing import TypeVar

from harness_gym.benchmarks.office.records import Mail, Record

R = TypeVar("R", bound=Record)

MAX_RECORDS = 200
MAX_RECORD_CHARACTERS = 4000
MAX_LISTING_CHARACTERS = 8000


class Store:
    """`before` stays as the episode began."""

    def __init__(self, records: Iterable[Record], today: str) -> None:
        self.before = tuple(records)
        self.records = {record.id: record for record in self.before}
        self.today = today
        self._last_number = 1000

    def all(self, kind: type[R]) -> list[R]:
        return [record for record in self.records.values() if isinstance(record, kind)]

    def get(self, kind: type[R], id: str) -> R:
        record = self.records.get(id.strip().lower())
        if not isinstance(record, kind):
            raise LookupError(f"No {kind.__name__.lower()} has this id. Search for it first.")
        return record

    def put(self, record: R) -> R:
        """Replace the record with this id, or add one that has no id."""
        if not record.id:
            if len(self.records) >= MAX_RECORDS:
                raise ValueError("The account is full.")
            self._last_number += 1
            record = replace(record, id=id_for(type(record), self._last_number))
        if sum(len(str(value)) for value in astuple(record)) > MAX_RECORD_CHARACTERS:
            raise ValueError(f"Too long: the limit is {MAX_RECORD_CHARACTERS} characters in all.")
        self.records[record.id] = record
        return record

    def search(self, kind: type[Record], query: str) -> str:
        """The rows of those that have every word. Their order gives nothing away; mail is newest first."""
        if len(query) > 200:
            raise ValueError("The query is too long.")
        words = [word.strip("\"',") for word in query.casefold().split()]
        found = [each for each in self.all(kind) if all(word in each.searched.casefold() for word in words)]
        found.sort(key=lambda each: each.row.removeprefix(each.id), reverse=kind is Mail)
        listing = "\n".join(each.row for each in found)
        if len(listing) > MAX_LISTING_CHARACTERS:
            return f"{listing[:MAX_LISTING_CHARACTERS]}\n[There is more. Narrow the query.]"
        return listing or "Nothing has all of these words. An empty query lists everything."


def id_for(kind: type[Record], number: int | str) -> str:
    return f"{kind.__name__[0].lower()}{number}"
