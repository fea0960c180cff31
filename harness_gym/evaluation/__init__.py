"""Scores, behaviour and the viewer."""

from harness_gym.evaluation.report import Report
from harness_gym.evaluation.rows import episode_rows, step_rows
from harness_gym.evaluation.runner import evaluate

__all__ = ["Report", "episode_rows", "evaluate", "step_rows"]
