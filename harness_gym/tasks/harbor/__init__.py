"""Task folders in the Harbor format, and in that of Terminal-Bench 1, from which it grew."""

from harness_gym.tasks.harbor.loading import load_folder

__all__ = ["load_folder"]
