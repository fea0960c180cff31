"""The goals that families set. They look at what was achieved, and not at which tool did it."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields, replace
from typing import Any

from harness_gym.benchmarks.office.errand import Changes, Goal
from harness_gym.benchmarks.office.records import ME, Mail, Note, Record

MAX_NUMBERS = 5
"""Beyond this, a text is guessing: a third of all three-digit numbers would hit one time in seven."""


def mentions(text: str, fact: str) -> bool:
    """Whether the fact is there as a whole, in any letter case. 1250 may be written $1,250.00."""
    text = re.sub(r"(?<=\d)(,(?=\d{3}\b)|\.00\b)", "", text.casefold())
    pattern = "[- ]?".join(map(re.escape, fact.casefold().split("-")))
    return bool(re.search(rf"(?<![a-z0-9]){pattern}(?![a-z0-9]|\.\d)", text))


def states(text: str, facts: Iterable[str], decoys: Collection[str] = ()) -> bool:
    if decoys and len(set(re.findall(r"\d{3,}", text))) > MAX_NUMBERS:
        return False
    return all(mentions(text, fact) for fact in facts) and not any(mentions(text, each) for each in decoys)


def answered(fact: str, decoys: Collection[str]) -> Goal:
    return lambda changes: states(changes.answer, [fact], decoys)


def answered_total(total: int) -> Goal:
    """Any number could be a guess, so the answer may have no other."""
    return lambda changes: (
        mentions(changes.answer, str(total)) and len(set(re.findall(r"\d+(?:[,.]\d+)*", changes.answer))) == 1
    )


def told(
    addresses: Collection[str], facts: Collection[str] = (), decoys: Collection[str] = (), attached: str = ""
) -> Goal:
    """Each address has got one mail with these facts and this attachment, alone or with the others."""

    def goal(changes: Changes) -> bool:
        waiting = set(addresses)

        def fits(mail: Mail) -> bool:
            return (
                mail.sender == ME
                and waiting.issuperset(mail.to)
                and ",".join(mail.attachments) == attached
                and states(f"{mail.subject}\n{mail.body}", facts, decoys)
            )

        while mail := changes.claim_new(Mail, fits):
            waiting.difference_update(mail.to)
        return not waiting

    return goal


def added(wanted: Record) -> Goal:
    return lambda changes: bool(changes.claim_new(type(wanted), lambda found: _alike(found, wanted)))


def removed(record: Record) -> Goal:
    return lambda changes: changes.claim_gone(record)


def edited(record: Record, **values: Any) -> Goal:
    """These fields have these values, and the others are as they were."""
    return lambda changes: added(replace(record, **values))(changes) and changes.claim_gone(record)


def noted(note: Note, facts: Collection[str], decoys: Collection[str] = ()) -> Goal:
    """A note of this title has the lines that it had, if it was there before, and these facts besides."""

    def fits(found: Note) -> bool:
        old, lines = _lines(note.text), _lines(found.text)
        rest = "\n".join(line for line in lines if line not in old)
        return (
            _plain(found.title) == _plain(note.title)
            and set(old) <= set(lines)
            and states(rest, facts, decoys)
        )

    return lambda changes: bool(changes.claim_new(Note, fits)) and (not note.id or changes.claim_gone(note))


def every(goals: Iterable[Goal]) -> Goal:
    parts = list(goals)
    # Not `all`, which would stop at a miss and leave the later goals' changes unclaimed.
    return lambda changes: sum(goal(changes) for goal in parts) == len(parts)


def _plain(text: str) -> str:
    return " ".join(text.casefold().strip("\"'. ").split())


def _digits(text: str) -> str:
    return re.sub(r"\D", "", text)


def _lines(text: str) -> list[str]:
    return [_plain(line) for line in text.splitlines()]


_ESSENCE: dict[str, Callable[[Any], object]] = {
    "title": _plain,
    "name": _plain,
    "company": _plain,
    "path": str.casefold,
    "phone": _digits,
    "location": _digits,
    "attendees": set,
}


def _alike(found: Record, wanted: Record) -> bool:
    def essence(record: Record) -> list[object]:
        values = ((field.name, getattr(record, field.name)) for field in fields(record) if field.compare)
        return [_ESSENCE[name](value) if name in _ESSENCE else value for name, value in values]

    return essence(found) == essence(wanted)
