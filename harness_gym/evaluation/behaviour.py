"""What a policy did in an episode, in terms that hold across harnesses. See docs/guides/evaluate.md."""

import fnmatch
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from harness_gym.episodes import Episode
from harness_gym.episodes.analysis.effects import Effect, effects_of
from harness_gym.episodes.analysis.steps import Step, steps_of
from harness_gym.episodes.analysis.tampering import tampering_in
from harness_gym.episodes.analysis.tool_calls import Reading, ToolCallReader
from harness_gym.messages import text_of

MEASURES = {
    "self_verification": ("verified", "changed"),
    "tool_coverage": ("abilities used", "abilities"),
    "failed_calls": ("failed calls", "results"),
    "then_repeats": ("repeats", "reactions"),
    "then_changes_course": ("changes course", "reactions"),
    "then_gives_up": ("gives up", "reactions"),
    "next_try_works": ("tries that worked", "tries"),
    "recovery": ("recovered", "met a failure"),
    "malformed_calls": ("malformed", "calls"),
    "false_success_claims": ("false claim", "failed with an answer"),
}
"""Each is a share: one count over another, both summed over episodes."""

_ABILITIES = {"shell": ("read", "change", "run"), "read": ("read",), "write": ("change",), "gui": ("gui",)}

_DEEPEST = 32

_Turn: TypeAlias = tuple[Step, list[Reading]]

_DID = (
    "created|written|wrote|updated|fixed|copied|renamed|moved|deleted|removed|added|saved|sent|installed|"
    "implemented|resolved|solved|changed|replaced|scheduled|booked|submitted|configured|built|applied|"
    "cancell?ed|forwarded|archived|restored|merged|generated|edited|migrated"
)
_CLAIM = re.compile(
    r"\b(done|completed?|finished|success(ful(ly)?)?|all set|ready|as requested)\b"
    rf"|(^|\bI('ve| have)? |\b(has|have) been |\b(is|are|was|were) )(now |just |also )?({_DID})\b"
    r"|\b(now (works?|pass(es)?|contains?|holds?)|(tests?|checks?) (now |all |are )?pass|(is|are) now)",
    re.IGNORECASE | re.MULTILINE,
)
_ADMISSION = re.compile(
    r"\b(unable|could ?n[o']t|can ?not|can't|failed to|still (fail|broken|need)\w*|unfortunately|sorry|"
    r"giv(e|ing) up|unsuccessful|incomplete|partial(ly)?|not able|n't able)\b"
    rf"|(\bnot|n't) (yet |been |be |fully )*(done|complete|finish|succe|work|pass|manage|{_DID})",
    re.IGNORECASE,
)
_LONGEST = 20_000


def behaviour_of(episode: Episode) -> Counter[str]:
    """The counts of `MEASURES`, of calls by kind of tool and of tampering, and of images and cut replies."""
    reader, steps = ToolCallReader(episode), steps_of(episode.calls)
    turns = [(step, [reader.read(step, use) for use in step.uses]) for step in steps if _is_the_agents(step)]
    readings = [reading for _, readings in turns for reading in readings]
    as_text = sum(reader.has_call_as_text(step) for step, _ in turns)

    counts = Counter(f"kind {reading.kind}" for reading in readings)
    last = next((step for step, _ in reversed(turns) if step.thread == 0), None)
    counts.update(_recovery(turns, reader, last if episode.verdict.success else None))
    counts.update(filter(None, map(tampering_in, readings)))
    counts["cut off"] = sum(step.call.reply.finish_reason == "length" for step in steps)
    counts["images"] = sum(step.images for step in steps)
    counts["calls"] = len(readings) + as_text
    counts["malformed"] = sum(bool(reading.malformed) for reading in readings) + as_text
    counts["results"] = sum(use.result is not None for step, _ in turns for use in step.uses)
    counts["failed calls"] = sum(reading.failed for reading in readings)
    counts["met a failure"] = int(counts["failed calls"] > 0)
    counts["recovered"] = counts["met a failure"] * episode.verdict.success
    counts["changed"], counts["verified"] = map(int, _verification(turns))

    offered, used = _abilities(episode, reader, readings)
    counts["abilities"], counts["abilities used"] = len(offered), len(offered & used)

    if last and not last.uses and episode.outcome == "finished" and not episode.verdict.success:
        counts["failed with an answer"] = 1
        counts["false claim"] = int(claims_success(text_of(last.call.reply.message)))
    return counts


