"""A guest exits when its stream closes, so a forked child must not hold one open."""

import os
import socket
import weakref

_streams: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_in_forks(*streams: socket.socket) -> None:
    _streams.update(streams)


def _close_all() -> None:
    for stream in list(_streams):
        stream.close()


os.register_at_fork(after_in_child=_close_all)
