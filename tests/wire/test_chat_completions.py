import json
import random

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import harness_gym as hg
from harness_gym.messages import to_reply
from harness_gym.wire.chat_completions import decode_request, encode_reply
from harness_gym.wire.request import BadRequestError
from tests.wire.replies import OVERFLOW, mangled, random_reply

HELLO = {"role": "user", "content": "Hello"}


def request(**fields):
    return decode_request(json.dumps({"model": "m", "messages": [HELLO], **fields}).encode())


def as_the_sdk_reads_it(status, content_type, body):
    assert status == 200
    if content_type == "application/json":
        return ChatCompletion.model_validate_json(body)
    *events, done, nothing = body.decode().split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    state = ChatCompletionStreamState()
    for event in events:
        state.handle_chunk(ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")))
    return state.current_completion_snapshot


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_comes_back_unchanged_through_the_sdk_and_the_next_request(stream):
    rng = random.Random(0)
    for _ in range(200):
        reply = random_reply(rng)
        asked = request(stream=stream, stream_options={"include_usage": True})
        completion = as_the_sdk_reads_it(*encode_reply(reply, asked))
        [choice] = completion.choices
        assert choice.finish_reason == ("tool_calls" if "tool_calls" in reply.message else "stop")
        assert completion.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
        assert to_reply(choice.message).message == reply.message
        assert (
            request(messages=[HELLO, choice.message.model_dump()]).observation["messages"][1] == reply.message
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_cut_reply_keeps_its_finish_reason(stream):
    encoded = encode_reply(hg.Reply(hg.call("f"), "length"), request(stream=stream))
    assert as_the_sdk_reads_it(*encoded).choices[0].finish_reason == "length"


def test_an_overflow_is_the_protocols_error():
    status, _, body = encode_reply(OVERFLOW, request(stream=True))
    assert (status, json.loads(body)["error"]["code"]) == (400, "context_length_exceeded")


def test_sampling_parameters_have_one_spelling():
    sampling = request(temperature=1, max_completion_tokens=5, top_p=None, stop="x", store=False).sampling
    assert sampling == {"temperature": 1.0, "max_tokens": 5, "stop": "x"}
    assert isinstance(sampling["temperature"], float)


def test_images_and_tools_are_kept_as_sent():
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    tools = [{"function": {"parameters": {"z": 1, "a": None}, "name": "f"}, "type": "function"}]
    observation = request(messages=[{"role": "user", "content": parts}], tools=tools).observation
    assert observation["messages"][0]["content"] == parts
    assert json.dumps(observation["tools"]) == json.dumps(tools)


def test_half_an_emoji_is_replaced():
    body = b'{"messages": [{"role": "user", "content": "\\ud83d\\ude00 \\ud83d"}]}'
    assert decode_request(body).observation["messages"][0]["content"] == "😀 \ufffd"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not JSON"),
        (b"[]", "body"),
        (b'{"messages": []}', "messages"),
        (b'{"messages": [{"role": "robot"}]}', "messages.0.role"),
        (b'{"messages": [{"role": "user", "content": [{"type": "text"}]}]}', "messages.0.content"),
        (b'{"messages": [{"role": "user"}], "n": 2}', "n:"),
        (b"[" * 210 + b"]" * 210, "nested more than 200 deep"),
        (b"[" * 10**5, "nested more than 200 deep"),
        (b"[" + b"[]," * 10**6 + b"0]", "more than 500000"),
    ],
    ids=range(9),
)
def test_a_bad_request_is_told_why(body, message):
    with pytest.raises(BadRequestError, match=message):
        decode_request(body)


def test_a_mangled_request_is_decoded_or_refused():
    rng = random.Random(0)
    refused = 0
    for _ in range(1000):
        try:
            assert decode_request(mangled(rng, {"messages": [HELLO, random_reply(rng).message]})).observation[
                "messages"
            ]
        except BadRequestError:
            refused += 1
    assert 0 < refused < 1000
