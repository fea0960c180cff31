import json
import random
import subprocess
import sys

import pytest

import harness_gym as hg
from harness_gym.errors import UsageError
from harness_gym.wire import tool_syntax
from tests.wire.spelling import spell_hermes, spell_xml

SYNTAXES = ["hermes", "qwen_xml"]
PIECES = ["a", " ", "\n", '"', "\\", "{", "}", "7", "true", "é", "😀", "<", "<think>"]
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def parse_reply(text, syntax, tools=(), **options):
    return tool_syntax.parse_reply(text, tool_syntax.syntax_named(syntax), tools, **options)


def tools_for(name, properties):
    return [{"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}]


SPELL = {"hermes": spell_hermes, "qwen_xml": spell_xml}


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def random_value(draw):
    text = "".join(draw.choices(PIECES, k=draw.randrange(8)))
    return draw.choice([text, text, draw.randrange(-9, 9), draw.random(), False, [text, 1], {text: None}])


def random_reply(draw, syntax):
    calls = [
        (f"tool{i}", {f"key{j}": random_value(draw) for j in range(draw.randrange(4))})
        for i in range(draw.randrange(1, 4))
    ]
    tools = [
        tools_for(name, {key: {"type": JSON_TYPES[type(value)]} for key, value in arguments.items()})[0]
        for name, arguments in calls
    ]
    return "\n".join(SPELL[syntax](*call) for call in calls), calls, tools


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_whatever_is_spelled_is_read_back(syntax):
    for seed in range(500):
        text, calls, tools = random_reply(random.Random(seed), syntax)
        message = parse_reply(f"<think>\nHm.\n</think>\n\nI will.\n{text}", syntax, tools)
        assert calls_of(message) == calls, seed
        assert (message["content"], message["reasoning_content"]) == ("I will.", "Hm.")


@pytest.mark.parametrize("syntax", tool_syntax.syntaxes())
def test_nothing_that_a_model_writes_makes_a_reader_raise(syntax):
    starts = [
        "",
        "<tool_call>",
        "<|tool_call>call:f{a:",
        "[TOOL_CALLS]f[ARGS]",
        "<|tool_call_start|>[f(a=",
        "f(a=",
    ]
    starts += [
        "<tool_call><function=f><parameter=a>",
        " to=functions.f<|message|>",
        '{"name": "f", "parameters": ',
    ]
    ends = ["", ")]", ")", "}", "</parameter>", "</tool_call>"]
    for value in "[" * 1100, "9" * 5000, "-" * 5000 + "1", "\0", '"\\ud800"', "1e999", "{1j: b''}":
        for text in (start + value + end for start in starts for end in ends):
            message = parse_reply(text, syntax, tools_for("f", {"a": {"type": ["number", "array"]}}))
            assert json.dumps(message, ensure_ascii=False).encode()


@pytest.mark.parametrize(
    "body",
    [
        "",
        "[]",
        '{"name": 3}',
        '{"name": "a"}',
        '{"name": "a"} more',
        pytest.param('{"name": "a", "arguments": {"x": ' + "9" * 5000 + "}}", id="huge"),
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_a_malformed_call_stays_text(body):
    text = f"<tool_call>{body}</tool_call>"
    assert parse_reply(text, "hermes") == {"role": "assistant", "content": text}


def test_in_hermes_one_malformed_call_spoils_all_and_the_last_need_not_be_closed():
    good = spell_hermes("a", {})
    assert calls_of(parse_reply(good + good.removesuffix("</tool_call>"), "hermes")) == [("a", {})] * 2
    assert calls_of(parse_reply(good + good[:20], "hermes")) == []


def test_in_granite4_arguments_may_be_a_string_and_a_call_must_be_closed():
    plain, quoted = spell_hermes("a", {"x": 1}), spell_hermes("a", '{\n  "x": 1\n}')
    message = parse_reply(f"One.{plain} Two.{quoted}", "granite4")
    assert (message["content"], calls_of(message)) == ("One. Two.", [("a", {"x": 1})] * 2)
    for text in plain.removesuffix("</tool_call>"), plain + "</tool_call>", plain + spell_hermes("a", None):
        assert parse_reply(text, "granite4") == {"role": "assistant", "content": text}


def test_an_escaped_lone_surrogate_stays_escaped():
    message = parse_reply('<tool_call>{"name": "a", "arguments": {"x": "\\ud800"}}</tool_call>', "hermes")
    assert message["tool_calls"][0]["function"]["arguments"].encode() == b'{"x": "\\ud800"}'


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "a</parameter>b", "a"),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "7", 7),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', '{"x": 1}'),
        ({}, "7", "7"),
        (True, "7", "7"),
    ],
)
def test_the_schema_types_an_xml_parameter(schema, text, value):
    message = parse_reply(spell_xml("f", {"x": text}), "qwen_xml", tools_for("f", {"x": schema}))
    assert calls_of(message) == [("f", {"x": value})]


def test_reasoning_that_the_prompt_opened_or_that_never_ends():
    assert parse_reply("Hm.</think>\n\nYes.", "hermes", thinking=True) == {
        "role": "assistant",
        "content": "Yes.",
        "reasoning_content": "Hm.",
    }
    assert parse_reply("<think>Hm.", "hermes") == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Hm.",
    }
    assert calls_of(parse_reply("<think>Hm." + spell_hermes("a", {}), "hermes")) == [("a", {})]


def test_a_package_adds_a_syntax_by_an_entry_point(tmp_path):
    (tmp_path / "acme.py").write_text(
        "import harness_gym as hg\nACME = hg.Syntax('acme', max, opens=['<a>'])"
    )
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[harness_gym.syntaxes]\nacme = acme:ACME\n")
    code = f"import sys; sys.path.append({str(tmp_path)!r})\n"
    code += f"from {tool_syntax.__name__} import syntaxes; print(*syntaxes())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith("acme granite4 hermes")


def test_a_bad_syntax_is_refused():
    for make, words in [
        (lambda: hg.Syntax("a", max, opens="<a>"), "opens must be a list"),
        (lambda: hg.Syntax("a", max, opens=["<a>"], thought=("<t>",)), "two marks"),
        (lambda: hg.Syntax("a", None, opens=[]), "function"),
        (lambda: hg.register_syntax(hg.Syntax("hermes", max, opens=[])), "bundled"),
        (lambda: hg.register_syntax("a"), "takes an hg.Syntax"),
    ]:
        with pytest.raises(UsageError, match=words):
            make()


def test_the_first_channel_of_a_harmony_header_counts():
    text = ' to=functions.ls<|channel|>commentary <|channel|>final json<|message|>{"a": 1}'
    message = tool_syntax.parse_reply(text, tool_syntax.syntax_named("harmony"))
    assert calls_of(message) == [("ls", {"a": 1})]
