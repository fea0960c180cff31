"""`harness-gym train` on two nodes, with the model in shards and a server that samples."""

import json
from pathlib import Path

import torch

import harness_gym as hg
from harness_gym.cli.train import train
from harness_gym.policy.serve.app import listening
from harness_gym.policy.serve.sampler_routes import ServedForTraining
from tests.policy import tiny
from tests.train.nodes import run_on_nodes
from tests.train.test_updates import identical

CONFIG = """
out = "run"
model = {name = "base", lora = false, max_tokens = 2}
env = {id = "ReAct-v0", num_envs = 1}
tasks = {train = "words:TASKS", validation = "words:TASKS", test = "words:TASKS"}
ppo = {episodes = 8, batch_size = 4, critic = "model", kl_coef = 0.1, learning_rate = 1e-2, fsdp = true}
"""
TASKS = """
import harness_gym as hg
TASKS = [hg.Task(id=word, instruction=word, verify=lambda end, word=word: word == "a") for word in "ab"]
"""


def test_two_nodes_train_a_model_in_shards_and_one_process_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HARNESS_GYM_SAMPLER_DIR", "pushed")
    Path("run.toml").write_text(CONFIG)
    Path("words.py").write_text(TASKS)
    served = ServedForTraining(hg.load_policy(tiny.make_model(tmp_path / "base"), device="cpu"))
    start = weights_of("base")
    with listening(served, port=0, key="") as port:
        sampler = f"model.sampler=http://127.0.0.1:{port}"
        (table, log), (silence, _) = run_on_nodes("-m", "harness_gym", "train", "run.toml", sampler)
        assert "after PPO" in table and "PPO 8/8" in log and not silence

        # Only a model in shards is written by layer. All models tie, so the latest is the best.
        assert len(list(Path("run/model").glob("*.safetensors"))) == 3
        trained = weights_of("run/model")
        assert not identical(trained, start)
        assert identical([served.policy.model.trainable(), weights_of("run/ppo/best")], [trained, trained])
        for folder in Path("run/ppo"), Path("run/ppo/best"):
            (shards,) = folder.glob("shards-*")
            assert len(list(shards.glob("*.distcp"))) == 2
            assert torch.load(folder / "checkpoint.pt")["shards"]["folder"] == shards.name

        train(Path("run.toml"), [sampler, "ppo.episodes=12"])
    history = [json.loads(line) for line in Path("run/ppo/metrics.jsonl").read_text().splitlines()]
    assert [batch["episodes"] for batch in history] == [4, 8, 12]
    assert all(batch["logprob_gap"] < 1e-4 for batch in history)
    assert not list(Path("run").rglob("shards-*"))


def weights_of(folder):
    return hg.load_policy(folder, device="cpu").model.trainable()
