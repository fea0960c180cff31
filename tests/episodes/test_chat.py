import json
import random
from dataclasses import replace

import pytest

import harness_gym as hg
from harness_gym.episodes import Call, Origin
from harness_gym.episodes.chat import read_data
from harness_gym.messages import tool_call

TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]
HELLO = {"messages": [{"role": "user", "content": "Grüß\u2028dich"}, {"role": "assistant", "content": "Hi"}]}


def episode(calls):
    origin = Origin(harness="H", harness_version="1", profile="lean", task_hash="0", policy="p")
    verdict = hg.Verdict(True, 1.0)
    return hg.Episode(
        task_id="t", sample=0, calls=tuple(calls), outcome="finished", verdict=verdict, origin=origin
    )


@pytest.mark.parametrize("seed", range(20))
def test_each_whole_reply_comes_back_once_with_its_own_history(tmp_path, seed):
    draw, calls = random.Random(seed), []
    histories = [[{"role": "system", "content": "Be brief."}]]
    for turn in range(12):
        messages = [*draw.choice(histories[-3:]), {"role": "user", "content": f"ask {turn}"}]
        if draw.random() < 0.2:
            del messages[1:-2]  # Compaction
        message = draw.choice([{"role": "assistant", "content": f"say {turn}"}, hg.call("run", turn=turn)])
        reply = hg.Reply(message, draw.choice(["stop"] * 5 + ["length"]))
        calls.append(Call({"messages": messages, "tools": draw.choice([TOOLS] * 5 + [[]])}, reply))
        histories.append([*messages, message])
    invalid = replace(episode(calls), outcome="infra_error")
    lines = read_data(hg.save_chat([episode(calls), invalid], tmp_path / "new/chat.jsonl"))
    back = [line.call(place) for line in lines for place in line.learned]
    expected = [call for call in calls if call.reply.finish_reason == "stop"]
    assert len(back) == len(expected) and all(call in back for call in expected)


def test_a_reply_that_is_sent_back_in_another_spelling_shares_its_line(tmp_path):
    ask, said = HELLO["messages"]
    first = {"role": "assistant", "content": None, "tool_calls": [tool_call("run", '{"a": 1}', "c")]}
    echo = {**first, "content": "", "tool_calls": [tool_call("run", '{"a":1}', "c")]}
    later = [ask, echo, {"role": "tool", "content": "ok", "tool_call_id": "c"}]
    calls = [Call({"messages": m, "tools": TOOLS}, hg.Reply(r)) for m, r in (([ask], first), (later, said))]
    line = json.loads(hg.save_chat(episode(calls), tmp_path / "chat.jsonl").read_bytes())
    assert line == {"messages": [*later, said], "tools": TOOLS, "task_id": "t", "reward": 0, "model": "p"}
