"""Sandboxes in Docker containers. The engine may be on another machine."""

from harness_gym.sandbox.docker.settings import DockerSandbox

__all__ = ["DockerSandbox"]
