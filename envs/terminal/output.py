"""What a command wrote to the terminal, as plain text of bounded length."""

import re

from harness_gym.console import plain

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|[ -/]*[0-~])|[\a\x0e\x0f]")
_OVERSTRUCK = re.compile(r"[^\n\x08]\x08")
_CURSOR_PLACED = re.compile(rb"\x1b\[[\d;]*H")


class Output:
    """Keeps the first and the last bytes of what is written, `limit` in all."""

    def __init__(self, limit: int) -> None:
        self._half = max(limit // 2, 1)
        self._data, self._dropped = bytearray(), 0

    def write(self, data: bytes) -> None:
        self._data += data
        if len(self._data) > 2 * self._half:
            self._dropped += len(self._data) - 2 * self._half
            del self._data[self._half : -self._half]

    @property
    def is_drawing(self) -> bool:
        """Whether it comes from a full-screen program, and so makes sense only on the screen."""
        return bool(_CURSOR_PLACED.search(self._data))

    def take(self) -> str:
        data, dropped = self._data, self._dropped
        self._data, self._dropped = bytearray(), 0
        if dropped:
            data[self._half : self._half] = b"\n[%d bytes left out]\n" % dropped
        text = _ESCAPE.sub("", data.decode(errors="replace")).replace("\r\n", "\n")
        if "\x08" in text:
            text = _OVERSTRUCK.sub("", text)
        if "\r" in text:  # Of a progress bar, only the last state is left.
            text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
        return plain(text).rstrip("\n")
