"""Each family of models on its real template."""

import json
import random
import re
from datetime import date
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import harness_gym as hg
from harness_gym.episodes.chat import read_data
from harness_gym.errors import UsageError
from harness_gym.messages import tool_call
from harness_gym.wire.tool_syntax import stream_reply
from tests.policy import conversations, replies
from tests.policy.templates import FAMILIES, GRANITE, chat, template, tokenizer
from tests.policy.test_chat_template import plain_ids
from tests.policy.tiny import TOOLS, ask
from tests.wire.replies import cut_up
from tests.wire.test_tool_syntax import calls_of
from tests.wire.test_unfinished import added_up, read, texts_of

each_family = pytest.mark.parametrize("name", FAMILIES)
ARGUMENTS = [{"mode": 7, "path": "a b"}, {"path": "é"}]
CALLS = [tool_call("write", arguments, f"call0000{i}") for i, arguments in enumerate(ARGUMENTS)]
RESULTS = [{"role": "tool", "content": f"result-{i}", "tool_call_id": c["id"]} for i, c in enumerate(CALLS)]
NO_THOUGHTS = {"llama3_1", "gemma4_v10", "deepseekv3_v4", "deepseekv3_v5", "olmo3_instruct_v3", "lfm2"}
ONE_CALL = {"llama3_1", "gptoss"}
NO_WORDS_WITH_CALLS = {*ONE_CALL, "olmo3_instruct_v3"}


def turn(content="", thought=None, calls=()):
    thinking = {"reasoning_content": thought, "thinking": thought} if thought else {}
    return {"role": "assistant", "content": content, **thinking, **({"tool_calls": calls} if calls else {})}


def after(*messages):
    return {"messages": [*ask("Go.")["messages"], *messages], "tools": TOOLS}


def with_arguments_as(calls, convert):
    return [
        {**c, "function": {**c["function"], "arguments": convert(c["function"]["arguments"])}} for c in calls
    ]


@each_family
def test_a_conversation_gives_the_ids_of_the_models_own_template(name):
    format, own, today = chat(name), tokenizer(name), date.today()
    assert (format.syntax, format.built_in) == (FAMILIES[name], False)
    ours = after(turn("", "Hm.", CALLS), *RESULTS)
    calls = with_arguments_as(CALLS, str if name.startswith("deepseekv3") else json.loads)
    theirs = after(turn("", "Hm.", calls), *RESULTS)
    if name in ONE_CALL:
        theirs = after(turn("", "Hm.", calls[:1]), RESULTS[0], turn("", None, calls[1:]), RESULTS[1])
    elif name.startswith("deepseekv3"):  # Its template leaves the list of tools to the system prompt.
        prompt = format.text_of(format.encode(ours))
        theirs["messages"][0]["content"] = prompt[prompt.index("Be brief.") : prompt.index("<｜User｜>")]
        assert json.dumps(TOOLS[0]["function"]) in theirs["messages"][0]["content"]
    elif name == "smollm3_v2":  # These two templates leave the calls to the text.
        tagged = (
            f"<tool_call>\n{json.dumps(c['function'], ensure_ascii=False)}\n</tool_call>" for c in calls
        )
        theirs = after(turn("\n".join(tagged)), *RESULTS)
    elif name == "lfm2":
        text = '<|tool_call_start|>[write(mode=7, path="a b"), write(path="é")]<|tool_call_end|>'
        theirs = after(turn(text), *RESULTS)
    assert format.encode(ours) == plain_ids(own, theirs) or date.today() != today


@pytest.mark.parametrize(
    ("name", "after_words", "after_a_call"),
    [
        ("llama3_1", "<|eot_id|>", "<|eot_id|>"),
        ("gemma4_v10", "<turn|>", "<|tool_response>"),
        ("glm4moe", "<|user|>", "<|observation|>"),
        ("gptoss", "<|return|>", "<|call|>"),
    ],
)
def test_a_reply_ends_with_the_familys_own_token(name, after_words, after_a_call):
    for action, stop in ("Done.", after_words), (hg.call("write"), after_a_call):
        ids = chat(name).encode_reply(ask("Go."), action)
        assert (chat(name).text_of(ids[-1:]), chat(name).decode(ask("Go."), ids).finish_reason) == (
            stop,
            "stop",
        )


