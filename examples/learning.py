"""Is the gain PPO's own? Every run starts from one SFT model, and is tested on held-out tasks.

python examples/learning.py [OUT] [RUN ...]     Run it again to resume.
"""

import sys
from contextlib import closing
from pathlib import Path

import gymnasium as gym

import harness_gym as hg

FAMILIES = "files/copy,rename,delete"
ENVS = "ReAct-v0", "OpenClaw-v0"
MODEL = {"max_tokens": 40}
PPO = {"batch_size": 32, "minibatch_size": 8, "learning_rate": 2e-4}
GRPO = PPO | {"group_size": 4}
EPISODES = 320
RUNS = {
    "ppo-react-0": (hg.train.PPO, PPO, "ReAct-v0", 0),
    "ppo-react-1": (hg.train.PPO, PPO, "ReAct-v0", 1),
    "ppo-react-2": (hg.train.PPO, PPO, "ReAct-v0", 2),
    "grpo-react-0": (hg.train.GRPO, GRPO, "ReAct-v0", 0),
    "ppo-openclaw-0": (hg.train.PPO, PPO, "OpenClaw-v0", 0),
}
CROSSED = "start", "ppo-react-0", "ppo-openclaw-0"


def start(out: Path) -> None:
    """Six solutions in each harness: enough to call a tool, too few to be good at it."""
    tasks, taught = hg.load_tasks(FAMILIES), []
    for i, env in enumerate(ENVS):
        with gym.make(env, tasks=tasks[6 * i : 6 * i + 6]) as made:
            taught += hg.rollout(made, "solution", out=out / env)
    policy = hg.load_policy("HuggingFaceTB/SmolLM2-135M-Instruct", lora=16, freeze_prompt=True, **MODEL)
    hg.train.SFT(policy, taught, out=out, learning_rate=1e-3, minibatch_size=2).learn(epochs=1)


def train(out: Path, name: str) -> None:
    trainer, settings, env, seed = RUNS[name]
    policy = hg.load_policy(out / "start/model", **MODEL)
    with closing(gym.make_vec(env, num_envs=16, tasks=FAMILIES, max_steps=2)) as pool:
        trainer(policy, pool, out=out / name, seed=seed, **settings).learn(EPISODES)


def main(out: Path, names: list[str]) -> None:
    start(out / "start")
    for name in names:
        train(out, name)
    models = {name: out / name / "model" for name in ["start", *names]}
    options = {"limit": 64, "num_envs": 16, "max_steps": 2, "model_options": MODEL | {"temperature": 0}}
    for env in ENVS:
        chosen = {name: model for name, model in models.items() if env == ENVS[0] or name in CROSSED}
        print(hg.evaluate(chosen, env, f"{FAMILIES}:test", out=out / "test" / env, **options))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/learning"), sys.argv[2:] or list(RUNS))
