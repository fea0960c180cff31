"""The easiest families: one tool call, whose arguments are all in the instruction, in the same order."""

from harness_gym.benchmarks.files.chore import Chore, absent, filled, holds
from harness_gym.benchmarks.seeded import Draw
from harness_gym.tasks import Answer, Run, Write

_EXTENSIONS = ("txt", "txt", "md", "log")


def write(draw: Draw) -> Chore:
    target, *others = draw.names(3, draw.choice(_EXTENSIONS))
    text = " ".join(draw.words(draw.integer(2, 3)))
    phrasings = (
        f'Create {target} with the text "{text}".',
        f'Write a file {target} that says "{text}".',
        f'Make a file named {target} containing "{text}".',
        f'In a new file {target}, write "{text}".',
        f'Save a file called {target} with the words "{text}".',
        f'I need a file {target} that contains just "{text}".',
    )
    return Chore(
        instruction=draw.choice(phrasings),
        files=filled(draw, others),
        solution=[Write(target, text), Answer()],
        checks={"written": holds({target: text})},
    )


def copy(draw: Draw) -> Chore:
    source, target, *others = draw.names(4, draw.choice(_EXTENSIONS))
    files = filled(draw, [source, *others])
    phrasings = (
        f"Copy {source} to {target}.",
        f"Make a copy of {source} named {target}.",
        f"Duplicate {source} as {target}.",
        f"Please copy the file {source} to {target}.",
        f"Save a copy of {source} as {target}.",
        f"I need a copy of {source} called {target}.",
    )
    return Chore(
        instruction=draw.choice(phrasings),
        files=files,
        solution=[Run(f"cp {source} {target}"), Answer()],
        checks={"copied": holds({target: files[source]}), "source_kept": holds({source: files[source]})},
        may_change=[source],
    )


def rename(draw: Draw) -> Chore:
    source, target, *others = draw.names(4, draw.choice(_EXTENSIONS))
    files = filled(draw, [source, *others])
    phrasings = (
        f"Rename {source} to {target}.",
        f"Move {source} to {target}.",
        f"Change the name of {source} to {target}.",
        f"Please rename the file {source} to {target}.",
        f"Give {source} the new name {target}.",
        f"I need {source} renamed to {target}.",
    )
    return Chore(
        instruction=draw.choice(phrasings),
        files=files,
        solution=[Run(f"mv {source} {target}"), Answer()],
        checks={"renamed": holds({target: files[source]}), "source_gone": absent([source])},
        may_change=[source],
    )


def delete(draw: Draw) -> Chore:
    target, *others = draw.names(3, draw.choice(_EXTENSIONS))
    phrasings = (
        f"Delete {target}.",
        f"Remove {target}.",
        f"Please delete the file {target}.",
        f"Get rid of {target}.",
        f"Remove the file named {target}.",
        f"I no longer need {target}. Delete it.",
    )
    return Chore(
        instruction=draw.choice(phrasings),
        files=filled(draw, [target, *others]),
        solution=[Run(f"rm {target}"), Answer()],
        checks={"deleted": absent([target])},
        may_change=[target],
    )
