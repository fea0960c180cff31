"""Finding out what a chat template can do, by having it render small conversations."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness_gym.errors import UsageError
from harness_gym.messages import Message, Tool, tool_call
from harness_gym.policy.chat.renderer import Renderer, common, say
from harness_gym.wire.tool_syntax import Syntax, parse_reply, syntax_named, syntaxes

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "probe"}}}
TOOLS: list[Tool] = [
    {"type": "function", "function": {"name": "probe", "description": "does-b", "parameters": _PARAMETERS}}
]
_CALL: Message = {
    "role": "assistant",
    "content": None,
    "tool_calls": [tool_call("probe", {"x": 70707}, "call0")],
}
_RESULT: Message = {"role": "tool", "content": "result-c", "tool_call_id": "call0"}
_USER = say("user", "words-a")
CHAT = [say("system", "rules-a"), _USER, _CALL, _RESULT]
_BUILT_IN = 'chat_template_kwargs={"tools": False}'

_log = logging.getLogger("harness_gym")


def fitted(plain: Renderer) -> Renderer:
    """With the syntax of the template's calls, and all that it needs done to a request."""
    template = plain.template
    _check_greeting(plain)
    if "tools" in template.variables and not template.built_in:
        return built_in(plain)
    if template.syntax:  # It was saved so.
        return plain
    if template.is_old:
        return as_of_old(plain) or built_in(plain)
    for candidate in _candidates(plain):
        if syntax := _syntax_of(candidate):
            return _tolerant(candidate.changed(syntax=syntax.name, one_call=not syntax.parallel))
    if old := as_of_old(plain):
        return old
    if _shows_all(plain):
        raise UsageError(
            "This model's template writes tool calls in a syntax that we cannot read. Add it with "
            f"hg.register_syntax, or pass {_BUILT_IN} to train in the built-in format, which needs SFT first."
        )
    if "does-b" in plain.shown([_USER], TOOLS):
        _log.warning(
            "This model's template lists tools, but loses the system prompt, a call or a result. So tools "
            "are in the built-in format, which needs SFT first."
        )
    return built_in(plain)


def stop_ids(renderer: Renderer) -> list[int]:
    """First the control token that closes an assistant's turn, which need not be the tokenizer's EOS."""
    special = {id for id, token in renderer.tokenizer.added_tokens_decoder.items() if token.special}

    def after_reply(*following: Message) -> list[int]:
        a, b = (renderer.render([_USER, say("assistant", text), *following], []) for text in "ab")
        return [id for id in a[common(a, b) :] if id in special][:1]

    eos = [renderer.tokenizer.eos_token_id]
    if closing := after_reply():
        found = closing + eos
    elif renderer.template.built_in:
        found = eos + after_reply(_USER)
    else:  # As in GLM, the token of the next role ends a reply.
        found = after_reply(_USER) + eos
    found += [renderer.control.get(token) for token in renderer.syntax.stops]
    if not (ids := [id for id in dict.fromkeys(found) if isinstance(id, int)]):
        raise UsageError("Nothing would end this model's replies. Set the tokenizer's eos_token.")
    return ids


def _check_greeting(renderer: Renderer) -> None:
    try:
        if "words-a" in renderer.text_of(renderer.render([_USER], [], prompt=True)):
            return
        why = "the text is lost"
    except UsageError as error:
        if renderer.template.variables:  # It may refuse one of them.
            raise
        why = f"{type(error.__cause__).__name__}: {error.__cause__}"
    raise UsageError(
        f"This tokenizer's chat template does not render a message of plain text ({why}). "
        "Use a text model, or set its chat_template to one that does."
    )


def built_in(plain: Renderer) -> Renderer:
    has_system_role = "rules-a" in plain.shown(CHAT[:2], [])
    return replace(plain, template=replace(plain.template.in_built_in_format(), system_role=has_system_role))


