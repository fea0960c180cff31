"""Seeded replies for the codecs' property tests."""

import json

import httpx2

import harness_gym as hg
from harness_gym.messages import tool_call

OVERFLOW = hg.Reply({"role": "assistant", "content": ""}, "context_overflow")


def random_reply(rng, names=("f",), malformed=True):
    def text():
        pieces = ["a", " ", "\n\n", "data: [DONE]", '"', "\\", "é", "😀", "\u2028", "\r"]
        return "".join(rng.choices(pieces, k=9))

    def arguments():
        return text() if malformed and rng.random() < 0.5 else {"input": text()}

    count = rng.randrange(4)
    message = {"role": "assistant", "content": rng.choice([text(), None]) if count else text()}
    if rng.random() < 0.5:
        message["reasoning_content"] = text()
    if count:
        message["tool_calls"] = [tool_call(rng.choice(names), arguments()) for _ in range(count)]
    return hg.Reply(message, usage=hg.Usage(rng.randrange(999), rng.randrange(999)))


def client_answered_by(codec, sdk, reply, requests):
    """An official client whose every request is decoded into `requests`, and answered with `reply`."""

    def handle(http):
        requests.append(codec.decode_request(http.content))
        status, content_type, body = codec.encode_reply(reply(), requests[-1])
        return httpx2.Response(status, headers={"content-type": content_type}, content=body)

    transport = httpx2.Client(transport=httpx2.MockTransport(handle))
    return sdk(
        api_key="none", base_url="http://127.0.0.1:1", http_client=transport, _strict_response_validation=True
    )


def mangled(rng, fields):
    body = bytearray(json.dumps(fields).encode())
    start = rng.randrange(len(body))
    body[start : start + rng.randrange(6)] = rng.choice([b"", b"1", b"null", b"[]", b'"', b"\xff"])
    return bytes(body)
