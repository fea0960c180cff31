"""How replies are sampled: many at once on a shared cache, or one by one for models that do not pack."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from harness_gym.errors import HarnessGymError
from harness_gym.messages import Tokens
from harness_gym.policy.attention import Block, Layout
from harness_gym.policy.model import Ids, Model
from harness_gym.policy.prefix_cache import PrefixCache

_PREFILL_TOKENS = 4096
# A shorter run of cached tokens costs less to copy than to attend to in a block of its own.
_WORTH_A_BLOCK = 256
_CPU_CACHE_BYTES = 2 << 30
_GPU_CACHE_SHARE = 0.2


@dataclass(eq=False)
class Request:
    prompt: Ids
    max_tokens: int
    temperature: float
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    result: Future[Tokens] = field(default_factory=Future)


class Decoder:
    """Samples each reply whole, through the model's own `generate`. This is right for any model."""

    def __init__(self, model: Model, seed: int) -> None:
        self.model = model
        self._random = np.random.default_rng(seed)

    def __len__(self) -> int:
        """How many replies are under way."""
        return 0

    def start(self, request: Request) -> None:
        def force_our_choice(_: Tensor, logits: Tensor) -> Tensor:
            self._choose([request], logits.float())
            forced = torch.full_like(logits, -torch.inf)
            forced[0, request.sampled[-1]] = 0
            return forced

        network, stop_ids = self.model.network, self.model.format.stop_ids
        ids = self.model.tensor(request.prompt)[None]
        # The model's own defaults, such as a repetition penalty, would change the distribution.
        defaults, network.generation_config = network.generation_config, GenerationConfig()
        try:
            network.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                logits_processor=[force_our_choice],
                max_new_tokens=request.max_tokens,
                eos_token_id=stop_ids,
                pad_token_id=stop_ids[0],
            )
        finally:
            network.generation_config = defaults

    def step(self) -> None:
        """Sample one more token of each reply that is under way."""

    def reset(self) -> None:
        """Forget the replies under way, and all that the adapter's weights went into."""

    def _choose(self, requests: Sequence[Request], logits: Tensor) -> None:
        """Sample a token for each request, and answer those that it completes."""
        temperatures = logits.new_tensor([request.temperature or 1.0 for request in requests])
        logprobs = (logits / temperatures[:, None]).log_softmax(-1)
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        if not cumulative[:, -1].isfinite().all():
            raise HarnessGymError("The model's output is not finite. If it was trained, lower the rate.")
        draws = cumulative.new_tensor(self._random.random((len(requests), 1))) * cumulative[:, -1:]
        ids = torch.searchsorted(cumulative, draws, right=True)
        if any(greedy := [request.temperature == 0 for request in requests]):
            ids[greedy] = logits[greedy].argmax(-1, keepdim=True)
        chosen = zip(requests, ids[:, 0].tolist(), logprobs.gather(1, ids)[:, 0].tolist(), strict=True)
        for request, id, logprob in chosen:
            request.sampled.append(id)
            request.logprobs.append(logprob if request.temperature else 0.0)
            if id in self.model.format.stop_ids or len(request.sampled) >= request.max_tokens:
                sampled, recorded = (
                    np.array(request.sampled, np.int32),
                    np.array(request.logprobs, np.float32),
                )
                request.result.set_result(Tokens(request.prompt, sampled, recorded, request.temperature))


@dataclass(eq=False)
class _Reply:
    """A reply under way. It attends to `shared`, and to `own`: `copied` tokens of its prompt, then itself."""

    request: Request
    keys: Ids
    shared: list[Tensor]
    own: Tensor
    copied: int


