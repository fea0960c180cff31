"""Gymnasium wrappers for our envs."""

from harness_gym.wrappers.faults import FlakyTools
from harness_gym.wrappers.parsing import ParseToolCalls
from harness_gym.wrappers.recording import RecordEpisodes
from harness_gym.wrappers.rewards import FamilyDenseReward, StepPenalty, SuccessFirstReward, typical_checks
from harness_gym.wrappers.verifying import Judge, Verifier

__all__ = [
    "FamilyDenseReward",
    "FlakyTools",
    "Judge",
    "ParseToolCalls",
    "RecordEpisodes",
    "StepPenalty",
    "SuccessFirstReward",
    "Verifier",
    "typical_checks",
]
