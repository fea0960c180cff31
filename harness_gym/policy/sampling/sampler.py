"""The one thread that runs the model for all callers."""

import atexit
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

import torch

from harness_gym.errors import HarnessGymError, UsageError
from harness_gym.messages import Tokens
from harness_gym.policy.model import memory
from harness_gym.policy.model.model import Model
from harness_gym.policy.sampling.batch_decoder import BatchDecoder
from harness_gym.policy.sampling.decoder import Decoder, Request

_MAX_BATCH = 64


class Sampler:
    """The thread lives only while there is work, so there is nothing to close."""

    def __init__(self, model: Model, seed: int) -> None:
        self.decoder = (BatchDecoder if model.packs and not model.shards else Decoder)(model, seed)
        self._model_lock = threading.RLock()
        self._queue_lock = threading.Lock()
        self._waiting: deque[Request] = deque()
        self._thread: threading.Thread | None = None
        self._pauses = 0
        self._exiting = False

    def sample(self, request: Request) -> Tokens:
        self._submit(request)
        return request.result.result()

    def stream(self, request: Request) -> Iterator[int]:
        """Each token as it is sampled. The batch does not wait for the reader."""
        ids: SimpleQueue[int | None] = SimpleQueue()
        request.on_token = ids.put
        request.result.add_done_callback(lambda _: ids.put(None))
        self._submit(request)
        while (id := ids.get()) is not None:
            yield id
        request.result.result()

    def _submit(self, request: Request) -> None:
        if self.decoder.model.shards:
            raise UsageError(
                "Sampling in this process needs the whole model, but it was loaded with fsdp=True. Sample on "
                "a server (sampler=...), or pass fsdp=True only to the trainer."
            )
        with self._queue_lock:
            self._waiting.append(request)
            if self._thread is None and not self._exiting:
                self._thread = threading.Thread(target=self._work, name="harness-gym-sampler", daemon=True)
                atexit.register(self._stop)
                self._thread.start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for the replies under way, and hold back new ones."""
        with self._queue_lock:
            self._pauses += 1
        try:
            with self._model_lock:
                yield
        finally:
            with self._queue_lock:
                self._pauses -= 1

    def _work(self) -> None:
        while True:
            with self._model_lock, torch.no_grad():
                memory.give_back()
                self._serve()
            with self._queue_lock:
                if self._exiting or not self._waiting:
                    self._thread = None
                    atexit.unregister(self._stop)
                    return

    def _serve(self) -> None:
        started: list[Request] = []
        try:
            while (may_start := self._waiting and not self._pauses) or len(self.decoder):
                # Prompts go first, so that each step of decoding serves as many replies as it can.
                if may_start and self._waiting[0].cancelled.is_set():
                    self._waiting.popleft().result.cancel()
                elif may_start and len(self.decoder) < _MAX_BATCH:
                    started = [request for request in started if not request.result.done()]
                    started.append(self._waiting.popleft())
                    self.decoder.start(started[-1])
                else:
                    self.decoder.step()
        except Exception as error:
            self.decoder.reset()
            if isinstance(error, torch.OutOfMemoryError):
                error = HarnessGymError("The GPU ran out of memory while sampling. Use fewer envs.")
            for request in started:
                if not request.result.done():
                    request.result.set_exception(error)

    def _stop(self) -> None:
        """A thread that is inside torch when the interpreter ends aborts the process.

        A long prompt or reply can take minutes, so the thread is ended at the next layer that it enters.
        """
        self._exiting = True
        if thread := self._thread:

            def leave(*_: object) -> None:
                if threading.current_thread() is thread:
                    raise SystemExit

            for module in self.decoder.model.network.modules():
                module.register_forward_pre_hook(leave)
            thread.join()
