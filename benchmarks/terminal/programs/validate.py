"""Checks a configuration as the service does at start. Usage: python3 validate.py FILE"""

import json
import re
import sys
from pathlib import Path

if __name__ == "__main__":
    schema = json.loads(Path("schema.json").read_text())
    settings: dict[str, str] = {}
    for number, line in enumerate(Path(sys.argv[1]).read_text().splitlines(), start=1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        key, separator, value = (part.strip() for part in line.partition(schema["separator"]))
        if not separator:
            sys.exit(f"line {number}: expected '{schema['separator']}' in '{line}'")
        if key not in schema["settings"]:
            sys.exit(f"line {number}: unknown setting {key}")
        if key in settings:
            sys.exit(f"line {number}: {key} is set twice")
        if not re.fullmatch(schema["settings"][key], value):
            sys.exit(f"line {number}: bad value for {key}: {value}")
        if key.endswith("_file") and not Path(value).is_file():
            sys.exit(f"line {number}: {key}: no such file: {value}")
        settings[key] = value
    for key in schema["settings"]:
        if key not in settings:
            sys.exit(f"missing setting {key}")
    print("configuration is valid")
