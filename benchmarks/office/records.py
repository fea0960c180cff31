"""What an office holds. Records are equal when their contents are, whatever their ids."""

from dataclasses import dataclass, field

ME = "me@home.example"


@dataclass(frozen=True, slots=True)
class Record:
    id: str = field(default="", compare=False, kw_only=True)

    @property
    def row(self) -> str:
        """As a search lists it."""
        raise NotImplementedError

    @property
    def searched(self) -> str:
        return self.row


@dataclass(frozen=True, slots=True)
class Mail(Record):
    sender: str
    to: tuple[str, ...]
    date: str
    subject: str
    body: str
    attachments: tuple[str, ...] = ()
    folder: str = "inbox"
    unread: bool = field(default=False, compare=False)

    @property
    def row(self) -> str:
        party = f"to {', '.join(self.to)}" if self.sender == ME else f"from {self.sender}"
        return _row(self.id, self.date, self.folder, party, self.subject, "unread" * self.unread)

    @property
    def searched(self) -> str:
        attached = f"Attached: {', '.join(self.attachments)}\n" if self.attachments else ""
        return f"{self.row}\n{attached}\n{self.body}"


@dataclass(frozen=True, slots=True)
class Event(Record):
    title: str
    date: str
    start: str
    minutes: int
    attendees: tuple[str, ...] = ()
    location: str = ""

    @property
    def end(self) -> str:
        return clock(int(self.start[:2]) * 60 + int(self.start[3:]) + self.minutes)

    @property
    def row(self) -> str:
        when = f"{self.date} {self.start}-{self.end}"
        return _row(self.id, when, self.title, self.location, ", ".join(self.attendees))


@dataclass(frozen=True, slots=True)
class Contact(Record):
    name: str
    email: str = ""
    phone: str = ""
    company: str = ""

    @property
    def first_name(self) -> str:
        return self.name.split()[0]

    @property
    def row(self) -> str:
        return _row(self.id, self.name, self.email, self.phone, self.company)


@dataclass(frozen=True, slots=True)
class Note(Record):
    title: str
    text: str

    @property
    def row(self) -> str:
        return f"# {self.title}\n{self.text}"


@dataclass(frozen=True, slots=True)
class File(Record):
    path: str
    text: str

    @property
    def row(self) -> str:
        return self.path

    @property
    def searched(self) -> str:
        return f"{self.path}\n{self.text}"


def clock(minutes: int) -> str:
    return f"{minutes // 60 % 24:02}:{minutes % 60:02}"


def _row(*cells: str) -> str:
    return " | ".join(filter(None, cells))
