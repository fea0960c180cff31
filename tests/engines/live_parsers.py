"""Our parse of a reply equals that of vLLM's own parsers, with the flags that `export` prints."""

import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from harness_gym.wire.tool_syntax import parse_reply, syntax_named, syntaxes
from tests.engines.servers import VLLM
from tests.policy import replies, templates
from tests.policy.tiny import ask

SEEDS, DAMAGES = 40, 15
CASES = {name: (name, {}) for name in templates.FAMILIES} | {
    "qwen3_6 without thinking": ("qwen3_6", {"enable_thinking": False}),
    "gemma4 with thinking": ("gemma4_v5", {"enable_thinking": True}),
    "deepseek_v31 with thinking": ("deepseekv3_v5", {"thinking": True}),
    "deepseek_v4": ("deepseekv4_1_flash", {}),
    "granite4": (templates.GRANITE, {}),
}
# Forms that models write and templates do not.
OTHER_FORMS = {
    "llama_json": lambda text: [f"<|python_tag|>{text}", f"{text}; {text}", f"So.<|python_tag|>{text}"],
    "harmony": lambda text: [
        text.replace(
            " to=functions.write<|channel|>commentary ", "<|channel|>commentary to=write <|constrain|>"
        ),
        f"<|channel|>commentary<|message|>So.<|end|><|start|>assistant{text}",
    ],
    "lfm2": lambda text: [text.replace("\\n", "\n"), text.replace("\\'", "'").replace('\\"', '"')],
    "olmo": lambda text: (
        [re.sub(pattern, "", text) for pattern in (r"mail\.|rom", r"</?function_calls>|mail\.")] * 2
    ),
    "granite4": lambda text: [
        re.sub(r'(?<="arguments": ).*(?=}\n)', lambda found: json.dumps(found[0]), text),
        f"{text} So.",
    ],
    "mistral": lambda text: [text.replace("[ARGS]", "")],
}


def is_known_difference(syntax, prompt, text):
    """docs/guides/models.md has the same list."""
    marks = syntax.reasoning
    if syntax.name == "harmony":
        last = text.rpartition("<|start|>")
        return "<|message|>" not in last[2] and "<|" in text
    if syntax.name == "gemma":  # Its streaming parser, which we follow, reads these in another way.
        return (marks.end in text and marks.start not in text) or "thought" in text.replace(
            marks.start + "thought\n", "", 1
        )
    return marks.is_closed_after(prompt) and text.lstrip().startswith(marks.start)


def generated(case, folder):
    name, variables = CASES[case]
    chat, draw = templates.chat(name, **variables), random.Random(case)
    chat.tokenizer.save_pretrained(folder)
    syntax = syntax_named(case) if case == "deepseek_v4" else chat.spelling
    prompt, examples = chat.encode(ask("Go.")), []
    for _ in range(SEEDS):
        tools, reply = replies.tools_and_reply(draw)
        text = chat.text_of(chat.spell(ask("Go."), reply)[:-1])
        if case == "deepseek_v4":  # TRL has no template for it.
            text = text.replace("｜ calls", "｜tool_calls").replace("DSML｜ ", "DSML｜")
        if not chat.thinks(prompt, chat.tokenizer.encode(text)) and reply["reasoning_content"]:
            text = draw.choice([text, f"{syntax.reasoning.start}Hm.{syntax.reasoning.end}{text}"])
        elif text.startswith("</think>"):
            text = reply["reasoning_content"] + text
        examples.append((tools, [text, text, *OTHER_FORMS.get(syntax.name, lambda _: [])(text)]))
    marks = replies.marks_in(*(text for _, texts in examples for text in texts))
    for tools, texts in examples:
        for text in (texts[0], *(replies.damaged(draw, draw.choice(texts), marks) for _ in range(DAMAGES))):
            if not is_known_difference(syntax, chat.text_of(prompt), text):
                flags = syntax.vllm_flags(chat.thinks(prompt, chat.tokenizer.encode(text)))
                ours = parse_reply(text, syntax, tools, thinking=chat.is_thinking(prompt))
                yield (
                    syntax,
                    {
                        "folder": str(folder),
                        "flags": flags,
                        "prompt": prompt[-64:],
                        "text": text,
                        "tools": tools,
                    },
                    ours,
                )


@pytest.fixture(scope="module")
def parsed(tmp_path_factory):
    """By case, each reply with our parse and vLLM's."""
    folder = tmp_path_factory.mktemp("parsers")
    asked = {case: list(generated(case, folder / str(i))) for i, case in enumerate(CASES)}
    assert {syntax.name for rows in asked.values() for syntax, _, _ in rows} == set(syntaxes())
    command = [VLLM.with_name("python"), "-P", Path(__file__).with_name("vllm_parse.py"), folder / "out.json"]
    quiet = {"VLLM_LOGGING_LEVEL": "CRITICAL", "VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}
    given = json.dumps([request for rows in asked.values() for _, request, _ in rows])
    subprocess.run(command, input=given, text=True, check=True, env=os.environ | quiet)
    theirs = iter(json.loads((folder / "out.json").read_text()))
    return {
        case: [(request, ours, next(theirs)) for _, request, ours in rows] for case, rows in asked.items()
    }


def gist(reasoning, content, calls):
    def canonical(arguments):
        try:
            return json.dumps(json.loads(arguments))
        except ValueError:
            return arguments

    return (
        (reasoning or "").strip(),
        (content or "").strip(),
        [(name, canonical(text)) for name, text in calls],
    )


@pytest.mark.parametrize("case", CASES)
def test_a_reply_is_parsed_as_vllm_parses_it(parsed, case):
    differences, called = [], 0
    for request, message, theirs in parsed[case]:
        calls = [
            (made["function"]["name"], made["function"]["arguments"])
            for made in message.get("tool_calls", [])
        ]
        called += bool(calls)
        if (ours := gist(message.get("reasoning_content"), message["content"], calls)) != gist(*theirs):
            differences.append(f"{request['text']!r}\n  ours   {ours}\n  theirs {gist(*theirs)}")
    assert not differences, f"{len(differences)} differ:\n" + "\n".join(sorted(differences, key=len)[:4])
    assert SEEDS / 2 < called < len(parsed[case]) - SEEDS