@each_family
def test_a_target_decodes_to_the_teachers_reply_less_what_has_no_room(name):
    format, calls = chat(name), CALLS[: 1 if name in ONE_CALL else 2]
    for asked in ask("Go."), after(turn("So.", "Earlier.", CALLS), *RESULTS):
        for words, made in ("Done.", []), ("Now.", calls):
            ids = format.encode_reply(asked, turn(words, "See the table.", made))
            message = format.decode(asked, ids).message
            assert message.get("reasoning_content") == (None if name in NO_THOUGHTS else "See the table.")
            assert ("table" in format.text_of(ids)) == (name not in NO_THOUGHTS)
            assert message["content"] == (None if made and name in NO_WORDS_WITH_CALLS else words)
            assert calls_of(message) == [("write", arguments) for arguments in ARGUMENTS[: len(made)]]


@each_family
def test_tags_in_a_teachers_text_are_learned_as_the_models_own(name):
    format, call = chat(name), {"name": "write", "arguments": ARGUMENTS[0]}
    tagged = turn(f"<think>\nHm.\n</think>\n\n<tool_call>\n{json.dumps(call)}\n</tool_call>")
    proper = turn("", "Hm.", CALLS[:1])
    assert format.encode_reply(ask("Go."), tagged) == format.encode_reply(ask("Go."), proper)
    parsed = format.without_tags(after(tagged))["messages"][-1]
    assert (parsed["reasoning_content"], calls_of(parsed)) == ("Hm.", calls_of(proper))


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("name", ["qwen3", "gemma4_v10", "gptoss"])
def test_results_in_tags_answer_the_calls_in_tags(name, role):
    bodies = (json.dumps({"name": "write", "arguments": arguments}) for arguments in ARGUMENTS)
    calls = "".join(f"<tool_call>{body}</tool_call>" for body in bodies)
    results = "\n".join(f"<tool_response>\n{result['content']}\n</tool_response>" for result in RESULTS)
    [data] = read_data([after(turn(calls), {"role": role, "content": results}, turn("Done."))])
    asked = chat(name).without_tags(data.call(data.learned[-1]).observation)
    assert chat(name).encode(asked) == chat(name).encode(after(turn("", None, CALLS), *RESULTS))


def survives(format, schema, arguments):
    """If the reply can be learned, it decodes to these arguments."""
    asked = ask("Go.", tools=[replies.tool("write", schema)])
    try:
        ids = format.encode_reply(asked, hg.call("write", **arguments))
    except UsageError as error:
        assert "cannot be learned" in str(error)
        return False
    [(name, read)] = calls_of(format.decode(asked, ids).message)
    assert (name, read) == ("write", arguments)
    assert [isinstance(read[key], bool) for key in arguments] == [
        isinstance(v, bool) for v in arguments.values()
    ]
    return True


@each_family
def test_arguments_survive_if_their_schema_has_a_type_and_else_are_never_learned_wrong(name):
    draw = random.Random(name)
    for _ in range(20):
        schema, arguments = replies.object_value(draw, odd=False)
        assert survives(chat(name), schema, arguments) or is_known_loss(name, arguments), arguments
        any_survive = survives(chat(name), *replies.object_value(draw))
        assert any_survive or FAMILIES[name] not in ("hermes", "harmony", "deepseek_v3", "deepseek_v31")


def is_known_loss(name, arguments):
    """docs/guides/models.md has the same list."""
    if name == "nemotron_3_nano":
        return None in arguments.values()
    return FAMILIES[name] == "olmo" and "from" in arguments


@pytest.mark.parametrize(
    ("name", "schema", "value"),
    [
        ("qwen3_6", {"$ref": "#/$defs/Point"}, {"x": 1}),
        ("glm5_3", {}, [1]),
        ("qwen3_6", {"type": ["string", "null"]}, "null"),
        ("llama3_1", {"type": ["string", "integer"]}, "7"),
        ("mistral_medium_3_5", {}, 7),
        ("gemma4_v10", {"type": "object"}, {"x": 1}),
        ("qwen3", {"type": "string"}, "</tool_call>"),
        ("qwen3_6", {"type": "string"}, "a</parameter>b"),
        ("gemma4_v10", {"type": "string"}, 'a<|"|>b'),
    ],
)
def test_what_vllm_would_read_as_something_else_is_refused(name, schema, value):
    assert not survives(chat(name), {"type": "object", "properties": {"x": schema}}, {"x": value})


