"""Names for the keys that text cannot hold, in vim's notation."""

import re

_NAMED = {
    "enter": "\r",
    "cr": "\r",
    "esc": "\x1b",
    "tab": "\t",
    "space": " ",
    "backspace": "\x7f",
    "bs": "\x7f",
    "lt": "<",
    "up": "\x1b[A",
    "down": "\x1b[B",
    "right": "\x1b[C",
    "left": "\x1b[D",
    "home": "\x1b[1~",
    "insert": "\x1b[2~",
    "delete": "\x1b[3~",
    "end": "\x1b[4~",
    "pageup": "\x1b[5~",
    "pagedown": "\x1b[6~",
    **{f"f{n}": f"\x1b[[{letter}" for n, letter in enumerate("ABCDE", 1)},
    **{f"f{n}": f"\x1b[{code}~" for n, code in enumerate([17, 18, 19, 20, 21, 23, 24], 6)},
    **{f"c-{chr(64 + n).lower()}": chr(n) for n in range(32)},
    **{f"m-{letter}": f"\x1b{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"},
}


def to_bytes(keys: str) -> bytes:
    r"""A newline is Enter, and anything in angle brackets that names no key is typed as it is.

    >>> to_bytes("<b>\n<Esc>:q<Enter><C-c>")
    b'<b>\r\x1b:q\r\x03'
    """
    keys = re.sub(r"\r?\n", "\r", keys)
    return re.sub(r"<([^<>]{2,9})>", lambda m: _NAMED.get(m[1].lower(), m[0]), keys).encode(errors="replace")
