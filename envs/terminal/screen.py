"""The terminal's screen. pyte is slow, so it is fed only when someone looks, and only the latest output."""

import asyncio
from contextlib import suppress

import pyte
from pyte.screens import Char

from harness_gym.console import plain

TERM = "linux"
"""The terminal that pyte emulates."""

_BACKLOG_BYTES = 32 << 10
_SLICE_BYTES = 128


class Screen:
    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns
        self._screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self._screen)
        self._backlog, self._feeding = bytearray(), asyncio.Lock()

    def write(self, data: bytes) -> None:
        self._backlog += data
        del self._backlog[:-_BACKLOG_BYTES]

    def write_text(self, text: str) -> None:
        self.write(plain(text[-_BACKLOG_BYTES:]).replace("\n", "\r\n").encode())

    async def text(self) -> str:
        await self._catch_up()
        lines = (
            "".join(self._screen.buffer[row][column].data for column in range(self.columns)).rstrip()
            for row in range(self.rows)
        )
        return plain("\n".join(lines)).rstrip("\n")

    async def cells(self) -> list[list[Char]]:
        """Row by row, with the cursor in reverse video."""
        await self._catch_up()
        buffer, cursor = self._screen.buffer, self._screen.cursor
        cells = [[buffer[row][column] for column in range(self.columns)] for row in range(self.rows)]
        if not cursor.hidden and cursor.y < self.rows and cursor.x < self.columns:
            under = cells[cursor.y][cursor.x]
            cells[cursor.y][cursor.x] = under._replace(reverse=not under.reverse)
        return cells

    async def _catch_up(self) -> None:
        async with self._feeding:
            data = self._without_lines_that_scroll_away(bytes(self._backlog))
            self._backlog.clear()
            for at in range(0, len(data), _SLICE_BYTES):
                with suppress(Exception):  # pyte raises on some malformed sequences, and then recovers.
                    self._stream.feed(data[at : at + _SLICE_BYTES])
                await asyncio.sleep(0)

    def _without_lines_that_scroll_away(self, data: bytes) -> bytes:
        drawn, escape, rest = data.rpartition(b"\x1b")
        first, *lines = rest.split(b"\n")
        return b"\n".join([drawn + escape + first, *lines[-2 * self.rows :]])
