"""Calls as JSON. Each holds only what it adds to an earlier one, so a long episode costs what it holds."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness_gym.episodes.call import Call
from harness_gym.episodes.shared_parts import SharedParts
from harness_gym.messages import Message, Reply, Tokens, Usage, common_length

Json = dict[str, Any]


class CallWriter:
    """Takes an episode's calls in order. Their records point into `parts`, which only grows."""

    def __init__(self) -> None:
        self._shared = SharedParts()
        self.parts = self._shared.parts
        self._tokens: dict[int | None, Tokens | None] = {None: None}

    def record(self, call: Call) -> Json:
        reply, change = call.reply, self._shared.add(call.observation)
        earlier = self._tokens[change.after]
        self._tokens[len(self._tokens) - 1] = reply.tokens or earlier
        return {
            **change._asdict(),
            "reply": self._shared.index(reply.message),
            "finish_reason": reply.finish_reason,
            "usage": reply.usage and asdict(reply.usage),
            "reward": call.reward,
            "kind": call.kind,
            "user_message": call.user_message,
            "tokens": reply.tokens and _tokens_record(reply.tokens, earlier),
        }


def read_calls(records: Iterable[Json], parts: list[Any]) -> Iterator[Call]:
    """Before version 4, a record lists all its messages, and comes after the one before it."""
    messages: dict[int, Any] = {i: part for i, part in enumerate(parts) if isinstance(part, dict)}
    tools = {i: part for i, part in enumerate(parts) if isinstance(part, list)}
    requests: dict[int | None, list[Message]] = {None: []}
    latest: dict[int | None, Tokens | None] = {None: None}
    for number, record in enumerate(records):
        if "messages" in record:
            record = record | {
                "after": number - 1 if number else None,
                "kept": 0,
                "added": record["messages"],
            }
        after = record["after"]
        requests[number] = requests[after][: record["kept"]] + [messages[i] for i in record["added"]]
        tokens = _read_tokens(record["tokens"], latest[after]) if record["tokens"] else None
        latest[number] = tokens or latest[after]
        usage = record["usage"] and Usage(**record["usage"])
        yield Call(
            observation={"messages": requests[number], "tools": tools[record["tools"]]},
            reply=Reply(messages[record["reply"]], record["finish_reason"], usage, tokens),
            reward=record["reward"],
            kind=record["kind"],
            user_message=record.get("user_message"),
        )


def _tokens_record(tokens: Tokens, earlier: Tokens | None) -> Json:
    prompt = np.asarray(tokens.prompt)
    kept = common_length(_ids(earlier), prompt)
    return {
        "kept": kept,
        "added": prompt[kept:].tolist(),
        "sampled": np.asarray(tokens.sampled).tolist(),
        "logprobs": np.asarray(tokens.logprobs).tolist(),
        "temperature": float(tokens.temperature),
        "version": tokens.version,
    }


def _read_tokens(record: Json, earlier: Tokens | None) -> Tokens:
    return Tokens(
        prompt=np.concatenate([_ids(earlier)[: record["kept"]], np.array(record["added"], np.int32)]),
        sampled=np.array(record["sampled"], np.int32),
        logprobs=np.array(record["logprobs"], np.float32),
        temperature=record["temperature"],
        version=record.get("version"),
    )


def _ids(tokens: Tokens | None) -> NDArray[np.int32]:
    return np.concatenate([tokens.prompt, tokens.sampled]) if tokens else np.empty(0, np.int32)
