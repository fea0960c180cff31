"""HTTP calls from a sandbox become pending model calls."""

from harness_gym.proxy.endpoint import Ask, Endpoint, error_response, new_key
from harness_gym.proxy.server import serve

__all__ = ["Ask", "Endpoint", "error_response", "new_key", "serve"]
