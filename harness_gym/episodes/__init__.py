"""The record of an episode, and its files."""

from harness_gym.episodes.atif.exporter import save_atif
from harness_gym.episodes.call import Call
from harness_gym.episodes.chat import save_chat
from harness_gym.episodes.episode import Episode, Origin, Training
from harness_gym.episodes.files import (
    DamagedEpisodeError,
    episode_path,
    load_episodes,
    read_episode,
    save_as_next_sample,
    save_episode,
)
from harness_gym.episodes.paths import make_folder
from harness_gym.episodes.shared_parts import SharedParts

__all__ = [
    "Call",
    "DamagedEpisodeError",
    "Episode",
    "Origin",
    "SharedParts",
    "Training",
    "episode_path",
    "load_episodes",
    "make_folder",
    "read_episode",
    "save_as_next_sample",
    "save_atif",
    "save_chat",
    "save_episode",
]
