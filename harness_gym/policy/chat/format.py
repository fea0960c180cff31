"""Between messages and a model's token ids."""

import copy
import itertools
import json
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from harness_gym.errors import UsageError
from harness_gym.messages import Action, Message, Observation, Reply, to_reply
from harness_gym.policy.chat import probes
from harness_gym.policy.chat.coordinates import Pointing
from harness_gym.policy.chat.images import Images, Picture, image_urls, read_image, with_images_from_user
from harness_gym.policy.chat.renderer import Renderer, common
from harness_gym.policy.chat.targets import Targets, all_untagged, untagged
from harness_gym.policy.chat.template import ChatTemplate
from harness_gym.wire.tool_syntax import Syntax, parse_reply

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


class ChatFormat:
    """Turns messages into a model's token ids, and sampled ids into a reply, in the model's own format.

    It finds the syntax of tool calls by having the chat template write one. If the template has no tools, it
    still marks the turns, and tools are spelled out inside them in the built-in format.

    Args:
        tokenizer: A tokenizer, or a processor, with which images are encoded too.
        images: False gives the model a note in place of each image.
        chat_template_kwargs: Variables of the chat template, such as {"enable_thinking": False}. They are
            added to those that the model was saved with. {"tools": False} chooses the built-in format.

    Attributes:
        syntax: The name of the way in which the model spells a call, such as "hermes" or "gemma".
        stop_ids: The tokens that end a reply.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase | ProcessorMixin",
        *,
        images: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not hasattr(tokenizer, "apply_chat_template"):
            raise UsageError("ChatFormat takes a tokenizer, such as AutoTokenizer.from_pretrained(name).")
        if type(tokenizer).__name__ == "MistralCommonBackend":
            raise UsageError("This tokenizer has no chat template. Load it with mistral_format=False.")
        self.processor: Any = tokenizer if hasattr(tokenizer, "image_processor") else None
        self.tokenizer: Any = getattr(self.processor, "tokenizer", tokenizer)
        template = ChatTemplate.of(self.tokenizer, self.processor)
        if self.processor and images and template.is_for_base_model:
            raise UsageError("This model has no chat template to place images. Pass images=False.")
        self.vision = Images(self.processor) if self.processor and images else None
        self.has_own_coordinates = True
        # Encoding sets flags on the tokenizer.
        self._lock = self.vision.lock if self.vision else threading.RLock()
        template = replace(template.with_variables(chat_template_kwargs), images=bool(self.vision))
        self._renderer = probes.fitted(Renderer(self.tokenizer, self._lock, template))
        self.stop_ids = probes.stop_ids(self._renderer)
        self.syntax = self.spelling.name

    @property
    def spelling(self) -> Syntax:
        return self._renderer.syntax

    @cached_property
    def settings(self) -> dict[str, str]:
        """For stored results and checkpoints. It is empty for a format that earlier versions chose too."""
        template = self._renderer.template
        is_new = template.writes_calls or self.syntax not in ("hermes", "qwen_xml")
        given = dict(template.variables)
        is_plain = given == {"tools": False} and not self._renderer.tags_as_tokens
        if is_plain and not probes.as_of_old(self._renderer.changed(built_in=False)):
            return {}
        variables = {"chat_template_kwargs": json.dumps(given)} if given else {}
        return variables | ({"syntax": self.syntax} if is_new else {})

    def fall_back(self) -> None:
        """Take the format that earlier versions chose for this model, to go on with a run that one began."""
        if list(self.settings) == ["syntax"]:
            plain = self._renderer.changed(tools_as_sent=True, writes_calls=False)
            self._renderer = probes.as_of_old(plain) or probes.built_in(plain)
            self.syntax, self.settings = self.spelling.name, {}

    @property
    def built_in(self) -> bool:
        """Whether tools are in the built-in format."""
        return self._renderer.template.built_in

    @property
    def chat_template_kwargs(self) -> dict[str, Any]:
        """Those that were given, and those that the model was saved with."""
        return copy.deepcopy(dict(self._renderer.template.variables))

    @property
    def template(self) -> str:
        """The chat template that renders every prompt: our part, and then the model's own."""
        return self._renderer.template.source

    def encode(self, observation: Observation) -> list[int]:
        """The prompt, as a server would render it. No text in a message becomes a control token."""
        return self.encode_with_pictures(observation)[0]

    def images(self, observation: Observation) -> list["Image"]:
        """The images that `encode` makes room for, in order, to pass to the processor's `image_processor`."""
        return [image for picture in self.pictures(observation) if (image := read_image(picture.url))]

    def encode_with_pictures(self, observation: Observation) -> tuple[list[int], list[Picture]]:
        """The prompt, and the pictures that its placeholders stand for."""
        pictures = self.pictures(observation)
        ids = self._renderer.render(self._as_seen(observation["messages"]), observation["tools"], prompt=True)
        return self.vision.expand(ids, pictures) if self.vision else ids, pictures

    def pictures(self, observation: Observation) -> list[Picture]:
        """The images of a conversation that can be read, in order, each with the room that it takes."""
        if not self.vision:
            return []
        urls = image_urls(with_images_from_user(observation["messages"], self.vision.picture))
        return [picture for url in urls if (picture := self.vision.picture(url))]

    def encode_reply(self, observation: Observation, action: Action) -> list[int]:
        """What the model would have to sample, after `encode(observation)`, to give a teacher's reply.

        A thought or a call that stands in the text between tags is taken for one. Reasoning, and words
        beside a call, are left out where the model's format has no room for them.

        Raises:
            HarnessGymError: If the ids would decode to anything else than the reply.
        """
        reply = untagged(to_reply(action).message, self.spelling, observation["tools"])
        targets, seen = self._targets(observation, reply)
        return targets.exact(seen)

    def spell(self, observation: Observation, action: Action) -> list[int]:
        """As `encode_reply`, but just as the template writes it, whatever that decodes to."""
        targets, seen = self._targets(observation, to_reply(action).message)
        return targets.as_written(seen)

    def without_tags(self, observation: Observation) -> Observation:
        """A teacher's conversation as this model would have had it, with its thoughts and calls parsed."""
        messages = list(all_untagged(observation["messages"], self.spelling, observation["tools"]))
        return {**observation, "messages": messages}

    def decode(self, observation: Observation, sampled: Sequence[int]) -> Reply:
        """Sampled ids as a reply. Unless they end in one of `stop_ids`, it counts as cut off."""
        return self.decode_after(self.encode(observation), sampled, observation)

    def decode_after(self, prompt: Sequence[int], sampled: Sequence[int], observation: Observation) -> Reply:
        """As `decode`, for a prompt that is already encoded."""
        ids = [int(id) for id in sampled]
        stopped = bool(ids) and ids[-1] in self.stop_ids
        text = self.text_of(ids[:-1] if stopped else ids)
        message = parse_reply(text, self.spelling, observation["tools"], thinking=self.is_thinking(prompt))
        return Reply(self.aimed(message, observation), "stop" if stopped else "length")

    def aimed(self, reply: Message, observation: Observation) -> Message:
        """With the model's points in the pixels of the screen."""
        pointing = self._pointing(observation["messages"])
        return pointing.for_screen(reply) if pointing else reply

    def thinks(self, prompt: Sequence[int], sampled: Sequence[int]) -> bool:
        """Whether a reply starts with a thought, even an empty one."""
        start = self.spelling.reasoning.start
        return self.is_thinking(prompt) or self.text_of(sampled).lstrip().startswith(start)

    def reply_header(self) -> list[int]:
        """The tokens that end every prompt, from a control token on, so that no text can imitate them."""
        after_user, after_tool = (
            self._renderer.render(probes.CHAT[:n], probes.TOOLS, prompt=True) for n in (2, 4)
        )
        ending = after_user[len(after_user) - common(after_user[::-1], after_tool[::-1]) :]
        return list(itertools.dropwhile(lambda id: self.text_of([id]) not in self._renderer.control, ending))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the tokenizer or processor, with this format as its chat template, and a generation config.

        Call it after the model's `save_pretrained`, whose generation config has defaults that we never use.
        """
        from transformers import GenerationConfig

        with self._lock:
            saved = tokenizer = copy.copy(self.tokenizer)
            tokenizer.sanitize_control_tokens = not self.processor  # Idefics3's processor fails with it.
            if self.processor:
                saved = copy.copy(self.processor)
                saved.tokenizer = tokenizer
            saved.chat_template = tokenizer.chat_template = self.template
            saved.save_pretrained(folder)
        ids = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
        GenerationConfig(eos_token_id=self.stop_ids, **ids).save_pretrained(folder)

    def is_thinking(self, prompt: Sequence[int]) -> bool:
        return self._renderer.is_thinking(prompt)

    def text_of(self, ids: Sequence[int]) -> str:
        return self._renderer.text_of(ids)

    def _targets(self, observation: Observation, reply: Message) -> tuple[Targets, Message]:
        *messages, seen = self._as_seen([*observation["messages"], reply])
        return Targets(self._renderer, self.stop_ids, messages, observation["tools"]), seen

    def _as_seen(self, messages: Sequence[Message]) -> Sequence[Message]:
        if pointing := self._pointing(messages):
            messages = [pointing.for_model(message) for message in messages]
        return with_images_from_user(messages, self.vision.picture) if self.vision else messages

    def _pointing(self, messages: Sequence[Message]) -> Pointing | None:
        return Pointing.of(messages, self.vision) if self.vision and self.has_own_coordinates else None
