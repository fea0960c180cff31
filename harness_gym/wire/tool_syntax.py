"""How each family of models spells its replies, and reading such a reply, whole or as it is written."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from importlib.metadata import entry_points

from harness_gym.errors import UsageError, unknown
from harness_gym.messages import Message, Tool, tool_call
from harness_gym.wire import call_readers as readers
from harness_gym.wire import python_calls
from harness_gym.wire.codec import Piece, pieces_of
from harness_gym.wire.thoughts import Call, Channels, Thought
from harness_gym.wire.unfinished import Text

GROUP = "harness_gym.syntaxes"


@dataclass(frozen=True)
class Syntax:
    """How a family of models writes tool calls and reasoning. Pass one to `register_syntax`.

    It only reads. The model's chat template does the writing.

    Args:
        name: What `ChatFormat.syntax` and a saved model call it.
        read: Takes a reply without its reasoning, and the request's tools. It returns the words beside the
            calls, and a list of calls. Each call is a name and its arguments, as a dict or as JSON. It must
            not raise, whatever the model wrote.
        opens: The marks with which a call can begin. A stream sends the words before the first mark at
            once, so the words that `read` returns must start with those.
        starts: Marks that begin a call only at the start of a reply. With "", no words are sent early.
        thought: The two marks around reasoning.
        stops: Tokens that end a reply, besides the one that the template ends a turn with.
        vllm_parser: The `--tool-call-parser` that `harness-gym export` prints.
        parallel: Whether the template can show several calls in one turn. If not, each gets its own turn.
        example: A call in this syntax, for a template that shows calls but does not list the tools.
        writer: Jinja that writes a turn's `calls`, for a template that lists the tools but shows no calls.
        hides_calls: Whether calls are taken out of the text when a request forbids them.
        sign: A text that only this family's templates have, if they write calls as another family's do.
    """

    name: str
    read: Callable[[str, Sequence[Tool]], readers.Read]
    _: KW_ONLY
    opens: Sequence[str]
    starts: Sequence[str] = ()
    thought: tuple[str, str] | Thought = ("<think>", "</think>")
    stops: Sequence[str] = ()
    vllm_parser: str | None = None
    parallel: bool = True
    example: str | None = None
    writer: str | None = None
    hides_calls: bool = False
    sign: str = ""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[\w.-]+", self.name) and callable(self.read)):
            raise UsageError("A Syntax takes a name of letters and digits, and a function that reads calls.")
        pair = ("a", "b") if isinstance(self.thought, Thought) else self.thought
        for name, marks in (
            ("opens", self.opens),
            ("starts", self.starts),
            ("stops", self.stops),
            ("thought", pair),
        ):
            if not isinstance(marks, list | tuple) or not all(isinstance(mark, str) for mark in marks):
                raise UsageError(f"{name} must be a list of strings, not {marks!r}.")
        if len(pair) != 2 or "" in (*pair, *self.opens):
            raise UsageError("thought takes two marks, and no mark in it or in opens may be empty.")

    @property
    def reasoning(self) -> Thought:
        if isinstance(self.thought, Thought):
            return self.thought
        return (
            Thought() if tuple(self.thought) == ("<think>", "</think>") else Thought(*self.thought, None, ())
        )

    def vllm_flags(self, thinks: bool) -> list[str]:
        """For a model that does not think, most reasoning parsers would take each reply for a thought."""
        calls, thought = self.vllm_parser, self.reasoning.vllm_parser
        flags = ["--enable-auto-tool-choice", "--tool-call-parser", calls] if calls else []
        return flags + (
            ["--reasoning-parser", thought] if thought and (thinks or self.reasoning.anywhere) else []
        )


def _deepseek(name: str, read: Callable[[str, Sequence[Tool]], readers.Read], call: str) -> Syntax:
    example = f"{readers.CALLS_BEGIN}{readers.CALL_BEGIN}{call}{readers.CALL_END}{readers.CALLS_END}"
    return Syntax(name, read, opens=[readers.CALLS_BEGIN], vllm_parser=name, example=example)


def _dsml(name: str, read: readers.Dsml) -> Syntax:
    thought = Thought(vllm_parser=name, ended_by=read.blocks, recurs=True)
    return Syntax(name, read, opens=read.opens, thought=thought, vllm_parser=name, hides_calls=True)


_WRITE_HERMES = (
    "{% for call in calls %}{{ '<tool_call>\\n' ~ call.function | tojson ~ '\\n</tool_call>' }}"
    "{{ '' if loop.last else '\\n' }}{% endfor %}"
)
_WRITE_LFM2 = (
    "<|tool_call_start|>[{% for call in calls %}{{ call.function.name }}("
    "{% for key, value in call.function.arguments.items() %}"
    "{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}{% endfor %}"
    "){{ '' if loop.last else ', ' }}{% endfor %}]<|tool_call_end|>"
)
_OURS = [
    Syntax(
        "granite4", readers.granite4, opens=["<tool_call>"], vllm_parser="granite4", sign="<|end_of_role|>"
    ),
    Syntax("hermes", readers.hermes, opens=["<tool_call>"], vllm_parser="hermes", writer=_WRITE_HERMES),
    Syntax(
        "qwen_xml",
        readers.qwen_xml,
        opens=["<tool_call>", "<function="],
        vllm_parser="qwen3_xml",
        hides_calls=True,
    ),
    Syntax(
        "glm",
        readers.glm,
        opens=["<tool_call>"],
        thought=Thought(vllm_parser="glm47", recurs=True),
        stops=["<|observation|>"],
        vllm_parser="glm47",
        hides_calls=True,
    ),
    Syntax(
        "gemma",
        readers.gemma,
        opens=["<|tool_call>", "<tool_call|>"],
        thought=Thought(
            "<|channel>", "<channel|>", "gemma4", ("<|tool_call>",), "thought\n", recurs=True, anywhere=True
        ),
        stops=["<|tool_response>"],
        vllm_parser="gemma4",
        hides_calls=True,
    ),
    Syntax(
        "mistral",
        readers.mistral,
        opens=["[TOOL_CALLS]"],
        thought=Thought("[THINK]", "[/THINK]", "mistral", ("[TOOL_CALLS]",), recurs=True, anywhere=True),
        vllm_parser="mistral",
        hides_calls=True,
    ),
    Syntax(
        "llama_json",
        readers.llama_json,
        opens=["<|python_tag|>"],
        starts=["{"],
        stops=["<|eom_id|>"],
        vllm_parser="llama3_json",
        parallel=False,
    ),
    Syntax(
        "harmony",
        lambda text, tools: (text, []),  # A call is a message of its own, which `Channels` reads.
        opens=[],
        thought=Channels(),
        stops=["<|call|>"],
        vllm_parser="openai",
        parallel=False,
        hides_calls=True,
    ),
    _deepseek(
        "deepseek_v3", readers.deepseek_v3, f"function{readers.SEPARATOR}NAME\n```json\nARGUMENTS\n```"
    ),
    _deepseek("deepseek_v31", readers.deepseek_v31, f"NAME{readers.SEPARATOR}ARGUMENTS"),
    _dsml("deepseek_v4", readers.Dsml("", "tool_calls", "toolcalls", "tool")),
    _dsml("deepseek_v41", readers.Dsml(" ", "calls", "tool_calls")),
    Syntax("lfm2", python_calls.lfm2, opens=["<|tool_call_start|>"], vllm_parser="lfm2", writer=_WRITE_LFM2),
    Syntax("olmo", python_calls.olmo, opens=[], starts=[""], stops=["<|im_end|>"], vllm_parser="olmo3"),
]
_registered: dict[str, Syntax] = {}


def register_syntax(syntax: Syntax) -> None:
    """Teach this process a family's syntax. Call it before you load such a model.

    A `ChatFormat` tries it before the bundled ones, and takes the first that reads back a call that the
    model's template writes. A package can instead name a `Syntax` in the entry points "harness_gym.syntaxes",
    which the command line finds too.
    """
    if not isinstance(syntax, Syntax):
        raise UsageError(f"register_syntax takes an hg.Syntax, not {syntax!r}.")
    if any(syntax.name == ours.name for ours in _OURS):
        raise UsageError(f"{syntax.name!r} is a bundled syntax. Give yours another name.")
    _registered[syntax.name] = syntax


def syntaxes() -> dict[str, Syntax]:
    """By name, in the order in which they are tried."""
    _register_installed()
    return _registered | {syntax.name: syntax for syntax in _OURS}


def syntax_named(name: str) -> Syntax:
    known = syntaxes()
    if not isinstance(name, str) or name not in known:
        raise UsageError(f"{unknown('syntax', name, known)} Add your own with hg.register_syntax.")
    return known[name]


@cache
def _register_installed() -> None:
    for point in entry_points(group=GROUP):
        try:
            register_syntax(point.load())
        except Exception as error:  # It runs another package's code.
            raise UsageError(f"The entry point {point.value} of {GROUP} gives no syntax: {error}") from error


def parse_reply(text: str, syntax: Syntax, tools: Sequence[Tool] = (), *, thinking: bool = False) -> Message:
    """A model's text as an assistant message. `thinking` says that the prompt has opened a thought.

    >>> parse_reply("<think>Hm.</think>Yes.", syntax_named("hermes"))
    {'role': 'assistant', 'content': 'Yes.', 'reasoning_content': 'Hm.'}
    """
    return _message(list(_parts(Text([text]), syntax, thinking)), syntax, tools)


def stream_reply(
    chunks: Iterable[str],
    syntax: Syntax,
    tools: Sequence[Tool] = (),
    *,
    thinking: bool = False,
    may_call: bool = True,
) -> Generator[Piece, None, Message]:
    """Return what `parse_reply` does, and on the way yield its texts, each piece as soon as it is certain.

    From the first mark of a call on, the words wait for the end of the reply.
    """
    if not (may_call or syntax.hides_calls):
        syntax = replace(syntax, read=lambda text, tools: (text, []), opens=[], starts=[])
    parts, texts = [], {"reasoning_content": _Early([], []), "content": _Early(syntax.opens, syntax.starts)}
    for part in _parts(Text(chunks), syntax, thinking):
        parts.append(part)
        if isinstance(part, Piece) and (certain := texts[part.field].add(part.text)):
            yield Piece(part.field, certain)
    message = _message(parts, syntax, tools)
    if not may_call:
        message.pop("tool_calls", None)
        message["content"] = message["content"] or ""
    for field, whole in pieces_of(message):
        if len(whole) > texts[field].sent or not whole:
            yield Piece(field, whole[texts[field].sent :])
    return message


def _parts(text: Text, syntax: Syntax, thinking: bool) -> Iterator[Piece | Call]:
    """Without the white space that begins a thought, and the newlines that follow one."""
    has_marks = thinking
    is_new = {"reasoning_content": True, "content": True}
    for part in syntax.reasoning.split(text, thinking):
        if isinstance(part, Piece) and is_new[part.field]:
            has_marks = has_marks or part.field == "reasoning_content"
            kept = part.text.lstrip("\n" * has_marks if part.field == "content" else None)
            part, is_new[part.field] = Piece(part.field, kept), not kept
        yield part


def _message(parts: Sequence[Piece | Call], syntax: Syntax, tools: Sequence[Tool]) -> Message:
    thought, text = (
        "".join(part.text for part in parts if isinstance(part, Piece) and part.field == field)
        for field in ("reasoning_content", "content")
    )
    try:
        words, found = syntax.read(text, tools)
    except RecursionError:  # The model nested its arguments too deeply.
        words, found = text, []
    calls = [tool_call(*call) for call in (*(part for part in parts if isinstance(part, Call)), *found)]
    message: Message = {"role": "assistant", "content": words}
    if thought := thought.rstrip():
        message["reasoning_content"] = thought
    if calls:
        for function in (call["function"] for call in calls):
            function["name"], function["arguments"] = map(_escaped, (function["name"], function["arguments"]))
        # A stream has sent the first words, with any space before them, by the time that a call follows.
        spoken = words.strip()
        message["content"] = (spoken and text[: len(text) - len(text.lstrip())] + spoken) or None
        message["tool_calls"] = calls
    return message


def _escaped(text: str) -> str:
    """JSON can spell half a surrogate pair, and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


class _Early:
    """The part of a growing text that may be sent: up to any mark, and without its last white space."""

    def __init__(self, opens: Sequence[str], starts: Sequence[str]) -> None:
        self.sent, self._opens, self._starts = 0, opens, tuple(starts)
        self._space: list[str] = []
        self._tail, self._is_over = "", False

    def add(self, text: str) -> str:
        text, is_first = self._tail + text, not (self.sent or self._space)
        self._is_over = self._is_over or (is_first and text.startswith(self._starts))
        if self._is_over:
            return ""
        found = [at for mark in self._opens if (at := text.find(mark)) >= 0]
        begun = [len(text) - n for mark in self._opens for n in range(len(mark)) if text.endswith(mark[:n])]
        unsure = [0] * (is_first and any(start.startswith(text) for start in self._starts))
        end = min([*found, *begun, *unsure, len(text)])
        self._tail, self._is_over = text[end:], bool(found)
        words = text[:end].rstrip()
        certain = "".join([*self._space, words]) if words else ""
        self._space[0 if words else len(self._space) :] = filter(None, [text[len(words) : end]])
        self.sent += len(certain)
        return certain
