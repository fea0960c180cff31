"""Applies pending migrations in order, each in a transaction. Usage: python3 migrate.py DATABASE"""

import sqlite3
import sys
from pathlib import Path

if __name__ == "__main__":
    database = sqlite3.connect(f"file:{sys.argv[1]}?mode=rw", uri=True, isolation_level=None)
    database.execute("PRAGMA foreign_keys = ON")
    applied = {name for (name,) in database.execute("SELECT name FROM applied")}
    for path in sorted(Path("migrations").glob("*.sql")):
        if path.name in applied:
            continue
        try:
            database.executescript(f"BEGIN; {path.read_text()}")
            database.execute("INSERT INTO applied VALUES (?)", [path.name])
            database.commit()
        except sqlite3.Error as error:
            sys.exit(f"{path} failed: {error}")
        print(f"{path} applied", flush=True)
    print("up to date")
