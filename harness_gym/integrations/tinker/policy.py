"""A model on a Tinker server, as a policy."""

import copy
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from harness_gym.console import plain, say_once
from harness_gym.errors import HarnessGymError, SetupError, UsageError, unknown, whole_number
from harness_gym.integrations.tinker.adapter import Adapter
from harness_gym.integrations.tinker.download import FILES
from harness_gym.integrations.tinker.service import Service
from harness_gym.messages import Observation, Reply, Usage, to_reply
from harness_gym.policy.chat.format import ChatFormat
from harness_gym.policy.chat.images import image_urls
from harness_gym.policy.chat.turns import CONTEXT_OVERFLOW
from harness_gym.storage import replacing

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class TinkerPolicy:
    """A model that a Tinker server samples from. Many threads can call it at once.

    Prompts are rendered here and sent as token ids, and each reply records the ids that were sampled. The
    temperature is 1, since that is the one at which Tinker trains.

    Args:
        model: The server's name for the model.
        base_url: A server of your own. The default is TINKER_BASE_URL, or else the hosted service.
        api_key: The server's key. TINKER_API_KEY stands in for it only if there is no `base_url`.
        lora: The rank of the adapter that is trained.
        max_tokens: The longest reply.
        context_window: The most tokens in a prompt and its reply. The default is what the server reports.
        chat_template_kwargs: Variables of the chat template, such as {"enable_thinking": False}.
        tokenizer: The model's tokenizer. By default the SDK loads it from Hugging Face.
        timeout: The seconds that one request may take.
        seed: For a new adapter's weights.

    Attributes:
        context_window: As it was given or reported. Pass it to the env too, which tells the harness.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        lora: int = 32,
        max_tokens: int = 1024,
        context_window: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        timeout: float = 3600,
        seed: int = 0,
    ) -> None:
        self.max_tokens, self.temperature = whole_number("max_tokens", max_tokens), 1.0
        lora, seed = whole_number("lora", lora), whole_number("seed", seed, 0)
        if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        # The SDK takes an empty address for its own.
        if base_url is not None and not str(base_url).startswith(("http://", "https://")):
            raise UsageError(f"base_url must start with http:// or https://, and {base_url!r} does not.")
        service = Service(base_url, api_key, timeout)
        if model not in service.context_windows:
            raise unknown("model", model, service.context_windows)
        reported = service.context_windows[model]
        if context_window is None and reported is None:
            raise UsageError(f"The server does not say how many tokens {model} holds. Pass context_window.")
        self.context_window: int = whole_number(
            "context_window", reported if context_window is None else context_window
        )
        if reported and self.context_window > reported:
            raise UsageError(f"The server's {model} holds only {reported:,} tokens. Lower context_window.")
        self.adapter = Adapter(service, model, lora, seed)
        self.format = ChatFormat(
            self._own_tokenizer() if tokenizer is None else tokenizer,
            images=False,
            chat_template_kwargs=chat_template_kwargs,
        )

    @property
    def name(self) -> str:
        """Episodes record it, so those of other weights are never reused."""
        model, path = self.adapter.model, self.adapter.weights.path
        return f"{model} at {path}" if path else model

    @property
    def version(self) -> int:
        """How many optimiser steps the adapter has taken."""
        return self.adapter.weights.version

    @property
    def format_settings(self) -> dict[str, str]:
        """Episodes record these, so that those of other prompts, or cut off elsewhere, are not reused."""
        return self.format.settings | {"policy_context_window": str(self.context_window)}

    def __call__(self, observation: Observation) -> Reply:
        if image_urls(observation["messages"]):
            say_once(f"Warning: {self.adapter.model} is given only text, so each image becomes a note.")
        prompt = self.format.encode(observation)
        if (room := min(self.max_tokens, self.context_window - len(prompt))) < 1:
            return to_reply(CONTEXT_OVERFLOW)
        tokens = self.adapter.sample(prompt, room, self.temperature, self.format.stop_ids)
        reply = self.format.decode_after(prompt, tokens.sampled.tolist(), observation)
        return replace(reply, usage=Usage(len(prompt), len(tokens.sampled)), tokens=tokens, model=self.name)

    def greedy(self) -> Self:
        """The same weights at temperature 0, for scoring."""
        twin = copy.copy(self)
        twin.temperature = 0.0
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        """Download the adapter into a folder, with the tokenizer and chat template of its training.

        The folder must be new, or one that this method wrote.
        """
        folder = Path(path).expanduser().resolve()
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder, owned=True) as new:
                self.format.save(new)
                ours = {*FILES, *(file.name for file in new.iterdir())}
                if others := [file.name for file in folder.glob("*") if file.name not in ours]:
                    raise UsageError(
                        f"{folder} holds {others[0]}, which would be lost. Save to a new folder."
                    )
                self.adapter.download(new)
        except OSError as error:
            raise UsageError(f"Cannot save the adapter in {folder}: {error.strerror}.") from None

    def _own_tokenizer(self) -> Any:
        try:
            return copy.deepcopy(self.adapter.tokenizer())  # The SDK shares one, and threads must not.
        except HarnessGymError:
            raise
        except Exception as error:  # The hub, transformers and the SDK share no base class.
            raise SetupError(
                f"Cannot load the tokenizer of {self.adapter.model}: {plain(str(error))[:500]}\n"
                "Load it yourself, and pass it as `tokenizer`."
            ) from error

    def __repr__(self) -> str:
        return f"<TinkerPolicy {self.name!r}, version {self.version}>"
