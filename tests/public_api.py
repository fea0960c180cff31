"""What the reference in docs/reference/ lists, one line for each name, argument and default.

python -m tests.public_api     Adds the lines that tests/public_api.txt lacks. It removes none.
"""

import dataclasses
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path
from typing import Protocol, get_args

import gymnasium as gym
import typer
import yaml
from pydantic import BaseModel

from harness_gym import cli
from harness_gym.envs.env import HarnessEnv
from harness_gym.registration import ENVS
from harness_gym.sandbox.runtimes import BUBBLEWRAP, PYTHON
from harness_gym.sandbox.runtimes.crates import CrateRuntime
from harness_gym.train.pipeline.config import Config

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_suffix(".txt")
REFERENCE = "\n".join(page.read_text() for page in sorted((ROOT / "docs/reference").glob("*.md")))


def entries():
    """The options of each `::: dotted.name`, by that name."""
    found = re.findall(r"^::: (\S+)\n((?: .*\n)*)", REFERENCE, flags=re.M)
    return {path: yaml.safe_load(textwrap.dedent(text) or "options: {}")["options"] for path, text in found}


def is_importable(options):
    """The reference leaves out the module of a class whose objects users get from us."""
    return options.get("show_root_full_path", True)


def shown(default):
    return repr(default) if isinstance(default, bool | int | float | str | tuple | None) else "..."


def arguments(name, function):
    """A line for each, so that a new optional argument changes none."""
    yield name
    given = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    for place, p in enumerate(given):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{name}({'*' if p.kind == p.VAR_POSITIONAL else '**'})"
        elif not p.name.startswith("_"):
            position = "" if p.kind == p.KEYWORD_ONLY else f"{place}: "
            yield f"{name}({position}{p.name}{'' if p.default is p.empty else '=' + shown(p.default)})"


def ours(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("harness_gym")]


def attributes(kind):
    """Those of its objects too."""
    sources = "".join(map(inspect.getsource, ours(kind)))
    annotated = (name for base in ours(kind) for name in inspect.get_annotations(base))
    return {*dir(kind), *annotated, *re.findall(r"self\.(\w+)", sources)}


def described(kind):
    """The attributes that a class's docstring lists."""
    found = re.findall(r"^Attributes:\n((?: .*\n?)+)", inspect.getdoc(kind) or "", flags=re.M)
    return re.findall(r"^ {4}(\w+)\b", "".join(found), flags=re.M)


def entry_lines(path, options):
    thing = pkgutil.resolve_name(path)
    importable = is_importable(options)
    name = path.replace("harness_gym", "hg", 1) if importable else f"returned {thing.__name__}"
    name = "env" if thing is HarnessEnv else name
    if not inspect.isclass(thing):
        yield from arguments(name, thing) if inspect.isfunction(thing) else [name]
        return
    members = {*options.get("members", ()), *described(thing)}
    if issubclass(thing, gym.Wrapper):
        members.add("finish")  # Their page names it once for all.
    if importable:
        is_made = Protocol not in thing.__bases__ and any("__init__" in vars(base) for base in ours(thing))
        yield from arguments(name, thing) if is_made else [name]
        members |= (
            {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
        )
    for key in members & attributes(thing):
        member = getattr(thing, key, None)
        if not key.startswith("_"):
            yield from arguments(f"{name}.{key}", member) if inspect.isfunction(member) else [f"{name}.{key}"]


def env_lines(env_id, env_type):
    """A subclass that changes some defaults passes the other arguments on."""
    lines = (line for kind in (HarnessEnv, env_type) for line in arguments(env_id, kind) if "**" not in line)
    yield from {line.partition("=")[0]: line for line in lines}.values()
    for key, default in getattr(env_type.harness_type, "defaults", {}).items():
        yield f"{env_id} config {key}" + ("" if key == "system_prompt" else f"={shown(default)}")


def command_lines():
    group = typer.main.get_command(cli.app)
    yield from (f"harness-gym {option}" for given in group.params for option in given.opts)
    for name in re.findall(r"^<!-- options: ([\w-]+) -->", REFERENCE, flags=re.M):
        yield f"harness-gym {name}"
        params = group.commands[name].params
        yield from (f"harness-gym {name} {option}" for given in params for option in given.opts)


def config_lines(table=Config, prefix="config "):
    for key, field in table.model_fields.items():
        kind = (get_args(field.annotation) or [field.annotation])[0]
        if inspect.isclass(kind) and issubclass(kind, BaseModel):
            yield from config_lines(kind, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}" + ("" if field.is_required() else f"={shown(field.default)}")


def variable_lines():
    """Those that the reference names and the code reads."""
    folders = "harness_gym", "envs", "wrappers", "benchmarks"
    source = "".join(file.read_text() for folder in folders for file in (ROOT / folder).rglob("*.py"))
    harnesses = [pkgutil.resolve_name(entry_point).harness_type for entry_point in ENVS.values()]
    runtimes = [BUBBLEWRAP, PYTHON, *(runtime for harness in harnesses for runtime in harness.runtimes)]
    read = {
        *re.findall(r'"(HARNESS_GYM_\w+)"', source),
        *(runtime.variable for runtime in runtimes),
        *(runtime.mirror_variable for runtime in runtimes if isinstance(runtime, CrateRuntime)),
    }
    yield from (f"variable {name}" for name in re.findall(r"`(HARNESS_GYM_\w+)`", REFERENCE) if name in read)


def listed():
    python = (line for path, options in entries().items() for line in entry_lines(path, options))
    envs = (line for env_id, path in ENVS.items() for line in env_lines(env_id, pkgutil.resolve_name(path)))
    return {*python, *envs, *command_lines(), *config_lines(), *variable_lines()}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | listed())))
