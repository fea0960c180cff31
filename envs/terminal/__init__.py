"""Terminal-v0: one lasting shell on a real pty."""

from harness_gym.envs.terminal.env import TerminalEnv

__all__ = ["TerminalEnv"]
