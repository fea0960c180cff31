"""Does RL learn tasks of many steps inside Codex, and does branching learn them from fewer tokens?

python examples/many_steps.py [OUT] [RUN ...]     Run it again to resume. Without a RUN, it also tests.
"""

import json
import re
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

import harness_gym as hg
from harness_gym.evaluation.statistics import estimate

FAMILIES = {"office/latest": 14, "files/chain": 8}
"""With how many solutions of each the start is taught."""
MAX_STEPS = 8
CODEX = {
    "instructions": "Do the task with your tools.",
    "include_permissions_instructions": False,
    "include_environment_context": False,
    "features": {"non_prefixed_mcp_tool_names": True},
}
MODEL = {"max_tokens": 56, "dtype": "bfloat16", "temperature": 0.7}
GRPO = {"batch_size": 32, "group_size": 4, "minibatch_size": 8, "learning_rate": 3e-4}
METHODS = {"grpo": GRPO, "branching": GRPO | {"branches": 16, "minibatch_size": 16}}
TOKENS = {"half": 20_000, "whole": 40_000}
SEEDS = 0, 1, 2
RUNS = {f"grpo-{seed}": ["half", "whole"] for seed in SEEDS}
RUNS |= {f"branching-{seed}": ["half"] for seed in SEEDS}
RUNS |= {"flaky-grpo-0": ["half"], "flaky-branching-0": ["half"]}


def tasks(split: str) -> list[hg.Task]:
    return [trimmed(task) for family in FAMILIES for task in hg.load_tasks(f"{family}:{split}")]


def trimmed(task: hg.Task) -> hg.Task:
    """With only the tools that its solution uses. The answer must be one word, as the instruction says."""
    used = {step.tool for step in task.solution if isinstance(step, hg.Use)}
    return replace(
        task,
        tools=[tool for tool in task.tools if tool.__name__ in used],
        verify=lambda end: task.verify(end) | {"one_word": len(re.findall(r"\w+", end.answer)) == 1},
    )


class OwnTools(gym.ObservationWrapper):
    """The model reads only of the task's tools, or else of the shell. Codex's others take 1,000 tokens."""

    def observation(self, observation):
        own = [tool for tool in observation["tools"] if tool["function"]["name"].startswith("task__")]
        return observation | {"tools": own or observation["tools"][:1]}


def codex(split: str, flaky: bool = False) -> closing[hg.Pool]:
    """Only a task's own tools can be made to fail, and only the office has any."""
    chosen = [task for task in tasks(split) if task.tools or not flaky]
    wrappers = [OwnTools, *[partial(hg.wrappers.FlakyTools, rate=0.4)] * flaky]
    arguments = {"config": CODEX, "max_steps": MAX_STEPS, "env_wrappers": wrappers}
    return closing(gym.make_vec("Codex-v0", num_envs=32, tasks=chosen, **arguments))


def start(out: Path) -> None:
    if not (out / "sft/model").exists():
        with codex("train") as pool:
            chosen = [t for t in pool.tasks if int(t.id[-4:]) < FAMILIES[t.id.rpartition("/")[0]]]
            taught = hg.rollout(pool, "solution", tasks=chosen)
        policy = hg.load_policy("HuggingFaceTB/SmolLM2-135M-Instruct", lora=16, freeze_prompt=True, **MODEL)
        settings = {"learning_rate": 1e-3, "minibatch_size": 2, "max_grad_norm": 0.01}
        hg.train.SFT(policy, taught, **settings).learn(epochs=1)
        policy.save(out / "sft/model")


def sampled_tokens(history: list[dict]) -> np.ndarray:
    """By the end of each batch."""
    return np.cumsum([each["sampled_tokens"] * (GRPO["batch_size"] - each["invalid"]) for each in history])


def train(out: Path, run: str) -> None:
    """It keeps the model of the first batch that reaches each budget."""
    *_, method, seed = run.split("-")
    policy = hg.load_policy(out / "sft/model", **MODEL)
    with codex("train", flaky="flaky" in run) as pool:
        trainer = hg.train.GRPO(policy, pool, out=out / run, seed=int(seed), **METHODS[method])
        history = trainer.learn(GRPO["batch_size"])
        for budget in RUNS[run]:
            while sampled_tokens(history)[-1] < TOKENS[budget]:
                history = trainer.learn(GRPO["batch_size"] * (len(history) + 1))
            if not (out / run / budget).exists():
                policy.save(out / run / budget)


def score(out: Path, model: str, split: str = "test", flaky: bool = False) -> list[hg.Episode]:
    policy, folder = hg.load_policy(out / model, **MODEL).greedy(), out / (split + "-flaky" * flaky)
    with codex(split, flaky) as pool:
        return hg.rollout(pool, policy, out=folder / model.replace("/", "-"), title=f"Scoring {model}")


def history_of(out: Path, run: str) -> list[dict]:
    return [json.loads(line) for line in (out / run / "metrics.jsonl").read_text().splitlines()]


def cost(out: Path, run: str, budget: str) -> tuple[float, float]:
    """Sampled tokens and minutes."""
    history = history_of(out, run)
    history = history[: np.searchsorted(sampled_tokens(history), TOKENS[budget]) + 1]
    return sampled_tokens(history)[-1], sum(m["play_seconds"] + m["update_seconds"] for m in history) / 60


def points(differences: np.ndarray) -> str:
    """The mean over tasks, with its 95% interval."""
    return "{:+.1f} [{:+.1f}, {:+.1f}]".format(*np.multiply(100, estimate(differences, least=-1)))


def compare(out: Path) -> None:
    def solved(model: str) -> np.ndarray:
        return np.array([episode.verdict.success for episode in score(out, model)], float)

    before, means = solved("sft/model"), {}
    print(f"The start solves {before.sum():.0f} of {len(before)}")
    for method, budget in ("grpo", "whole"), ("grpo", "half"), ("branching", "half"):
        each = np.array([solved(f"{method}-{seed}/{budget}") for seed in SEEDS])
        tokens, minutes = np.mean([cost(out, f"{method}-{seed}", budget) for seed in SEEDS], axis=0)
        means[method, budget] = after = each.mean(0)
        print(f"{method}, {tokens:,.0f} tokens, {minutes:.1f} min: {each.sum(1)}, {points(after - before)}")
    for budget in TOKENS:
        lead = means["branching", "half"] - means["grpo", budget]
        print(f"Branching less GRPO with {TOKENS[budget]:,} tokens: {points(lead)}")
    for model in "sft/model", "flaky-grpo-0/half", "flaky-branching-0/half":
        episodes = score(out, model, flaky=True)
        hit = [e.verdict.success for e in episodes if "unavailable" in str(e.task_tools)]
        print(f"{model} recovers in {sum(hit)} of the {len(hit)} episodes in which a tool failed")


def draw(out: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    for method, name, colour in ("grpo", "GRPO", "C0"), ("branching", "With branches", "C1"):
        for seed in SEEDS:
            history = history_of(out, f"{method}-{seed}")
            before, success = [0, *sampled_tokens(history)[:-1]], [each["success"] for each in history]
            axes.plot(before, success, ".-", color=colour, label=name * (not seed))
    axes.set(xlabel="Tokens sampled before the batch", ylabel="Success of whole episodes", ylim=(0, 1))
    axes.legend()
    figure.savefig(out / "curves.png", dpi=110)


def main(out: Path, runs: list[str]) -> None:
    start(out)
    for run in runs or RUNS:
        train(out, run)
    if not runs:
        compare(out)
        draw(out)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/many-steps"), sys.argv[2:])
