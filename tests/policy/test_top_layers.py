"""An adapter on the top layers, under which the others' work is cached."""

from collections import Counter

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import harness_gym as hg
from harness_gym.errors import UsageError
from harness_gym.policy.sampling import batch_decoder
from harness_gym.train.ppo import Critic
from harness_gym.train.settings import PPOSettings
from tests.policy import tiny
from tests.policy.test_local import OBSERVATIONS, assert_sampled_from, sample_together
from tests.policy.tiny import DEVICES, ask


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.make_deep_model(tmp_path_factory.mktemp("base"))


def count_rows(policy):
    """How many tokens the MLP of each layer reads from now on."""
    counts = Counter()
    for i, layer in enumerate(policy.model.layers):
        layer.mlp.register_forward_hook(lambda _, __, output, i=i: counts.update({i: output.shape[1]}))
    return counts


def length(tokens):
    return len(tokens.prompt) + len(tokens.sampled) - 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache_bytes", [2**30, 400_000, 1])
@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_sampler_and_trainer_share_a_cache_across_updates(tmp_path, monkeypatch, kind, cache_bytes, device):
    base = tiny.make_deep_model(tmp_path / "base", kind)
    monkeypatch.setattr(batch_decoder, "_LEAST_INTERVAL", 60)
    monkeypatch.setattr(batch_decoder, "_CPU_CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(batch_decoder, "_PREFILL_TOKENS", 150)
    policy = tiny.load(base, device, lora_layers=2)
    learner = hg.train.Learner(policy)
    elsewhere = sample_together(tiny.load(base, device), OBSERVATIONS[3:])
    for _ in range(2):
        calls = [reply.tokens for reply in elsewhere]
        learner.logprobs([tiny.episode(*calls)], reference=True)  # With other weights, the second time.
        scored, replies = tiny.logprobs(policy, calls), sample_together(policy)
        reference = tiny.plain_peft(policy, base, tmp_path)
        expected = torch.cat([tiny.plain_logprobs(reference, call) for call in calls])
        torch.testing.assert_close(scored, expected.detach().cpu(), atol=2e-4, rtol=0)
        assert_sampled_from(reference, replies)
        elsewhere = replies
        tiny.perturb(policy)


def test_the_frozen_layers_read_a_token_once_and_the_last_only_what_is_scored(base):
    policy = tiny.load(base, lora_layers=2)
    learner, rows = hg.train.Learner(policy), count_rows(policy)
    tokens = policy(ask("Write a.")).tokens
    assert rows == {0: length(tokens), 1: length(tokens), 2: length(tokens), 3: 1 + len(tokens.sampled)}

    rows.clear()
    learner.step([tiny.episode(tokens)], tiny.total)
    assert rows == {2: length(tokens), 3: len(tokens.sampled)}

    rows.clear()
    tokens = policy(ask("Write a.")).tokens
    count = len(tokens.sampled)
    assert rows == {0: count, 1: count, 2: length(tokens), 3: 1 + count}


def test_what_the_trainer_read_first_is_not_read_again(base):
    policy, tokens = tiny.load(base, lora_layers=2), tiny.load(base)(ask("Write a.")).tokens
    rows = count_rows(policy)
    tiny.logprobs(policy, [tokens])
    assert (rows[0], rows[2]) == (length(tokens), length(tokens))
    rows.clear()
    count = len(policy(ask("Write a.")).tokens.sampled)
    assert rows[0] == count


@pytest.mark.parametrize("kind", ["llama", "unlisted"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_no_graph_is_made_for_the_frozen_layers(tmp_path, kind, checkpointing):
    policy, in_graph = tiny.load(tiny.make_deep_model(tmp_path, kind), lora_layers=2), set()
    for i, layer in enumerate(policy.model.layers):
        layer.register_forward_hook(lambda _, __, output, i=i: in_graph.add(i) if output.grad_fn else None)
    learner = hg.train.Learner(policy, gradient_checkpointing=checkpointing)
    learner.step([tiny.episode(policy(ask("Write a.")).tokens)], tiny.total)
    assert in_graph == {2, 3}


@pytest.mark.parametrize("critic", ["adapter", "model"])
def test_a_critic_has_the_values_and_gradient_of_plain_passes(base, tmp_path, critic):
    policy = tiny.load(base, lora_layers=2)
    calls = [reply.tokens for reply in sample_together(policy)]
    ours = Critic(hg.train.Learner(policy), PPOSettings(critic=critic), 0)
    reference = tiny.plain_peft(policy, base, tmp_path)
    reference = reference.get_base_model() if critic == "adapter" else reference.merge_and_unload()
    reference.requires_grad_()
    tiny.perturb(policy)  # The critic must take nothing from the cache that the actor's adapter went into.
    sample_together(policy)

    [(indices, hidden)] = ours.body.hidden(ours.body.trees(calls))
    head = torch.randn(hidden.shape[1], generator=torch.Generator().manual_seed(0)) / hidden.shape[1]
    values = hidden @ head
    values.square().sum().backward()
    states = []
    for call in calls:
        ids = torch.tensor(np.concatenate([call.prompt, call.sampled[:-1]])).long()
        states.append(reference.model(ids[None]).last_hidden_state[0, len(call.prompt) - 1 :])
    expected = torch.cat(states) @ head
    expected.square().sum().backward()
    torch.testing.assert_close(values, expected[indices], atol=1e-4, rtol=0)
    for name, weight in reference.model.named_parameters("model"):
        if name in ours.body.weights:
            assert (ours.body.weights[name].grad - weight.grad).norm() < 1e-3 * weight.grad.norm(), name


@pytest.mark.parametrize(
    ("config", "frozen"),
    [
        ({"target_modules": ["v_proj"], "layers_to_transform": [1, 2]}, 1),
        ({"target_modules": ["v_proj", "lm_head"], "layers_to_transform": [3], "use_dora": True}, 3),
        ({"target_modules": ["lm_head"]}, 3),
        ({"target_modules": ["3.self_attn.v_proj", "embed_tokens"]}, 0),
        ({"target_modules": ["3.self_attn.v_proj"], "modules_to_save": ["1.input_layernorm"]}, 1),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_frozen_layers_are_found_in_any_adapter(base, tmp_path, config, frozen):
    made = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(r=2, **config))
    made.save_pretrained(tmp_path / "made", save_embedding_layers=False)
    policy = hg.load_policy(tmp_path / "made", max_tokens=4, device="cpu")
    assert policy.model.cached_layers == frozen
    policy(ask("Write a."))
    tiny.perturb(policy)
    assert_sampled_from(tiny.plain_peft(policy, base, tmp_path / "saved"), [policy(ask("Write a."))])


def test_other_layers_than_those_that_were_saved_are_refused(base, tmp_path):
    policy = tiny.load(base, lora=2, lora_layers=2)
    policy.save(tmp_path)
    assert hg.load_policy(tmp_path, lora=2, lora_layers=2).model.cached_layers == 2
    with pytest.raises(UsageError, match="on other layers"):
        hg.load_policy(tmp_path, lora_layers=3)
    as_large = tiny.load(base, lora=4, lora_layers=1)
    hg.train.Learner(policy, out=tmp_path / "run").save()
    with pytest.raises(UsageError, match="on other layers"):
        hg.train.Learner(as_large, out=tmp_path / "run")
