"""HTTP calls from a sandbox become pending model calls."""

from harness_gym.proxy.endpoint import Ask, Endpoint
from harness_gym.proxy.server import serve

__all__ = ["Ask", "Endpoint", "serve"]
