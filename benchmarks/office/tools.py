"""The office as the agent sees it. Every task has these same tools."""

import datetime
import re
from dataclasses import replace
from typing import Any, Literal

from harness_gym.benchmarks.office.records import ME, Contact, Event, File, Mail, Note, clock
from harness_gym.benchmarks.office.store import Store

_ADDRESS = re.compile(r"(?:[^<>@]*<)?([\w.+-]+@[\w.-]+)>?")


class Office(Store):
    def mail_search(self, query: str = "") -> str:
        """List mails with all these words, newest first."""
        return self.search(Mail, query)

    def mail_open(self, id: str) -> str:
        """Read a mail."""
        return self.put(replace(self.get(Mail, id), unread=False)).searched

    def mail_send(self, to: str, subject: str, body: str, attach: str = "") -> str:
        """Send a mail. to: addresses, attach: drive paths, both comma-separated."""
        recipients = _addresses(to)
        if not recipients:
            raise ValueError("Give at least one address.")
        paths = tuple(sorted({self._file(path).path for path in _items(attach)}))
        self.put(Mail(ME, recipients, self.today, subject, body, paths, "sent"))
        return f"Sent to {', '.join(recipients)}."

    def mail_reply(self, id: str, body: str, attach: str = "") -> str:
        """Reply to a mail's sender."""
        mail = self.get(Mail, id)
        to = ",".join(mail.to) if mail.sender == ME else mail.sender
        return self.mail_send(to, f"Re: {mail.subject}", body, attach)

    def mail_forward(self, id: str, to: str, body: str = "") -> str:
        """Forward a mail."""
        mail = self.get(Mail, id)
        quoted = f"{body}\n\nFrom {mail.sender}:\n{mail.body}".lstrip()
        return self.mail_send(to, f"Fwd: {mail.subject}", quoted, ",".join(mail.attachments))

    def mail_move(self, id: str, folder: Literal["inbox", "archive", "trash"]) -> str:
        """Move a mail."""
        mail = self.get(Mail, id)
        if mail.sender == ME:
            raise ValueError("Sent mail cannot be moved.")
        self.put(replace(mail, folder=folder))
        return f"Moved to {folder}."

    def calendar_search(self, query: str = "") -> str:
        """List events with all these words, or on a date (YYYY-MM-DD)."""
        return self.search(Event, query)

    def calendar_save(
        self,
        id: str = "",
        title: str = "",
        date: str = "",
        start: str = "",
        minutes: int = 0,
        attendees: str = "",
        location: str = "",
    ) -> str:
        """Add an event or, with id, replace the given fields. start: HH:MM. attendees: addresses."""
        if not 0 <= minutes <= 1440:
            raise ValueError("minutes must be from 1 to 1440.")
        given = _given(title=title.strip(), date=date and _date(date), start=start and _time(start))
        given |= _given(minutes=minutes, attendees=_addresses(attendees), location=location.strip())
        if not id and not given.keys() >= {"title", "date", "start", "minutes"}:
            raise ValueError("A new event needs title, date, start and minutes.")
        return self.put(replace(self.get(Event, id), **given) if id else Event(**given)).row

    def calendar_delete(self, id: str) -> None:
        """Delete an event. Nobody is notified."""
        del self.records[self.get(Event, id).id]

    def contacts_search(self, query: str = "") -> str:
        """List contacts with all these words."""
        return self.search(Contact, query)

    def contacts_save(
        self, id: str = "", name: str = "", email: str = "", phone: str = "", company: str = ""
    ) -> str:
        """Add a contact or, with id, replace the given fields."""
        address = ", ".join(_addresses(email))
        given = _given(name=name.strip(), email=address, phone=phone.strip(), company=company.strip())
        if not id and "name" not in given:
            raise ValueError("A new contact needs a name.")
        return self.put(replace(self.get(Contact, id), **given) if id else Contact(**given)).row

    def contacts_delete(self, id: str) -> None:
        """Delete a contact."""
        del self.records[self.get(Contact, id).id]

    def notes_search(self, query: str = "") -> str:
        """Read the notes with all these words."""
        return self.search(Note, query)

    def notes_save(self, title: str, text: str) -> str:
        """Add a note, or replace the text of the one with this title."""
        if not (title := title.strip()):
            raise ValueError("A note needs a title.")
        old = next((note for note in self.all(Note) if note.title.casefold() == title.casefold()), None)
        self.put(replace(old, text=text) if old else Note(title, text))
        return "Replaced." if old else "Added."

    def drive_search(self, query: str = "") -> str:
        """List drive files with all these words."""
        return self.search(File, query)

    def drive_open(self, path: str) -> str:
        """Read a drive file."""
        return self._file(path).text

    def drive_move(self, path: str, new_path: str) -> None:
        """Move or rename a drive file."""
        file, new_path = self._file(path), _path(new_path)
        if not new_path or new_path.endswith("/") or "," in new_path:
            raise ValueError("new_path must end in a file name, and have no comma.")
        if any(other.path.casefold() == new_path.casefold() for other in self.all(File) if other is not file):
            raise ValueError("There is a file at new_path already.")
        self.put(replace(file, path=new_path))

    def drive_delete(self, path: str) -> None:
        """Delete a drive file."""
        del self.records[self._file(path).id]

    def _file(self, path: str) -> File:
        wanted = _path(path).casefold()
        for file in self.all(File):
            if file.path.casefold() == wanted:
                return file
        raise LookupError("The drive has no file at this path. Search for it first.")


TOOLS = tuple(method for name, method in vars(Office).items() if not name.startswith("_"))


def _given(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _items(text: str) -> list[str]:
    if len(text) > 1000:
        raise ValueError("The list is too long.")
    return [item.strip() for item in re.split("[,;]", text) if item.strip()]


def _addresses(text: str) -> tuple[str, ...]:
    matches = [_ADDRESS.fullmatch(item) for item in _items(text)]
    if not all(matches):
        raise ValueError("Give mail addresses, with commas between them. contacts_search finds them.")
    return tuple(sorted({match[1].lower() for match in matches if match}))


def _date(text: str) -> str:
    try:
        return datetime.date.fromisoformat(text.strip()).isoformat()
    except ValueError:
        raise ValueError("date must be a real date, as YYYY-MM-DD.") from None


def _time(text: str) -> str:
    if not (match := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(:00)?", text.strip())):
        raise ValueError("start must be a time from 00:00 to 23:59.")
    return clock(int(match[1]) * 60 + int(match[2]))


def _path(text: str) -> str:
    return text.strip().lstrip("/")
