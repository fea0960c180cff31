"""A reply that takes 11 minutes still arrives, in both profiles. Too slow for CI: run this file by hand."""

import time

import gymnasium as gym

import harness_gym as hg


def slow(observation):
    if any(message["role"] == "tool" for message in observation["messages"]):
        return "Done."
    time.sleep(11 * 60)
    return hg.call("exec", command="touch made")


task = hg.Task(id="slow", instruction="Make a file.", verify=lambda end: end.exists("made"))
envs = [lambda p=profile: gym.make("OpenClaw-v0", tasks=task, profile=p) for profile in ("lean", "stock")]
with hg.Pool(envs) as pool:
    for episode in hg.rollout(pool, slow, samples=2):
        print(episode.origin.profile, episode, f"{episode.seconds:.0f} s")
        assert (episode.outcome, len(episode.calls), episode.reward) == ("finished", 2, 1.0)
