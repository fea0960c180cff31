"""Updates that test_ranks runs in one process, and with torchrun as `-m tests.train.ranked FOLDER` in two."""

import gc
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import harness_gym as hg
from harness_gym import distributed
from harness_gym.errors import UsageError
from harness_gym.train.settings import LearnerSettings
from harness_gym.train.trainable_model import TrainableModel
from tests import support
from tests.policy import tiny
from tests.test_stored import STORED
from tests.train import ranked_shards
from tests.train.ranked_updates import joined, own_losses, tokens_of_a_step, updates

STORED_CHECKPOINTS = "learner-checkpoint-2.pt", "learner-checkpoint-3"
CASES = {
    "all weights": ("llama", {"lora": None}),
    "experts": ("qwen3_moe", {"lora": None}),
    "frozen prompts": ("llama", {"freeze_prompt": True}),
    "top layer": ("llama", {"lora_layers": 1}),
    "top layer of experts": ("qwen3_moe", {"lora_layers": 1}),
    "top layer of a hybrid": ("qwen3_5", {"lora_layers": 1}),
    "recurrence": ("nemotron_h", {"lora": None}),
    "shared keys": ("gemma4_shared", {}),
    "chains": ("unlisted", {}),
    "bfloat16": ("llama", {"lora": None, "dtype": "bfloat16"}),
    "bfloat16 adapter": ("llama", {"dtype": "bfloat16"}),
}
# "shards" are loaded as such, and under "fsdp" the policy stays whole. The passes are the same, and DDP only
# sums what one process computes, so a sample of the cases does for those two.
RUNS = [
    *((case, "shards") for case in CASES),
    *((case, "fsdp") for case in ("top layer of a hybrid", "bfloat16")),
    *((case, "ddp") for case in ("experts", "top layer", "bfloat16 adapter")),
]


def make_calls(policy):
    """Of such lengths that the processes get unequal numbers of trees."""
    random, calls = np.random.default_rng(0), []
    for task in ["a", "a", "b" * 30, "c" * 30, "d" * 200]:
        prompt = np.array(policy.model.format.encode(tiny.ask(task, tools=[])), np.int32)
        sampled = random.integers(200, size=random.integers(2, 9), dtype=np.int32)
        calls.append(hg.Tokens(prompt, sampled, np.zeros(len(sampled), np.float32), 0.8))
    return calls


def step(learner, calls):
    """Returns the tokens that were this process's."""
    advantages = np.cos(np.concatenate([call.sampled for call in calls]))

    @hg.train.per_token
    def loss(inputs):
        return (inputs.logprobs * inputs.advantages + 0.1 * inputs.entropy).mean()

    return tokens_of_a_step(
        learner, [tiny.episode(*calls)], loss, entropy=True, advantages=[advantages]
    ).tolist()


def update(folder, case, way):
    (kind, options), fsdp = CASES[case], way != "ddp"
    policy = tiny.load(folder / kind, max_tokens=2, fsdp=way == "shards", **options)
    settings = {"learning_rate": 1e-4, "token_budget": 80, "max_grad_norm": 0.5}
    out = folder / f"{case}-{distributed.count()}-{way}"
    learner = hg.train.Learner(policy, out=out, fsdp=way == "fsdp", gradient_checkpointing=fsdp, **settings)
    calls, trainable = make_calls(policy), learner.trainable
    episodes = [tiny.episode(*calls)]
    (start,) = learner.logprobs(episodes, reference=True)
    seen = {"start": start, "tokens": distributed.gather([step(learner, calls)])}
    seen["state"] = joined(trainable.state())
    (seen["reference"],) = learner.logprobs(episodes, reference=True)
    (seen["after"],) = learner.logprobs(episodes)
    seen["held"] = sum(distributed.local(weight).numel() for weight in trainable.weights.values())
    base = [weight for name, weight in policy.model.network.named_parameters() if "lora_" not in name]
    seen["of the model"] = sum(distributed.local(weight).numel() for weight in base)
    learner.save()

    if policy.model.shards:
        seen["alone"] = tiny.logprobs(policy, calls)
        with pytest.raises(UsageError, match="needs the whole model"):
            policy(tiny.ask("a", tools=[]))
    else:  # Sampling, scoring and saving need no other process.
        if distributed.is_main():
            policy.save(out / "alone")
            seen["alone"] = tiny.logprobs(policy, calls)
        sampled = distributed.gather(
            [policy(tiny.ask("a", tools=[])).tokens] if distributed.is_main() else []
        )
        (found,) = learner.logprobs([tiny.episode(*sampled)])
        seen["gap"] = (found - tiny.sampled_logprobs(sampled)).abs().max()

    # From the checkpoint of one process. A single call leaves one of two without work.
    if distributed.count() > 1:
        learner = hg.train.Learner(policy, out=folder / f"{case}-1-ddp", fsdp=fsdp, **settings)
    step(learner, calls[:1])
    seen["resumed"] = joined(learner.trainable.state())

    critic = TrainableModel(policy.model.twin(), policy.sampler, LearnerSettings(fsdp=fsdp, **settings))
    with critic.accumulating():
        for _, states in critic.hidden(critic.share(calls).trees):
            (0.1 * states.sum(-1) - 1).square().sum().backward()
    critic.finish_gradient()
    critic.step()
    seen["critic"] = joined(critic.state())
    return seen


def resume_stored(out):
    return joined(hg.train.Learner(hg.load_policy(STORED / "model-1", fsdp=True), out=out).trainable.state())


if __name__ == "__main__":
    gc.freeze()  # Each trainer collects garbage, and would go through all that is imported.
    scratch = Path(sys.argv[1])
    results = {(case, way): update(scratch, case, way) for case, way in RUNS}
    results["shared"] = distributed.share("abcde"), distributed.gather(distributed.share([1, None, 3]))
    results["algorithms"] = [updates(scratch / "llama", fsdp) for fsdp in (False, True)]
    with pytest.raises(UsageError, match="chose different tasks"):
        hg.train.Learner(tiny.load(scratch / "llama")).rollout(
            None, tasks=support.task(id=str(distributed.index()))
        )
    results["losses"] = [own_losses(scratch / "llama", fsdp) for fsdp in (False, True)]
    results["stored"] = [resume_stored(scratch / name) for name in STORED_CHECKPOINTS]
    ranked_shards.check_all(scratch)
    if distributed.is_main():
        torch.save(results, scratch / "two.pt")
