"""Run each statement on a fresh copy of a SQLite database, and print its rows or the name of its error."""

import json
import sqlite3
import sys


def attempt(database: sqlite3.Connection, statement: str) -> object:
    copy = sqlite3.connect(":memory:")
    database.backup(copy)
    copy.execute("PRAGMA foreign_keys = ON")
    try:
        return copy.execute(statement).fetchall()
    except sqlite3.Error as error:
        return type(error).__name__


if __name__ == "__main__":
    path, statements = json.loads(sys.argv[1])
    database = sqlite3.connect(f"file:{path}?mode=rw", uri=True)
    print(json.dumps([attempt(database, statement) for statement in statements], default=repr))
