"""Does RL learn tasks of many steps in Codex, and to recover? Does RSI beat PPO in a new harness?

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
from harness_gym.messages import text_of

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
PPO = {"batch_size": 16, "minibatch_size": 8, "learning_rate": 1e-4, "validate_every": 3}
PPO |= {"critic": "head", "critic_warmup": 1}
RSI = {"rsr": {"tasks": 48, "replays": 0, "learning_rate": 2e-4, "minibatch_size": 1}}
RSI |= {"rpr": PPO | {"episodes": 32, "warmup_episodes": 16}}
CYCLES, LEAST_CALLS = 2, 6
TOKENS = {"half": 20_000, "whole": 40_000}
SEEDS = 0, 1, 2
RUNS = {f"grpo-{seed}": ["half", "whole"] for seed in SEEDS} | {"flaky-grpo-0": ["whole"]}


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


def retrying(chosen: list[hg.Task], observation: dict):
    """A task's solution, with each call made again until it goes through."""
    messages = observation["messages"]
    task = next(task for task in chosen if any(task.instruction in text_of(each) for each in messages))
    step = task.solution[sum(m["role"] == "tool" and "unavailable" not in text_of(m) for m in messages)]
    return step.text if isinstance(step, hg.Answer) else hg.call(f"task__{step.tool}", **step.arguments)


def teach_retries(out: Path) -> None:
    """The start hardly ever retries by chance, which leaves RL nothing to reward."""
    if not (out / "retry/model").exists():
        with codex("train", flaky=True) as pool:
            chosen = pool.tasks[14:26]
            taught = hg.rollout(
                pool, partial(retrying, chosen), tasks=chosen, seed=0, out=out / "retry/taught"
            )
        policy = hg.load_policy(out / "sft/model", **MODEL)
        hg.train.SFT(policy, taught, learning_rate=4e-4, minibatch_size=2).learn(epochs=1)
        policy.save(out / "retry/model")


def sampled_tokens(history: list[dict]) -> np.ndarray:
    """By the end of each batch."""
    return np.cumsum([each["sampled_tokens"] * (GRPO["batch_size"] - each["invalid"]) for each in history])


def train(out: Path, run: str) -> None:
    """It keeps the model of the first batch that reaches each budget."""
    policy = hg.load_policy(out / ("retry/model" if "flaky" in run else "sft/model"), **MODEL)
    with codex("train", flaky="flaky" in run) as pool:
        trainer = hg.train.GRPO(policy, pool, out=out / run, seed=int(run[-1]), **GRPO)
        history = trainer.learn(GRPO["batch_size"])
        for budget in RUNS[run]:
            while sampled_tokens(history)[-1] < TOKENS[budget]:
                history = trainer.learn(GRPO["batch_size"] * (len(history) + 1))
            if not (out / run / budget).exists():
                policy.save(out / run / budget)


def score(out: Path, model: str, split: str = "test", flaky: bool = False) -> list[hg.Episode]:
    policy, folder = hg.load_policy(out / model, **MODEL).greedy(), out / (split + "-flaky" * flaky)
    with codex(split, flaky) as pool:
        folder /= model.replace("/", "-")
        return hg.rollout(pool, policy, samples=3 if flaky else 1, out=folder, title=f"Scoring {model}")


def history_of(out: Path, run: str) -> list[dict]:
    return [json.loads(line) for line in (out / run / "metrics.jsonl").read_text().splitlines()]


def seconds(history: list[dict]) -> float:
    return sum(each.get("rsr_seconds", 0) + each["play_seconds"] + each["update_seconds"] for each in history)


def cost(out: Path, run: str, budget: str) -> tuple[float, float]:
    """Sampled tokens and minutes."""
    history = history_of(out, run)
    history = history[: np.searchsorted(sampled_tokens(history), TOKENS[budget]) + 1]
    return sampled_tokens(history)[-1], seconds(history) / 60


def points(differences: np.ndarray) -> str:
    """The mean over tasks, with its 95% interval."""
    return "{:+.1f} [{:+.1f}, {:+.1f}]".format(*np.multiply(100, estimate(differences, least=-1)))


def compare(out: Path) -> None:
    def solved(model: str) -> np.ndarray:
        return np.array([episode.verdict.success for episode in score(out, model)], float)

    before = solved("sft/model")
    print(f"The start solves {before.sum():.0f} of {len(before)}")
    for budget in TOKENS:
        each = np.array([solved(f"grpo-{seed}/{budget}") for seed in SEEDS])
        tokens, minutes = np.mean([cost(out, f"grpo-{seed}", budget) for seed in SEEDS], axis=0)
        print(f"{tokens:,.0f} tokens, {minutes:.1f} min: {each.sum(1)}, {points(each.mean(0) - before)}")


