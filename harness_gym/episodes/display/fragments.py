"""The markup of an episode, step by step."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from harness_gym.episodes.analysis.screens import screens_of
from harness_gym.episodes.analysis.steps import Step, ToolUse, images_in, steps_of
from harness_gym.episodes.analysis.tampering import tampering_in
from harness_gym.episodes.analysis.tool_calls import ToolCallReader
from harness_gym.episodes.chances import Chance
from harness_gym.episodes.display.header import header
from harness_gym.episodes.display.markup import folded, interval_bar, tag, text
from harness_gym.episodes.display.pictures import figure, thumbnails
from harness_gym.episodes.display.tools import offered
from harness_gym.episodes.episode import Episode
from harness_gym.messages import Message, Tool, text_of

_MAX_INLINE_PICTURES, _MAX_ARGUMENTS = 24, 100
_ENDINGS = {"length": "cut off at the token limit", "context_overflow": "the context was full"}


def fragments(episode: Episode, *, inline_pictures: bool = True) -> Iterator[str]:
    """Pieces to join. What many episodes share, such as a system prompt, is a piece of its own.

    A picture that is not inline has its place among `screens_of` in `data-picture`, for a script to fill in.
    """
    steps = steps_of(episode.calls)
    screens = screens_of(steps)
    if inline_pictures:
        sources = [url and f'src="{url}"' for url in thumbnails(screens, _MAX_INLINE_PICTURES)]
    else:
        sources = [f'data-picture="{place}"' for place in range(len(screens))]
    page = _Page(episode, map(figure, screens, sources))
    yield f'<article class="hg-episode">{header(episode)}'
    for index, step in enumerate(steps):
        yield from page.request(step)
        yield page.reply(index, step)
    yield "".join(folded(f"{name} log", log) for name, log in episode.logs.items()) + "</article>"


class _Page:
    def __init__(self, episode: Episode, figures: Iterator[str]) -> None:
        self._reader, self._figures = ToolCallReader(episode), figures
        self._chances = dict(enumerate(episode.chances.steps if episode.chances else ()))
        self._mistake = episode.chances.mistake if episode.chances else None
        by_call = enumerate(episode.training.advantages if episode.training else ())
        known = {index: f"{value:+z.2f}" for index, value in by_call if value is not None}
        self._advantages = known if len(set(known.values())) > 1 else {}
        self._said: set[str] = set()
        self._offered: list[list[Tool]] = [[]]

    def request(self, step: Step) -> Iterator[str]:
        """The class "setup" is for what the harness gives every episode, which a search passes over."""
        aside = "" if step.call.kind == "main" else " aside"
        for said in step.news:
            words = text_of(said)
            style = "setup" * (said["role"] in ("system", "developer")) + aside
            if "\n" in words and words in self._said:  # Such as a note that a harness adds to every request.
                yield folded(f"{said['role']}, as before", words, style) + self._pictures(said)
            elif said["role"] == "user" and step.call.kind != "compaction":
                yield f'<div class="row user{aside}"><b>user</b><div>{self._content(said)}</div></div>'
            else:
                yield folded(said["role"], words, style) + self._pictures(said)
            self._said.add(words)
        if step.call.kind != "outside" and (tools := step.call.observation["tools"]) not in self._offered:
            self._offered.append(tools)
            yield offered(tools, f"setup{aside}")

    def reply(self, index: int, step: Step) -> str:
        message, body = step.call.reply.message, list(self._tags(index, step))
        if thought := message.get("reasoning_content"):
            body.append(f'<pre class="prose thought">{text(thought)}</pre>')
        if text_of(message).strip() or not step.uses:
            words = text(text_of(message).strip() or "(an empty reply)")
            body.append(f'<pre class="prose said">{words}</pre>')
        body += [self._use(step, use) for use in step.uses]
        style = " aside" * (step.call.kind != "main")
        style += " mistake" * (index == self._mistake)
        chance = _chance(self._chances[index]) if index in self._chances else ""
        return f'<div class="row step{style}"><b>step {index + 1}</b><div>{"".join(body)}</div>{chance}</div>'

    def _tags(self, index: int, step: Step) -> Iterator[str]:
        call = step.call
        if call.kind != "main":
            yield tag(call.kind)
        if index == self._mistake:
            yield tag("lost the reward", "failed")
        if call.reply.finish_reason in _ENDINGS:
            yield tag(_ENDINGS[call.reply.finish_reason], "invalid")
        if call.reward:
            yield tag(f"reward {call.reward:.3g}")
        if index in self._advantages:
            yield tag(f"advantage {self._advantages[index]}")
        if self._reader.has_call_as_text(step):
            yield tag("malformed: a call left in the text", "invalid")

    def _use(self, step: Step, use: ToolUse) -> str:
        reading, arguments = self._reader.read(step, use), use.arguments()
        tags = tag(reading.kind) + (tag("failed", "failed") if reading.failed else "")
        if reading.malformed:
            tags += tag(f"malformed: {reading.malformed}", "invalid")
        if tampering := tampering_in(reading):
            tags += tag(tampering, "invalid")
        shown = text(use.call["function"]["arguments"]) if arguments is None else _arguments(arguments)
        result = self._content(use.result, "result") if use.result else ""
        return (
            f'<div class="use{" bad" * reading.failed}"><div class="name"><b class="said">{text(use.name)}'
            f'</b>{tags}</div><pre class="said">{shown}</pre>{result}</div>'
        )

    def _content(self, message: Message, style: str = "prose") -> str:
        words = text_of(message).strip("\n")
        return (f'<pre class="{style}">{text(words)}</pre>' if words else "") + self._pictures(message)

    def _pictures(self, message: Message) -> str:
        return "".join(itertools.islice(self._figures, len(images_in(message))))


def _arguments(arguments: dict[str, Any]) -> str:
    lines = []
    for key, value in itertools.islice(arguments.items(), _MAX_ARGUMENTS):
        shown = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines.append(f"<i>{text(key)}</i> {text(shown)}")
    return "\n".join(lines)


def _chance(chance: Chance) -> str:
    tried = f"{chance.successes} of {chance.tries} rollouts" if chance.tries else "no rollout from here"
    return (
        '<div class="chance" title="The chance of success before this step, with its 95% interval">'
        f"<b>{chance.mean:.0%}</b> [{chance.low:.0%}, {chance.high:.0%}]"
        f"{interval_bar(chance.mean, chance.low, chance.high)}{tried}</div>"
    )