class BatchDecoder(Decoder):
    """Continuous batching. In the cache a token that the adapter does not act on has the key `~id`."""

    def __init__(self, model: Model, seed: int) -> None:
        super().__init__(model, seed)
        size = _CPU_CACHE_BYTES
        if model.device.type == "cuda":
            size = int(torch.cuda.get_device_properties(model.device).total_memory * _GPU_CACHE_SHARE)
        self._cache = PrefixCache(size)
        self._replies: list[_Reply] = []

    def __len__(self) -> int:
        return len(self._replies)

    def start(self, request: Request) -> None:
        frozen = self.model.frozen_length(request.prompt)
        keys = np.concatenate([~request.prompt[:frozen], request.prompt[frozen:]])
        # The last token is computed even if it is cached, for its logits.
        self._choose([request], self._prefill(keys, _length(self._cache.lookup(keys[:-1]))))
        if not request.result.done():
            shared, short = _long_and_short(self._cache.lookup(keys))
            own = torch.cat([*short, self.model.empty_store(min(request.max_tokens, _WORTH_A_BLOCK))], 3)
            self._replies.append(_Reply(request, keys, shared, own, _length(short)))
            self._replies.sort(key=lambda reply: [store.data_ptr() for store in reply.shared])
        self._cache.trim()

    def step(self) -> None:
        for adapted in (True, False):
            if replies := [reply for reply in self._replies if (reply.keys[-1] >= 0) == adapted]:
                with self.model.adapted(adapted):
                    self._choose([reply.request for reply in replies], self._decode(replies))
        for reply in [reply for reply in self._replies if reply.request.result.done()]:
            self._replies.remove(reply)
            fed = np.array(reply.request.sampled[:-1], np.int32)
            keys = np.concatenate([reply.keys, fed if reply.keys[-1] >= 0 else ~fed])
            self._cache.insert(keys, reply.own.narrow(3, reply.copied, len(fed)))
            self._cache.trim()

    def reset(self) -> None:
        self._replies.clear()
        self._cache.discard(lambda keys: bool(keys[0] >= 0))

    def frozen(self, prefix: Ids) -> list[Tensor]:
        """The keys and values of tokens that the adapter does not act on. They outlive updates."""
        if (known := _length(self._cache.lookup(~prefix))) < len(prefix):
            self._prefill(~prefix, known)
        stores = self._cache.lookup(~prefix)
        self._cache.trim()
        return stores

    def _prefill(self, keys: Ids, start: int) -> Tensor:
        """Compute and cache `keys[start:]`. Returns the logits that follow."""
        frozen = int((keys < 0).sum())
        while start < len(keys):
            stop = min(start + _PREFILL_TOKENS, frozen if start < frozen else len(keys))
            past, short = _long_and_short(self._cache.lookup(keys[:start]))
            past += [torch.cat(short, 3)] if short else []
            rows, store = slice(None), self.model.empty_store(stop - start)
            layout = Layout(
                [Block(rows, rows, causal=True), *(Block(rows, p) for p in past)], [(rows, store)]
            )
            ids = keys[start:stop] if start >= frozen else ~keys[start:stop]
            with self.model.adapted(start >= frozen):
                logits, _ = self.model.forward(ids, np.arange(start, stop), layout, np.array([-1]))
            self._cache.insert(keys[:stop], store)
            start = stop
        return logits

    def _decode(self, replies: Sequence[_Reply]) -> Tensor:
        blocks, writes = [], []
        shared: dict[Any, Block] = {}
        for row, reply in enumerate(replies):
            filled = reply.copied + len(reply.request.sampled)
            if filled > reply.own.shape[3]:
                reply.own = torch.cat([reply.own, self.model.empty_store(_WORTH_A_BLOCK)], 3)
            writes.append((slice(row, row + 1), reply.own.narrow(3, filled - 1, 1)))
            blocks.append(Block(slice(row, row + 1), reply.own.narrow(3, 0, filled)))
            for store in reply.shared:
                # Neighbours that share a store attend to it in one block.
                identity = store.data_ptr(), store.shape[3]
                above = shared.pop((identity, row), None)
                shared[identity, row + 1] = Block(slice(above.rows.start if above else row, row + 1), store)
        ids = np.array([reply.request.sampled[-1] for reply in replies])
        positions = np.array([len(reply.keys) + len(reply.request.sampled) - 1 for reply in replies])
        layout = Layout([*blocks, *shared.values()], writes)
        return self.model.forward(ids, positions, layout, np.arange(len(replies)))[0]


def _length(stores: Sequence[Tensor]) -> int:
    return sum(store.shape[3] for store in stores)


def _long_and_short(stores: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    long = [store for store in stores if store.shape[3] >= _WORTH_A_BLOCK]
    return long, [store for store in stores if store.shape[3] < _WORTH_A_BLOCK]
