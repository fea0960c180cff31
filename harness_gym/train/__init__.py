"""Trainers, and the pieces that they are made of."""

import importlib
from typing import TYPE_CHECKING, Any

from harness_gym.errors import require_extra

if TYPE_CHECKING:
    from harness_gym.train.curricula import CurriculumInputs, recent_success, round_robin
    from harness_gym.train.groups import group_relative
    from harness_gym.train.grpo import GRPO
    from harness_gym.train.learner import Learner
    from harness_gym.train.losses import LossInputs, cispo, clipped, cross_entropy, gspo, per_token
    from harness_gym.train.ppo import PPO, gae
    from harness_gym.train.rsi.trainer import RSI
    from harness_gym.train.sft import SFT
    from harness_gym.train.tree_advantages import tree_relative

__all__ = [
    "GRPO",
    "PPO",
    "RSI",
    "SFT",
    "CurriculumInputs",
    "Learner",
    "LossInputs",
    "cispo",
    "clipped",
    "cross_entropy",
    "gae",
    "group_relative",
    "gspo",
    "per_token",
    "recent_success",
    "round_robin",
    "tree_relative",
]

_NAMES_BY_MODULE = {
    "curricula": ["CurriculumInputs", "recent_success", "round_robin"],
    "groups": ["group_relative"],
    "grpo": ["GRPO"],
    "learner": ["Learner"],
    "losses": ["LossInputs", "cispo", "clipped", "cross_entropy", "gspo", "per_token"],
    "ppo": ["PPO", "gae"],
    "rsi.trainer": ["RSI"],
    "sft": ["SFT"],
    "tree_advantages": ["tree_relative"],
}


def __getattr__(name: str) -> Any:
    # On first use, so that a config can be checked without the seconds that importing torch takes.
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            require_extra("train", f"hg.train.{name}")
            return getattr(importlib.import_module(f"harness_gym.train.{module}"), name)
    raise AttributeError(f"module 'harness_gym.train' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
