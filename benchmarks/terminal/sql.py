"""Commands that make and query SQLite databases in the sandbox, which has no sqlite3 program."""

from collections.abc import Iterable

from harness_gym.tasks import Run

HINT = "`python3 -m sqlite3 FILE SQL` runs a statement."
_APPLY = "python3 -c 'import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.stdin.read())'"


def insert(table: str, rows: Iterable[tuple[object, ...]]) -> str:
    """For rows of two or more numbers, None, and texts without quotes."""
    return f"INSERT INTO {table} VALUES {', '.join(map(repr, rows)).replace(', None', ', NULL')};\n"


def create(database: str, script: str) -> str:
    return f"{_APPLY} {database} <<'SQL'\nBEGIN;\n{script}COMMIT;\nSQL\n"


def apply(database: str, path: str) -> Run:
    return Run(f"{_APPLY} {database} < {path}")


def ask(database: str, statement: str) -> Run:
    return Run(f'python3 -m sqlite3 {database} "{statement}"')