def compare_recovery(out: Path) -> None:
    """Each task is tried three times. Both models meet the same draws of which calls fail."""
    successes = []
    for model in "retry/model", "flaky-grpo-0/whole":
        episodes = score(out, model, flaky=True)
        hit = [e.verdict.success for e in episodes if "unavailable" in str(e.task_tools)]
        print(f"{model} recovers in {sum(hit)} of the {len(hit)} episodes in which a tool failed")
        successes.append(np.reshape([e.verdict.success for e in episodes], (-1, 3)).mean(1))
    print(f"With failing tools, GRPO gains {points(successes[1] - successes[0])}")


def chains(split: str) -> list[hg.Task]:
    """With one check, or RSI's partial credit would pay for leaving the files alone."""
    chosen = [task for task in hg.load_tasks(f"files/chain:{split}") if len(task.solution) >= LEAST_CALLS]
    return [replace(t, verify=lambda end, t=t: all(t.verify(end).values())) for t in chosen]


def rsi_history(out: Path) -> list[dict]:
    """Its batches of PPO. A cycle's first has the seconds of the RSR before it, at these batches' rates."""
    stages = out / "rsi/seed-0"
    cycles = [history_of(stages, f"rpr-{number + 1}/ppo") for number in range(CYCLES)]
    cycles[0][:0] = history_of(stages, "rpr-1/warmup")
    history = [each for cycle in cycles for each in cycle]
    rates = (
        np.mean([[each["play_seconds"], each["update_seconds"]] for each in history], 0) / PPO["batch_size"]
    )
    for number, cycle in enumerate(cycles, 1):
        funnel = json.loads((stages / f"rsr-{number}/funnel.json").read_text())["funnel"]
        cycle[0]["rsr_seconds"] = rates @ [funnel["episodes"], funnel["counts"]["kept"]]
    return history


def improve(out: Path) -> None:
    """RSI from ReAct to ZeroClaw, and then PPO alone for as long. The model has had no lesson from us."""
    make = partial(gym.make_vec, num_envs=32, tasks=chains("train"), max_steps=MAX_STEPS)
    validation, test = chains("validation")[:16], chains("test")
    load = partial(hg.load_policy, "ibm-granite/granite-4.0-350m", lora=16, freeze_prompt=True, **MODEL)
    with closing(make("ZeroClaw-v0")) as target, closing(make("ReAct-v0")) as source:
        *_, rpr = hg.train.RSI(
            load(),
            target,
            out=out / "rsi",
            validation=validation,
            test=test,
            discover_in=[source, target],
            **RSI,
        ).learn(CYCLES)

        budget = seconds(refined := rsi_history(out))
        ppo = hg.train.PPO(policy := load(), target, out=out / "ppo", validation=validation, **PPO)
        history = ppo.learn(3 * PPO["batch_size"])
        while seconds(history) < budget:
            history = ppo.learn(PPO["batch_size"] * 3 * (len(history) // 3 + 1))
        ppo.load_best()
        alone = hg.rollout(target, policy.greedy(), tasks=test, out=out / "test/ppo")
    lead = np.array([rpr.solved[episode.task_id] - episode.verdict.success for episode in alone], float)
    print(f"RSI, {budget / 60:.0f} min, less PPO alone, {seconds(history) / 60:.0f} min: {points(lead)}")
    for name, batches in ("RSI", refined), ("PPO alone", history):
        print(
            f"{name}'s critic explains", np.round([m.get("explained_variance", np.nan) for m in batches], 2)
        )


def draw(out: Path) -> None:
    figure, (plain, flaky, new) = plt.subplots(1, 3, figsize=(11, 3.3), sharey=True, layout="constrained")
    for run in RUNS:
        history = history_of(out, run)
        before, success = [0, *sampled_tokens(history)[:-1] / 1000], [each["success"] for each in history]
        axes = flaky if "flaky" in run else plain
        axes.plot(before, success, ".-", color="C0", label="GRPO" * run.endswith("0"))
    for name, colour, history in (
        ("RSI's PPO", "C2", rsi_history(out)),
        ("PPO alone", "C3", history_of(out, "ppo")),
    ):
        before = [(seconds(history[:i]) + each.get("rsr_seconds", 0)) / 60 for i, each in enumerate(history)]
        new.plot(before, [each["success"] for each in history], ".-", color=colour, label=name)
    plain.set(title="In Codex", xlabel="Thousands of tokens", ylabel="Success of whole episodes", ylim=(0, 1))
    flaky.set(title="With failing tools", xlabel="Thousands of tokens")
    new.set(title="In a new harness", xlabel="Minutes")
    for axes in figure.axes:
        axes.legend()
    figure.savefig(out / "curves.png", dpi=100)


def main(out: Path, runs: list[str]) -> None:
    start(out)
    teach_retries(out)
    for run in runs or RUNS:
        train(out, run)
    if not runs:
        improve(out)
        compare(out)
        compare_recovery(out)
        draw(out)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/many-steps"), sys.argv[2:])
