"""What an episode was, and how it ended."""

import json
from collections.abc import Iterator

from harness_gym.episodes.analysis.endings import CUT_OFF, after_cut_off
from harness_gym.episodes.display.markup import count, folded, tag, text
from harness_gym.episodes.episode import Episode


def header(episode: Episode) -> str:
    verdict = episode.verdict
    status = "invalid" if not episode.valid else "passed" if verdict.success else "failed"
    checks = "".join(
        tag(f"{'✓' if ok else '✗'} {name}", "passed" if ok else "failed")
        for name, ok in verdict.checks.items()
    )
    facts = " · ".join(f"<span>{text(fact)}</span>" for fact in _facts(episode))
    metadata = json.dumps(dict(episode.metadata), ensure_ascii=False, indent=1, default=str)
    return (
        f"<header><h3>{tag(status, status)} {text(episode.task_id)} <small>#{text(episode.sample)}</small>"
        f"</h3><p>{facts}</p>"
        f'<div class="checks">{checks}</div>{_problem(episode)}'
        + "".join(f'<p class="finding">{text(finding)}</p>' for finding in _findings(episode))
        + "</header>"
        + (folded("metadata", metadata) if episode.metadata else "")
    )


def _facts(episode: Episode) -> Iterator[str]:
    origin = episode.origin
    yield origin.model
    yield f"{origin.harness} {origin.harness_version} ({origin.profile})"
    if training := episode.training:
        when = "validation after batch" if training.purpose == "validation" else "batch"
        yield f"{training.stage} {when} {training.batch}"
    yield episode.outcome.replace("_", " ")
    yield f"score {episode.verdict.score:.2g}"
    yield f"reward {episode.reward:.3g}"
    if episode.advantage is not None:
        yield f"advantage {episode.advantage:+z.2f}"
    yield count(len(episode.calls), "step")
    yield f"{episode.seconds:.1f} s"


def _problem(episode: Episode) -> str:
    """A stored error may have only the harness's words for a reply that was cut off."""
    is_cut_off = episode.outcome == "harness_exit" and _ends_cut_off(episode)
    error = after_cut_off(episode.origin.harness, episode.error) if is_cut_off else episode.error
    headline, _, rest = (error or "").partition("\n")
    return folded(headline, rest, "problem") if rest else f'<pre class="problem">{text(headline)}</pre>'


def _findings(episode: Episode) -> Iterator[str]:
    if episode.outcome != "harness_exit" and _ends_cut_off(episode):
        yield f"{CUT_OFF}."
    if episode.chances:
        yield episode.chances.finding


def _ends_cut_off(episode: Episode) -> bool:
    return bool(episode.calls) and episode.calls[-1].reply.finish_reason == "length"
