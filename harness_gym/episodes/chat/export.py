"""Chat-format JSON Lines: a conversation to a line, as OpenAI's fine-tuning and most SFT trainers take it."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness_gym.episodes.call import Call
from harness_gym.episodes.episode import Episode
from harness_gym.errors import UsageError
from harness_gym.messages import Message, text_of
from harness_gym.storage import replacing


def save_chat(episodes: Iterable[Episode], path: str | os.PathLike[str]) -> Path:
    """Write the valid episodes as chat-format JSON Lines, in which each whole reply is learned once.

    Calls that extend one another share a line. A message that is there only as history has `"weight": 0`.
    Each line has its episode's `task_id`, `reward` and `model`, and those of a failure `"success": false`.
    """
    given = list(episodes) if isinstance(episodes, Iterable) else [episodes]
    if not all(isinstance(episode, Episode) for episode in given):
        raise UsageError("save_chat takes a list of episodes, from hg.rollout or hg.load_episodes.")
    path = Path(path).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("wb") as file:
            for line in (line for episode in given if episode.valid for line in _lines(episode)):
                file.write(json.dumps(line, ensure_ascii=False).encode(errors="replace") + b"\n")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
    return path


def calls_to_imitate(episode: Episode) -> list[Call]:
    """A command's own calls are no part of the harness, and a solution has no real reply to a side call."""
    if episode.origin.policy == "solution":
        return [call for call in episode.calls if call.kind == "main"]
    return [call for call in episode.calls if call.kind != "outside"]


def _lines(episode: Episode) -> Iterator[dict[str, Any]]:
    chains: list[tuple[Call, set[int]]] = []  # The last call of each, and where its replies stand.
    for call in calls_to_imitate(episode):
        if call.reply.finish_reason == "stop":
            earlier = next((i for i, (last, _) in enumerate(chains) if _extends(call, last)), None)
            replies = set() if earlier is None else chains.pop(earlier)[1]
            chains.append((call, replies | {len(call.observation["messages"])}))
    for last, replies in chains:
        messages = [
            {**message, "weight": 0} if message["role"] == "assistant" and i not in replies else message
            for i, message in enumerate([*last.observation["messages"], last.reply.message])
        ]
        offered = {"tools": tools} if (tools := last.observation["tools"]) else {}
        about = {"task_id": episode.task_id, "reward": float(episode.reward), "model": episode.origin.model}
        failed = {} if episode.verdict.success else {"success": False}
        yield {"messages": messages} | offered | about | failed


def _extends(call: Call, earlier: Call) -> bool:
    before, now = earlier.observation["messages"], call.observation["messages"]
    return (
        len(now) > len(before)
        and now[: len(before)] == before
        and call.observation["tools"] == earlier.observation["tools"]
        and _meaning(now[len(before)]) == _meaning(earlier.reply.message)
    )


def _meaning(message: Message) -> tuple[object, ...]:
    """Harnesses send a reply back with other spaces in its arguments, or with "" for None."""
    calls = []
    for call in message.get("tool_calls", []):
        arguments = call["function"]["arguments"]
        with suppress(ValueError, RecursionError):
            arguments = json.dumps(json.loads(arguments))
        calls.append((call["id"], call["function"]["name"], arguments))
    return message["role"], text_of(message), message.get("reasoning_content"), calls
