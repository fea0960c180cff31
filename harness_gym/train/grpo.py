"""Group relative policy optimisation: a task's other episodes take the place of a critic."""

from collections.abc import Sequence
from statistics import fmean
from typing import ClassVar

from harness_gym.episodes.episode import Episode
from harness_gym.train.groups import by_task, group_relative
from harness_gym.train.losses import POLICY_LOSSES
from harness_gym.train.metrics import Metrics
from harness_gym.train.on_policy import OnPolicyTrainer
from harness_gym.train.settings import GRPOSettings
from harness_gym.train.tree_advantages import tree_relative


class GRPO(OnPolicyTrainer[GRPOSettings]):
    """Plays each task `group_size` times in a batch, and makes the better episodes of a group more likely.

    Args:
        policy: A local policy, which is trained in place.
        pool: What `gym.make_vec` or `gym.make` gave. Its tasks are the ones trained on.
        out: A folder for checkpoints, metrics and the model. If it holds a checkpoint, the run resumes.
        seed: For the choice of tasks, sampling and minibatches.
        validation: Tasks that choose the best model.
        callbacks: Functions that get each batch's metrics and episodes. Returning False ends `learn`.
        **settings: Such as `learning_rate`, `group_size`, `loss`, `advantages`, `curriculum` and
            `max_refills`. The guide to training lists them all.

    Attributes:
        learner: The `Learner` that takes its steps.
    """

    _name = "GRPO"
    _settings_type = GRPOSettings
    _bundled_advantages: ClassVar = {"group_relative": group_relative, "tree_relative": tree_relative}

    def _update(self, episodes: Sequence[Episode]) -> Metrics:
        settings = self._settings
        advantages = self._advantages_of(episodes)
        tied = fmean(len({each.reward for each in group}) == 1 for group in by_task(episodes).values())

        # Without an advantage, a task's episodes give a bundled loss no gradient, so they need no pass.
        if self._loss.func in POLICY_LOSSES.values() and not settings.kl_coef and not settings.entropy_coef:
            useful = {
                episode.task_id for episode, each in zip(episodes, advantages, strict=True) if each.any()
            }
            kept = [i for i, episode in enumerate(episodes) if episode.task_id in useful]
            episodes, advantages = [episodes[i] for i in kept], [advantages[i] for i in kept]

        return {**(self._improve_policy(episodes, advantages) if episodes else {}), "tied_groups": tied}