def _candidates(plain: Renderer) -> Iterator[Renderer]:
    """The template with whatever makes it show all that a harness sends."""
    text = plain.shown(CHAT, TOOLS)
    if not text:
        plain = plain.changed(text_arguments=True)
        text = plain.shown(CHAT, TOOLS)
    if "result-c" not in text or "rules-a" not in text:
        return
    own, known = plain.template.own, syntaxes().values()
    if "does-b" in text and "70707" in text:
        yield plain
    elif "70707" in text:
        yield from (plain.changed(syntax=s.name, lists_tools=True) for s in known if s.example)
    elif "does-b" in text:
        for source in own, plain.control:
            writers = (s for s in known if s.writer and any(mark in source for mark in s.opens))
            yield from (plain.changed(syntax=s.name, writes_calls=True) for s in writers)


def _syntax_of(renderer: Renderer) -> Syntax | None:
    """One that reads back a first call, and one that follows a result."""
    named = renderer.template.syntax
    known = (
        [syntax_named(named)]
        if named
        else [s for s in syntaxes().values() if s.sign in renderer.template.own]
    )
    for asked in CHAT[:2], CHAT:
        known = [syntax for syntax, read in _read_back(renderer, asked, known) if not read["content"]]
    return known[0] if known else None


def as_of_old(plain: Renderer) -> Renderer | None:
    """The test by which earlier versions chose between a model's own format and the built-in one."""
    if _shows_all(plain) and "</tool_call>" in plain.shown(CHAT, TOOLS):
        for syntax, _ in _read_back(plain, CHAT[:2], [syntax_named("hermes"), syntax_named("qwen_xml")]):
            return plain.changed(syntax=syntax.name)
    return None


def _shows_all(renderer: Renderer) -> bool:
    text = renderer.shown(CHAT, TOOLS)
    return all(words in text for words in ("rules-a", "does-b", "70707", "result-c"))


def _read_back(
    renderer: Renderer, asked: Sequence[Message], known: Sequence[Syntax]
) -> Iterator[tuple[Syntax, Message]]:
    try:
        prompt = renderer.text_of(renderer.render(asked, TOOLS, prompt=True))
        ids, stops = renderer.reply_after(asked, TOOLS, _CALL), stop_ids(renderer)
    except UsageError:
        return
    for syntax in known:
        ends = {*stops, *map(renderer.control.get, syntax.stops)}
        text = renderer.text_of(ids[: next((i for i, id in enumerate(ids) if id in ends), None)])
        read = parse_reply(text, syntax, TOOLS, thinking=syntax.reasoning.is_open_after(prompt))
        calls = [
            (c["function"]["name"], "".join(c["function"]["arguments"].split()))
            for c in read.get("tool_calls", [])
        ]
        if calls == [("probe", '{"x":70707}')]:
            yield syntax, read


def _tolerant(renderer: Renderer) -> Renderer:
    """A policy or a harness may cause any of these conversations, so none may stop a run."""

    def shown(*messages: Message) -> str:
        return renderer.shown(messages, TOOLS)

    speaks: Message = {**_CALL, "content": "words-d"}
    text = shown(_USER, speaks, _RESULT)
    needs = {
        "alternates": not (shown(_USER, _USER) and shown(*CHAT, _USER)),
        "needs_words": not shown(_USER, say("assistant", ""), _USER),
        "words_in_thought": not shown(_USER, {**speaks, "reasoning_content": "Hm."}, _RESULT),
        "words_apart": text.find("words-d") > text.find("70707"),
    }
    renderer = renderer.changed(**needs)
    if needs["words_apart"]:
        # That helps only if the template joins the two turns again.
        reply, stops = renderer.reply_after([_USER], TOOLS, speaks), stop_ids(renderer)
        end = next((i for i, id in enumerate(reply) if id in stops), None)
        return renderer.changed(words_apart="70707" in renderer.text_of(reply[:end]))
    return renderer