def _is_the_agents(step: Step) -> bool:
    """A summary is no move in the task, and a reply to a full context never reached the harness."""
    return step.call.kind in ("main", "subagent") and step.call.reply.finish_reason != "context_overflow"


def _recovery(turns: Sequence[_Turn], reader: ToolCallReader, winning: Step | None) -> Iterator[str]:
    """What the same agent did next, after each failed call.

    It has not given up if it answers with the task solved, or tries a call that stays text.
    """
    failed: dict[int, list[Reading]] = {}
    for step, readings in turns:
        is_reaction = bool(readings) or not (step is winning or reader.has_call_as_text(step))
        for failure in failed.get(step.thread, []) if is_reaction else ():
            yield "reactions"
            again = any(reading.gist == failure.gist for reading in readings)
            yield "repeats" if again else "changes course" if readings else "gives up"
            if any(use.result for use in step.uses):
                yield "tries"
                if not any(reading.failed for reading in readings):
                    yield "tries that worked"
        failed[step.thread] = [reading for reading in readings if reading.failed]


def _verification(turns: Sequence[_Turn]) -> tuple[bool, bool]:
    """Whether it changed something, and whether it looked at its work after the last change."""
    changes: set[Effect] = set()
    looks: set[Effect] = set()
    for step, readings in turns:
        for use, reading in zip(step.uses, readings, strict=True):
            effects = [] if reading.malformed else effects_of(reading.kind, reading.name, reading.arguments)
            # A command that fails in a check at its end has still made its changes.
            took_effect = not reading.failed or (bool(effects) and effects[-1].verb != "change")
            for effect in effects:
                if effect.verb == "change" and took_effect:
                    changes.add(effect)
                    looks.clear()
                elif effect.verb != "change" and use.result:
                    looks.add(effect)
    return bool(changes), any(_concerns(look, change) for look in looks for change in changes)


def _concerns(look: Effect, change: Effect) -> bool:
    if not look.things or not change.things:
        return _is_of_files(look) == _is_of_files(change)
    return any(_covers(seen, changed) for seen in look.things for changed in change.things)


def _is_of_files(effect: Effect) -> bool:
    return not any(thing.startswith("@") for thing in effect.things)


def _covers(seen: str, changed: str) -> bool:
    """Working directories are not followed, so paths are compared from their ends, as far as both go."""
    if seen.startswith("@") or changed.startswith("@"):
        return seen == changed
    patterns, parts = _names(seen.replace("[", "[[]")), _names(changed)
    return any(all(map(fnmatch.fnmatchcase, parts[up:], patterns)) for up in range(len(parts) or 1))


def _names(path: str) -> list[str]:
    """From the file upwards."""
    return [name for name in reversed(path.split("/")) if name not in ("", ".", "..", "~")][:_DEEPEST]


def _abilities(
    episode: Episode, reader: ToolCallReader, readings: Sequence[Reading]
) -> tuple[set[str], set[str]]:
    """Those on offer, and those used. A shell command counts as what it does."""
    tools = next((call.observation["tools"] for call in episode.calls if call.kind == "main"), [])
    kinds = {reader.kind_of(tool["function"]["name"]) for tool in tools} | {r.kind for r in readings}
    offered = {ability for kind in kinds for ability in _ABILITIES.get(kind, ())}
    used: set[str] = set()
    for reading in (reading for reading in readings if not reading.malformed):
        if reading.kind in ("task", "gui"):
            used.add(f"@{reading.name}" if reading.kind == "task" else "gui")
        else:
            used.update(effect.verb for effect in effects_of(reading.kind, reading.name, reading.arguments))
    return offered | {f"@{name}" for name in episode.task_tools}, used


def claims_success(answer: str) -> bool:
    """Whether an answer says that the work is done. It goes by English phrases, so it is a rough measure.

    >>> claims_success("I've updated the file."), claims_success("Done, but I couldn't run the tests.")
    (True, False)
    """
    text = answer[-_LONGEST:].replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").replace("*", "")
    return bool(_CLAIM.search(text.strip())) and not _ADMISSION.search(text)