@each_family
def test_a_stream_adds_up_to_the_reply_and_sends_no_markup(name):
    format, draw = chat(name), random.Random(name)
    prompt = format.encode(ask("Go."))
    thinking = format.is_thinking(prompt)
    whole = format.text_of(format.encode_reply(ask("Go."), turn("Now.", "Hm.", CALLS[:1]))[:-1])
    pieces, message = read(stream_reply(whole, format.spelling, TOOLS, thinking=thinking))
    assert set(added_up(pieces).values()) <= {"Now.", "Hm."} and message["tool_calls"]
    marks = replies.marks_in(whole, *format.spelling.opens, "<think></think>")
    for _ in range(300):
        text = replies.damaged(draw, draw.choice(["", "", " ", "So "]) + whole, marks)
        pieces, message = read(stream_reply(cut_up(draw, text), format.spelling, TOOLS, thinking=thinking))
        decoded = format.decode_after(prompt, format.tokenizer.encode(text), ask("Go.")).message
        assert added_up(pieces) == texts_of(message) == texts_of(decoded), text


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3_coder_v2", "lfm2_2_5"])
def test_no_text_of_a_policy_or_a_tool_forges_a_token_or_stops_the_run(name):
    format = chat(name)
    control = {id: token.content for id, token in format.tokenizer.added_tokens_decoder.items()}

    def control_ids(text):
        schema = {
            "type": "object",
            "properties": {"x": {"type": "string", "description": text, "enum": [text]}},
        }
        call = tool_call(f"{text}::a::b", {text: text, "list": [text], "dict": {text: text}}, "call00000")
        asked = after(
            turn(), ask("On.")["messages"][1], turn(text, text, [call]), {**RESULTS[0], "content": text}
        )
        return [
            id for id in format.encode(asked | {"tools": [replies.tool("write", schema)]}) if id in control
        ]

    # A template may take a text's `</think>` for the end of a thought, and then writes fewer of its own.
    assert control_ids(" ".join(token for token in control.values() if "think>" not in token)) == control_ids(
        "x"
    )


@each_family
def test_a_saved_format_gives_the_same_prompts_everywhere(name, tmp_path):
    format, draw, today = chat(name), random.Random(name), date.today()
    format.save(tmp_path)
    plain = AutoTokenizer.from_pretrained(tmp_path)
    again = hg.ChatFormat(plain)
    assert (again.template, again.stop_ids) == (format.template, format.stop_ids)
    for request in (conversations.request(draw) for _ in range(8)):
        assert plain_ids(plain, request) == format.encode(request) or date.today() != today


def test_each_call_comes_before_its_own_result_where_a_turn_holds_one():
    format = chat("llama3_1")
    swapped = after(turn("", None, CALLS[1:]), RESULTS[1], turn("", None, CALLS[:1]), RESULTS[0])
    assert format.encode(after(turn("", None, CALLS), *RESULTS[::-1])) == format.encode(swapped)
    with pytest.raises(UsageError, match="cannot be learned"):
        format.encode_reply(ask("Go."), turn("", None, CALLS))


def test_gemmas_next_prompt_extends_a_reply_that_speaks_and_calls():
    format, reply = chat("gemma4_v5", enable_thinking=True), turn("Now.", "Hm.", CALLS[:1])
    so_far = format.encode(ask("Go.")) + format.encode_reply(ask("Go."), reply)
    assert format.encode(after(reply, RESULTS[0]))[: len(so_far)] == so_far


@pytest.mark.parametrize("name", ["gemma3", "deepseek_r1_distill", "olmo3_think_v3", "mistral_nemo"])
def test_a_template_without_usable_tools_gets_the_built_in_format(name):
    format = chat(name)
    message = format.decode(ask("Go."), format.encode_reply(ask("Go."), turn("", "Hm.", CALLS))).message
    assert format.built_in and len(calls_of(message)) == 2
    assert ("reasoning_content" in message) == ("<think>" in template(name))


@each_family
def test_any_family_can_learn_the_built_in_format(name):
    format = chat(name, tools=False)
    for words, calls in ("Done.", []), ("Now.", CALLS):
        ids = format.encode_reply(ask("Go."), turn(words, "Hm.", calls))
        message = format.decode(ask("Go."), ids).message
        assert (message["content"], len(calls_of(message))) == (words, len(calls))


def test_an_unknown_syntax_is_refused_with_two_ways_out():
    with pytest.raises(UsageError, match=r'register_syntax.*"tools": False'):
        chat("minicpm5")
    assert chat("minicpm5", tools=False).built_in


