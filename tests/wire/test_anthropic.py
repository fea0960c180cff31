import json
import random

import anthropic as sdk
import pytest

import harness_gym as hg
from harness_gym.messages import tool_call
from harness_gym.wire import anthropic
from harness_gym.wire.request import BadRequestError
from tests.wire.replies import OVERFLOW, client_answered_by, mangled, random_reply

HELLO = {"role": "user", "content": "Hello"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}
FULL = {
    "system": [{"type": "text", "text": "Be", "cache_control": {"type": "ephemeral"}}],
    "messages": [{"role": "user", "content": [RESULT, {"type": "text", "text": "Hello"}]}],
    "tools": [
        {"name": "f", "input_schema": {"type": "object"}},
        {"type": "web_search_20250305", "name": "web"},
    ],
    "stop_sequences": ["x"],
}


def ask(reply, stream, requests, messages=(HELLO,)):
    client = client_answered_by(anthropic, sdk.Anthropic, lambda: reply, requests)
    if not stream:
        return client.messages.create(model="m", max_tokens=9, messages=list(messages))
    with client.messages.stream(model="m", max_tokens=9, messages=list(messages)) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_comes_back_unchanged_through_the_sdk_and_the_next_request(stream):
    rng, requests = random.Random(0), []
    for _ in range(40):
        reply = random_reply(rng, malformed=False)
        message = ask(reply, stream, requests)
        assert message.stop_reason == ("tool_use" if "tool_calls" in reply.message else "end_turn")
        assert hg.Usage(message.usage.input_tokens, message.usage.output_tokens) == reply.usage
        ask(reply, False, requests, [HELLO, {"role": "assistant", "content": message.content}])
        assert requests[-1].observation["messages"] == [HELLO, reply.message]


@pytest.mark.parametrize("stream", [False, True])
def test_cut_malformed_and_overflowing_replies(stream):
    message = ask(hg.Reply({"content": None, "tool_calls": [tool_call("f", "{cut")]}, "length"), stream, [])
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"invalid_arguments": "{cut"})
    with pytest.raises(sdk.BadRequestError, match="prompt is too long"):
        ask(OVERFLOW, stream, [])


def test_system_results_images_and_tools():
    request = anthropic.decode_request(json.dumps(FULL).encode())
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}
    assert request.observation["messages"] == [
        {"role": "system", "content": "Be"},
        {"role": "tool", "tool_call_id": "1", "content": [image]},
        HELLO,
    ]
    assert [tool["function"]["name"] for tool in request.observation["tools"]] == ["f"]
    assert request.sampling == {"stop": ["x"]}


def test_a_mangled_request_is_decoded_or_refused():
    rng, refused = random.Random(0), 0
    for _ in range(500):
        try:
            anthropic.decode_request(mangled(rng, FULL))
        except BadRequestError:
            refused += 1
    assert 0 < refused < 500
