"""Envs with equal settings share one gateway. It is replaced when dead or old, and ends with them."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from harness_gym.envs.harnesses.openclaw.gateway import Gateway, Settings

__all__ = ["Settings", "lease", "release"]

# A gateway's state grows by about 110 KB an episode, and is held in memory.
EPISODES_PER_GATEWAY = 2000
# Each set of task tools needs a gateway of its own, and each takes 1.3 GB.
MAX_IDLE = 3


@dataclass
class _Shared:
    gateway: Gateway
    users: set[object] = field(default_factory=set)


_shared: dict[Settings, _Shared] = {}
"""The one that was leased longest ago comes first."""
os.register_at_fork(after_in_child=_shared.clear)


@asynccontextmanager
async def lease(settings: Settings, user: object) -> AsyncIterator[Gateway]:
    """A gateway that is ready, for one episode. It stays warm until every `user` has called `release`."""
    shared = _shared.pop(settings) if settings in _shared else _Shared(Gateway(settings))
    _shared[settings] = shared
    shared.users.add(user)
    old = shared.gateway
    if old.ended or old.leases_given >= EPISODES_PER_GATEWAY:
        shared.gateway = Gateway(settings)
    gateway = shared.gateway
    gateway.leases_given += 1
    gateway.leases_held += 1
    try:
        if old is not gateway and not old.leases_held:
            await old.close()
        idle = [key for key, each in _shared.items() if not each.gateway.leases_held]
        await _close(idle[: max(len(idle) - MAX_IDLE, 0)])
        await gateway.until_ready()
        yield gateway
    finally:
        gateway.leases_held -= 1
        if gateway is not shared.gateway and not gateway.leases_held:
            await gateway.close()


async def release(user: object) -> None:
    for shared in _shared.values():
        shared.users.discard(user)
    await _close([settings for settings, shared in _shared.items() if not shared.users])


async def _close(keys: list[Settings]) -> None:
    for gateway in [_shared.pop(settings).gateway for settings in keys]:
        await gateway.close()
