"""Does RL learn tasks of many steps inside Codex, and does branching learn them from fewer tokens?

python examples/many_steps.py [OUT] [RUN ...]     Run it again to resume. Without a RUN, it also tests.
"""

import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gymnasium as gym

import harness_gym as hg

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
METHODS = {"grpo": GRPO, "branching": GRPO | {"branches": 16, "group_size": 2}}
TOKENS = {"grpo": {"half": 20_000, "whole": 40_000}, "branching": {"half": 20_000}}
SEEDS = 0, 1, 2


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


def codex(split: str) -> closing[hg.Pool]:
    arguments = {"config": CODEX, "max_steps": MAX_STEPS, "env_wrappers": [OwnTools]}
    return closing(gym.make_vec("Codex-v0", num_envs=32, tasks=tasks(split), **arguments))


def start(out: Path) -> None:
    if not (out / "sft/model").exists():
        with codex("train") as pool:
            chosen = [t for t in pool.tasks if int(t.id[-4:]) < FAMILIES[t.id.rpartition("/")[0]]]
            taught = hg.rollout(pool, "solution", tasks=chosen)
        policy = hg.load_policy("HuggingFaceTB/SmolLM2-135M-Instruct", lora=16, freeze_prompt=True, **MODEL)
        settings = {"learning_rate": 1e-3, "minibatch_size": 2, "max_grad_norm": 0.01}
        hg.train.SFT(policy, taught, **settings).learn(epochs=1)
        policy.save(out / "sft/model")


def sampled_tokens(history: list[dict]) -> float:
    return sum(metrics["sampled_tokens"] * (32 - metrics["invalid"]) for metrics in history)


def train(out: Path, run: str) -> None:
    """It keeps the model of the first batch that reaches each budget."""
    method, seed = run.rsplit("-", 1)
    policy = hg.load_policy(out / "sft/model", **MODEL)
    with codex("train") as pool:
        trainer = hg.train.GRPO(policy, pool, out=out / run, seed=int(seed), **METHODS[method])
        history = trainer.learn(32)
        for name, budget in TOKENS[method].items():
            while sampled_tokens(history) < budget:
                history = trainer.learn(32 * (len(history) + 1))
            if not (out / run / name).exists():
                policy.save(out / run / name)


def score(out: Path, model: str, split: str) -> list[hg.Episode]:
    policy = hg.load_policy(out / model, **MODEL).greedy()
    with codex(split) as pool:
        return hg.rollout(pool, policy, out=out / split / model.replace("/", "-"), title=f"Scoring {model}")
