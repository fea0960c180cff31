"""A model on this machine, as a policy."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from harness_gym import distributed
from harness_gym.episodes import Episode
from harness_gym.errors import UsageError
from harness_gym.messages import Observation, Reply, Tokens, Usage, text_of, to_reply
from harness_gym.policy.chat.turns import CONTEXT_OVERFLOW
from harness_gym.policy.model.model import Model
from harness_gym.policy.model.saving import save_model
from harness_gym.policy.sampling.decoder import Request
from harness_gym.policy.sampling.remote import RemoteSampler
from harness_gym.policy.sampling.sampler import Sampler
from harness_gym.policy.sampling.vllm_sglang import Engine
from harness_gym.policy.scoring.scorer import Scorer
from harness_gym.policy.scoring.shared_scorer import SharedScorer


def count_tokens(episode: Episode) -> int:
    """How many sampled tokens an episode gives to learn from."""
    return sum(call.token_count for call in episode.calls if episode.valid)


class LocalPolicy:
    """A model whose weights are on this machine, as `hg.load_policy` returns it.

    Call it with an observation to get a reply, which records the token ids that were sampled. Calls from many
    threads are batched, here or on the server that was given as `sampler`.
    """

    def __init__(
        self, model: Model, temperature: float, max_tokens: int, seed: int, engine: Engine | None = None
    ) -> None:
        self.name: str = model.name
        """The model's name, which episodes record."""
        self.model = model
        self.temperature = temperature
        self.max_tokens = max_tokens
        self.sampler = Sampler(model, seed)
        self.server = RemoteSampler(model, engine) if engine else None
        self._plays_published = False

    @property
    def version(self) -> int:
        """How many optimiser steps the weights have taken, counting those before they were saved."""
        return self.server.version if self.server and self._plays_published else self.model.version

    @property
    def format_settings(self) -> dict[str, str]:
        """Episodes record these, so that results from other prompts are not reused."""
        return self.model.format.settings

    def __call__(self, observation: Observation) -> Reply:
        prompt, pictures = self.model.encode(observation)
        window = self.model.context_window
        if self.server:
            window = min(window, self.server.engine.context_window)
        room = min(self.max_tokens, window - len(prompt))
        if room < 1:
            tokens = None
        elif self.server:
            self._catch_up(self.server)
            tokens = self.server.sample(prompt, room, self.temperature, pictures)
        else:
            tokens = self.sampler.sample(Request(prompt, room, self.temperature, pictures))
        if tokens is None:
            return to_reply(CONTEXT_OVERFLOW)
        reply = self.model.format.decode_after(prompt.tolist(), tokens.sampled.tolist(), observation)
        return replace(reply, usage=Usage(len(prompt), len(tokens.sampled)), tokens=tokens, model=self.name)

    def logprobs(self, episodes: Sequence[Episode]) -> list[NDArray[np.float32]]:
        """How likely this model finds each token that was sampled in the episodes.

        The episodes may have been played by another model that has the same tokenizer, so a frozen teacher
        can score its student. The recorded token ids are used as they are, at the temperature that they were
        sampled with, or at 1 if they were chosen greedily.

        Returns:
            An array for each episode, with the tokens of its calls in order. It is empty for an invalid
            episode, which is never trained on.
        """
        sampled = self.sampled_tokens(episodes)
        calls = [tokens for episode in sampled for tokens in episode.values()]
        with self.computing():
            scorer = (SharedScorer if self.model.shards else Scorer)(self.model, self.sampler)
            scorer.check_head()
            flat = scorer.all_logprobs(calls).numpy()
        return np.split(flat, np.cumsum([count_tokens(episode) for episode in episodes])[:-1])

    def sampled_tokens(self, episodes: Sequence[Episode]) -> list[dict[int, Tokens]]:
        """For each episode, the tokens of the calls that have some, by their place among its calls."""
        if not isinstance(episodes, Sequence) or not all(isinstance(each, Episode) for each in episodes):
            raise UsageError("Pass a list of episodes, such as hg.rollout returns.")
        sampled: list[dict[int, Tokens]] = []
        trusted = {"", self.name}
        for episode in episodes:
            sampled.append({})
            for place, call in enumerate(episode.calls if episode.valid else ()):
                if (tokens := call.reply.tokens) is None:
                    continue
                if episode.origin.policy not in trusted:
                    self._check_tokenizer(tokens, call.observation, episode.origin.policy)
                    trusted.add(episode.origin.policy)
                if (length := len(tokens.prompt) + len(tokens.sampled)) > self.model.context_window:
                    raise UsageError(
                        f"{episode!r} has a call of {length:,} tokens, and {self.name} holds only "
                        f"{self.model.context_window:,}. Lower the env's context_window."
                    )
                sampled[-1][place] = self.model.to_train_on(
                    tokens, self.model.format.pictures(call.observation)
                )
        if not any(sampled):
            raise UsageError(
                f"None of the {len(episodes)} episodes is valid and has sampled tokens. Only a local policy "
                "records them. To learn from a solution's or an API model's replies, use hg.train.SFT."
            )
        return sampled

    def greedy(self) -> Self:
        """The same weights at temperature 0, for scoring."""
        twin = copy.copy(self)
        twin.temperature = 0.0
        return twin

    def publish(self) -> Self:
        """Give the server the weights as they are now. Without a server, this does nothing.

        Returns a policy that plays whatever was published last, even while this one is being updated.
        """
        if not self.server:
            return self
        with self.sampler.paused():
            self.server.publish(self.temperature)
        twin = copy.copy(self)
        twin._plays_published = True
        return twin

    def reseed(self, seed: int) -> None:
        """Start the draws of sampling anew. A server makes its own."""
        with self.sampler.paused():
            self.sampler.decoder._random = np.random.default_rng(seed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `load_policy` reads, and so does PEFT or transformers."""
        with self.sampler.paused():
            save_model(self.model, Path(path).expanduser())

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Have the device for passes: nothing is sampled here meanwhile, and a server on our GPU sleeps."""
        with self.sampler.paused(), self.server.engine.connection.asleep() if self.server else nullcontext():
            yield

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Change the weights inside this: nothing is sampled here meanwhile, nor later from a stale cache."""
        with self.sampler.paused():
            self.sampler.decoder.reset()
            if self.server:
                self.server.is_behind = True
            yield
            self.model.version += 1

    def _check_tokenizer(self, tokens: Tokens, observation: Observation, sampler: str) -> None:
        """An episode does not name its tokenizer, but only that one reads the prompt's ids as its words."""
        tokenizer = self.model.format.tokenizer
        words = re.findall(r"[A-Za-z]{3,}", text_of(observation["messages"][-1]))[-8:]
        if tokens.prompt.max() < len(tokenizer):
            prompt = tokenizer.decode(tokens.prompt.tolist())
            if 2 * sum(word in prompt for word in words) >= len(words):
                return
        raise UsageError(
            f"The episodes were sampled by {sampler}, whose token ids mean something else to {self.name}. "
            "Choose models that share a tokenizer, such as two sizes of one family."
        )

    def _catch_up(self, server: RemoteSampler) -> None:
        if server.is_behind and not self._plays_published:
            if distributed.are_joined():
                raise UsageError("The sampler lacks these weights. Call policy.publish() in every process.")
            self.publish()

    def __repr__(self) -> str:
        there = f", sampling at {self.server.engine.connection.host}" if self.server else ""
        return f"<LocalPolicy {self.name!r} on {self.model.device}{there}, version {self.version}>"
