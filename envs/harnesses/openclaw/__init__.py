"""OpenClaw-v0: the unmodified npm package."""

from harness_gym.envs.harnesses.openclaw.harness import OpenClawEnv

__all__ = ["OpenClawEnv"]
