"""The checks of `harness-gym doctor`."""

from harness_gym.diagnosis.machine import check_machine
from harness_gym.diagnosis.tasks import check_tasks

__all__ = ["check_machine", "check_tasks"]