@pytest.mark.parametrize("name", ["llama3_1", "gemma4_v10", "glm4moe", "lfm2", "qwen3", "qwen3_6"])
def test_a_model_of_an_earlier_version_keeps_the_format_that_it_was_trained_in(name, tmp_path):
    was_built_in, request = not name.startswith("qwen"), after(turn("So.", "Hm.", CALLS), *RESULTS)
    stored = (Path(__file__).parents[1] / "stored/model-2-adapter/chat_template.jinja").read_text()
    ours = "".join(stored.partition("{#- The model's own template. #}\n")[:2])
    ours, version_1 = ours.replace('"tools_as_sent": true', '"tools_as_sent": false'), tokenizer(name)
    version_1.chat_template = ours.replace(
        '"built_in": true', f'"built_in": {json.dumps(was_built_in)}'
    ) + template(name)
    tokenizer(name).save_pretrained(tmp_path / "released")
    (tmp_path / "released/harness_gym.json").write_text("{}")
    whole = plain_ids(version_1, request)
    tags = r"</?tool_(call|response)>"  # The release spelled those of the built-in format byte by byte.
    in_pieces = [
        piece
        for id, token in zip(whole, version_1.convert_ids_to_tokens(whole), strict=True)
        for piece in (version_1.convert_tokens_to_ids([*token]) if re.fullmatch(tags, token) else [id])
    ]
    released = AutoTokenizer.from_pretrained(tmp_path / "released")
    for old, wanted in (version_1, whole), (released, in_pieces if was_built_in else whole):
        hg.ChatFormat(old).save(tmp_path / "again")
        for format in hg.ChatFormat(old), hg.ChatFormat(AutoTokenizer.from_pretrained(tmp_path / "again")):
            assert (format.built_in, format.encode(request)) == (was_built_in, wanted)
    resumed = hg.ChatFormat(tokenizer(name))
    resumed.fall_back()
    assert resumed.encode(request) == wanted


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("qwen3_8", {"enable_thinking": False}),
        ("qwen3_8", {"reasoning_effort": "low", "preserve_thinking": None}),
        ("gemma4_v10", {"enable_thinking": True}),
        ("llama3_1", {"date_string": 'the "1st" %} #} 😀\n'}),
    ],
)
def test_variables_reach_the_template_and_are_saved_with_it(name, variables, tmp_path):
    format, request = chat(name, **variables), ask("Go.")
    wanted = plain_ids(tokenizer(name), request, **variables)
    assert format.encode(request) == wanted != chat(name).encode(request)
    format.save(tmp_path)
    plain = AutoTokenizer.from_pretrained(tmp_path)
    assert plain_ids(plain, request, enable_thinking=None, reasoning_effort="high") == wanted
    assert hg.ChatFormat(plain).chat_template_kwargs == variables


def test_bad_variables_are_refused_by_name():
    for variables, words in [
        ({"enable_thinkng": False}, "'enable_thinkng'.*It reads .*enable_thinking"),
        ({"messages": []}, "'messages'"),
        ({"reasoning_effort": "most"}, "most"),
        ({"enable_thinking": object()}, "JSON values"),
        ({"enable_thinking": "False"}, "enable_thinking='False'. Pass a bool"),
        ({"enable_thinking": 0}, "Pass a bool"),
        ("enable_thinking", "a dict"),
    ]:
        with pytest.raises(UsageError, match=words):
            hg.ChatFormat(tokenizer("qwen3_8"), chat_template_kwargs=variables)


def test_a_saved_syntax_that_is_not_registered_is_named():
    saved = tokenizer("qwen3")
    saved.chat_template = hg.ChatFormat(saved).template.replace('"syntax": "hermes"', '"syntax": "gone"')
    with pytest.raises(UsageError, match=r"'gone'.*register_syntax"):
        hg.ChatFormat(saved)


def test_a_granite_run_that_the_release_began_keeps_its_format():
    format = hg.ChatFormat(AutoTokenizer.from_pretrained(GRANITE))
    prompt = format.encode(asked := after(turn("", None, CALLS), *RESULTS))
    assert format.settings == {"syntax": "granite4"}
    format.fall_back()
    assert (format.syntax, format.settings, format.encode(asked)) == ("hermes", {}, prompt)


@pytest.mark.parametrize(("name", "syntax"), [(GRANITE, "granite4"), ("HuggingFaceTB/SmolLM3-3B", "hermes")])
def test_a_real_tokenizer_gets_its_own_tokens(name, syntax):
    format = hg.ChatFormat(own := AutoTokenizer.from_pretrained(name))
    asked = after(turn("", None, CALLS), *RESULTS)
    ids = format.encode_reply(asked, turn("Now.", "Hm.", CALLS))
    assert (format.syntax, format.built_in) == (syntax, False)
    assert ids.count(own.convert_tokens_to_ids("<tool_call>")) == 2
    assert format.decode(asked, ids).message.get("reasoning_content") == (
        "Hm." if "SmolLM3" in name else None
    )
