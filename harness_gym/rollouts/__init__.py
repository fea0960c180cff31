"""Playing a policy on tasks, and keeping the episodes."""

from harness_gym.rollouts.failures import from_failures
from harness_gym.rollouts.forks import fork
from harness_gym.rollouts.mistakes import find_mistake
from harness_gym.rollouts.running import play_all, rollout

__all__ = ["find_mistake", "fork", "from_failures", "play_all", "rollout"]
