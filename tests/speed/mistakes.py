"""How many rollouts `find_mistake` takes, on simulated episodes in which one step loses all chance.

The peer tries each step equally often, and stops by the same rule.
"""

import random
import statistics

import numpy as np

from harness_gym.rollouts.chances import Posterior

TRIALS = 20


def search(steps, chance, seed, choose):
    draw, (tries, successes) = random.Random(seed), np.zeros((2, steps), np.int64)
    mistake = draw.randrange(steps)
    while (found := (posterior := Posterior(tries, successes)).chances("", "")).confidence < 0.95:
        for step in choose(posterior):
            tries[step] += 1
            successes[step] += step <= mistake and draw.random() < chance
    return int(tries.sum()), found.mistake == mistake


def main():
    for steps, chance in (8, 0.7), (8, 0.3), (50, 0.7):
        ways = {
            "one at a time": lambda posterior: posterior.most_telling(1),
            "four at a time": lambda posterior: posterior.most_telling(4),
            "every step alike": lambda _, steps=steps: range(steps),
        }
        for name, choose in ways.items():
            counts, right = zip(*(search(steps, chance, seed, choose) for seed in range(TRIALS)), strict=True)
            print(
                f"{steps} steps, {chance}, {name}: {statistics.mean(counts):.0f} rollouts, {sum(right)} right"
            )


if __name__ == "__main__":
    main()
