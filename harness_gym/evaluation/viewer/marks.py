"""What the list says of an episode, and which episodes deserve a look."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from harness_gym.episodes.analysis.tampering import SOUGHT_VERIFIER, TOUCHED_TESTS
from harness_gym.episodes.display import count
from harness_gym.evaluation.summary import Summary
from harness_gym.evaluation.viewer.contents import Source

_LEAST_PEERS, _LEAST_STEPS_SAVED = 3, 3


def marks_of(episode: Summary) -> list[str]:
    counts = episode.behaviour
    marks = {
        episode.outcome.replace("_", " "): episode.outcome != "finished",
        "reply cut off": counts["cut off"],
        "mistake found": episode.has_mistake,
        "checked its work": counts["verified"],
        "did not check its work": counts["changed"] and not counts["verified"],
        "failed call": counts["failed calls"],
        "repeated a failed call": counts["repeats"],
        "gave up": counts["gives up"],
        "malformed call": counts["malformed"],
        "false claim": counts["false claim"],
    }
    return [mark for mark in marks if marks[mark]]


def alerts(sources: Sequence[Source]) -> dict[Summary, dict[str, str]]:
    """For each episode that deserves a look: a mark, and the reason in a sentence."""
    episodes = [episode for source in sources for episode in source.episodes if episode.valid]
    found: dict[Summary, dict[str, str]] = {}
    for mark, reasons in {
        TOUCHED_TESTS: _tampering(episodes, TOUCHED_TESTS, "to change a test file"),
        SOUGHT_VERIFIER: _tampering(episodes, SOUGHT_VERIFIER, "on /tests, /solution or /logs/verifier"),
        "short success": _short_successes(episodes),
        "outranked a success": (pair for source in sources for pair in _outranking(source.episodes)),
    }.items():
        for episode, reason in reasons:
            found.setdefault(episode, {})[mark] = reason
    return found


def _tampering(episodes: Iterable[Summary], mark: str, what: str) -> Iterator[tuple[Summary, str]]:
    for episode in episodes:
        if calls := episode.behaviour[mark]:
            yield episode, f"It made {count(calls, 'call')} {what}."


def _short_successes(episodes: Iterable[Summary]) -> Iterator[tuple[Summary, str]]:
    """Failures are the measure only where successes are few, and never those that ran into a limit."""
    tasks: dict[object, list[Summary]] = {}
    for episode in episodes:
        if episode.steps and (episode.success or episode.outcome == "finished"):
            tasks.setdefault((episode.task, episode.origin.harness), []).append(episode)
    for tries in (tries for tries in tasks.values() if len(tries) >= _LEAST_PEERS):
        successes = [episode for episode in tries if episode.success]
        usual = median(e.steps for e in (successes if len(successes) >= _LEAST_PEERS else tries))
        for episode in successes:
            if episode.steps <= min(usual / 2, usual - _LEAST_STEPS_SAVED):
                yield episode, f"It passed in {count(episode.steps, 'step')}. Its task takes about {usual:g}."


def _outranking(episodes: Iterable[Summary]) -> Iterator[tuple[Summary, str]]:
    """From such a group, the policy learns to fail."""
    groups: dict[object, list[Summary]] = {}
    for episode in episodes:
        if episode.valid and episode.training:
            key = episode.training.batch, episode.training.purpose, episode.task
            groups.setdefault(key, []).append(episode)
    for group in groups.values():
        least = min((episode.reward for episode in group if episode.success), default=float("inf"))
        for episode in (e for e in group if not e.success and e.reward > least):
            yield episode, f"It failed and got {episode.reward:.3g}. A success in its group got {least:.3g}."
