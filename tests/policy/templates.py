"""Real chat templates, from the installed TRL package, on stand-in tokenizers with a token for each byte."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import harness_gym as hg

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
GRANITE = "ibm-granite/granite-4.0-350m"  # TRL has no template for it.

# A template, and its syntax.
FAMILIES = {
    "qwen3": "hermes",
    "qwen3_6": "qwen_xml",
    "nemotron_3_nano": "qwen_xml",
    "smollm3_v2": "hermes",
    "llama3_1": "llama_json",
    "gemma4_v10": "gemma",
    "glm4moe": "glm",
    "glm5_3": "glm",
    "gptoss": "harmony",
    "mistral_medium_3_5": "mistral",
    "deepseekv3_v4": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v31",
    "deepseekv4_1_flash": "deepseek_v41",
    "olmo3_instruct_v3": "olmo",
    "lfm2_2_5_v5": "lfm2",
    "lfm2": "lfm2",
}

_SPECIAL = re.compile(
    r"""<[|｜][\w▁"]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{3,}\]|\[gMASK\]|<sop>|<(?:start|end)_of_turn>|｜DSML｜"""
)
_TAGS = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>")
# By the start of a template's name: its EOS, and the tokens that its source does not spell.
_TOKENS = {
    "llama": ["<|eot_id|>", "<|eom_id|>", "<|python_tag|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "gptoss": ["<|return|>", "<|constrain|>"],
    "lfm": ["<|im_end|>", "<|tool_call_start|>", "<|tool_call_end|>"],
    "qwen": ["<|im_end|>"],
}


def template(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer(name):
    source = template(name)
    more = next((tokens for start, tokens in _TOKENS.items() if name.startswith(start)), ["<|eos|>"])
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({"<|bos|>", *more, *_SPECIAL.findall(source)}))
    core.add_tokens(sorted(set(_TAGS.findall(source))))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|bos|>", eos_token=more[0], chat_template=source
    )


@cache
def chat(name, **variables):
    own = AutoTokenizer.from_pretrained(name) if name == GRANITE else tokenizer(name)
    return hg.ChatFormat(own, chat_template_kwargs=variables)
