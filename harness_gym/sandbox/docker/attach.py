"""A container's standard input and output as a plain socket, also if the engine is behind TLS or ssh."""

import socket
import threading
from contextlib import suppress
from typing import Any

from docker.utils.socket import STDOUT, frames_iter

from harness_gym.sandbox.forking import close_in_forks

_CHUNK_BYTES = 1 << 18


class Attachment:
    """Attach before the container starts, so that nothing is missed. Closing `socket` ends its input."""

    def __init__(self, api: Any, container: str) -> None:
        wanted = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        self._response = api.attach_socket(container, wanted)
        self._remote = getattr(self._response, "_sock", self._response)
        self._remote.settimeout(None)
        self.socket, self._inner = socket.socketpair()
        self.errors = b""
        close_in_forks(self.socket, self._inner)
        for pump in self._from_container, self._to_container:
            threading.Thread(target=pump, name="harness-gym-attach", daemon=True).start()

    def _from_container(self) -> None:
        with suppress(Exception):  # The SDK's own, as well as those of TLS and ssh.
            for stream, data in frames_iter(self._remote, tty=False):
                if stream == STDOUT:
                    self._inner.sendall(data)
                else:
                    self.errors = (self.errors + data)[-2000:]
        with suppress(OSError):
            self._inner.shutdown(socket.SHUT_RDWR)

    def _to_container(self) -> None:
        with suppress(OSError, EOFError):
            while data := self._inner.recv(_CHUNK_BYTES):
                self._remote.sendall(data)
        with suppress(OSError, EOFError):
            self._remote.shutdown(socket.SHUT_RDWR)
        for each in self._inner, self._response._response, self._remote:
            each.close()
