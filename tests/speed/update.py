"""Time one update on 16 episodes of the demo: on the prefix tree, and with one sequence per episode.

    python tests/speed/update.py [--layers 6]

The baseline is plain transformers and PEFT with fused attention, no padding, and logits only where a token
was sampled. It has the same LoRA as the tree, and the two gradients are compared.
"""

import argparse
import random
import tempfile
import time

import gymnasium as gym
import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import harness_gym as hg
from harness_gym.train.actor import Actor
from harness_gym.train.packing import pack
from harness_gym.train.settings import SFTSettings


def record():
    tasks = random.Random(0).sample(hg.load_tasks("files/copy,rename,delete"), 16)
    with gym.make_vec("OpenClaw-v0", num_envs=4, tasks=tasks) as pool:
        return hg.rollout(pool, "solution")


def encode(episode, format):
    calls = []
    for call in episode.calls:
        prompt, reply = format.encode(call.observation), format.encode_reply(call.observation, call.reply)
        calls.append(hg.Tokens(np.array(prompt, np.int32), np.array(reply, np.int32), np.zeros(len(reply))))
    return calls


def on_the_tree(actor, calls):
    with actor.step():
        for scored in actor.score(calls):
            (-scored.logprobs.sum()).backward()
        return torch.cat([weight.grad.flatten() for weight in actor.weights.values()])


def per_episode(model, episodes):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for calls in episodes:
        (chain,) = pack(calls, [0] * len(calls), budget=0)
        sampled = np.concatenate([call.sampled for call in calls])[chain.targets]
        ids, rows, targets = (
            torch.tensor(x, device=model.device).long() for x in (chain.ids, chain.rows, sampled)
        )
        logits = model(input_ids=ids[None], logits_to_keep=rows, use_cache=False).logits[0]
        torch.nn.functional.cross_entropy(logits, targets, reduction="sum").backward()
    gradient = torch.cat([weight.grad.flatten() for weight in weights])
    torch.optim.Adam(weights, fused=True).step()
    return gradient


def timed(update, *arguments):
    wall, cpu = time.perf_counter(), time.process_time()
    gradient = update(*arguments).cpu()
    return gradient, time.perf_counter() - wall, time.process_time() - cpu


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="keep only so many layers, for a shorter run")
    arguments = parser.parse_args()

    base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, use_kernels=False)
    base.model.layers = base.model.layers[: arguments.layers]
    base.config.num_hidden_layers = len(base.model.layers)
    base.save_pretrained(f"{folder}/base")
    AutoTokenizer.from_pretrained(arguments.model).save_pretrained(f"{folder}/base")
    tree, frozen = (
        Actor(hg.load_policy(f"{folder}/base", lora=16, freeze_prompt=freeze, dtype="float32"), SFTSettings())
        for freeze in (False, True)
    )
    tree.policy.save(f"{folder}/adapter")
    plain = PeftModel.from_pretrained(base, f"{folder}/adapter", is_trainable=True).to(tree.model.device)

    episodes = [encode(episode, tree.model.format) for episode in record()]
    calls = [call for episode in episodes for call in episode]
    in_sequences = sum(len(episode[-1].prompt) + len(episode[-1].sampled) - 1 for episode in episodes)
    in_trees = sum(len(t.ids) for t in pack(calls, [0] * len(calls), tree.settings.token_budget))
    print(f"{len(episodes)} episodes, {len(base.model.layers)} layers, {tree.model.device}")
    print(f"{in_sequences} tokens in sequences, {in_trees} in trees")

    results = {
        "tree, same LoRA": timed(on_the_tree, tree, calls),
        "one sequence per episode": timed(per_episode, plain, episodes),
        "frozen prompts, not yet cached": timed(on_the_tree, frozen, calls),
        "frozen prompts, cached": timed(on_the_tree, frozen, calls),
    }
    expected, baseline, _ = results["one sequence per episode"]
    for name, (_, wall, cpu) in results.items():
        print(f"{name:32}{wall:8.2f} s {cpu:8.1f} CPU s {baseline / wall:6.1f}x")
    error = (results["tree, same LoRA"][0] - expected).norm() / expected.norm()
    print(f"The tree's gradient differs by {error:.0e} of its norm")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
