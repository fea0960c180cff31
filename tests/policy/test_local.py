import json
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import harness_gym as hg
from harness_gym.errors import SetupError, UsageError
from harness_gym.policy.model.families import types_with
from harness_gym.policy.sampling.decoder import Request
from tests.policy import tiny
from tests.policy.tiny import DEVICES, KINDS, ask
from tests.support import python

# They share a system prompt or not, extend one another, repeat, and rewrite their history.
OBSERVATIONS = [
    ask("Write a."),
    ask("Write b."),
    ask("Write a."),
    ask("Write a.", "Which?", "The first."),
    ask("Write a.", "Done.", "Thanks." * 60),
    ask("Write a.", system="Be thorough."),
    ask("Summarise.", tools=[]),
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("llama"))


def sample_together(policy, observations=OBSERVATIONS):
    with ThreadPoolExecutor(len(observations)) as threads:
        return list(threads.map(policy, observations))


def assert_sampled_from(reference, replies):
    for reply in replies:
        expected = tiny.plain_logprobs(reference, reply.tokens).detach().cpu()
        np.testing.assert_allclose(reply.tokens.logprobs, expected, atol=2e-4)


def record_passes(policy):
    """The number of tokens in each forward pass from now on."""
    sizes = []
    embeddings = policy.model.network.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    return sizes


def test_every_packed_type_is_tested():
    assert {model_type for model_type, _, packs in KINDS.values() if packs} == set(
        types_with(packs=True, vision=False)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_logprobs_are_those_of_plain_peft(tmp_path, kind, device):
    base = tiny.make_model(tmp_path / "base", kind)
    policy = tiny.load(base, device, temperature=0.7)
    assert policy.model.packs == KINDS[kind][2]
    assert_sampled_from(tiny.plain_peft(policy, base, tmp_path / "saved"), sample_together(policy))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("freeze_prompt", [False, True])
def test_the_cache_is_right_across_updates(llama, tmp_path, freeze_prompt, device):
    policy = tiny.load(llama, device, freeze_prompt=freeze_prompt)
    for _ in range(2):
        replies = sample_together(policy) + sample_together(policy)
        assert_sampled_from(tiny.plain_peft(policy, llama, tmp_path), replies)
        tiny.perturb(policy)


def test_long_prompts_and_replies_cross_chunks(llama, tmp_path):
    policy = tiny.load(llama, max_tokens=300)
    policy.model.format.stop_ids = [-1]
    replies = sample_together(policy, [ask("long " * 900), ask("short")])
    assert [len(reply.tokens.sampled) for reply in replies] == [300, 300]
    assert_sampled_from(tiny.plain_peft(policy, llama, tmp_path), replies)


def test_a_cache_that_holds_nothing_changes_nothing(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("harness_gym.policy.sampling.batch_decoder._CPU_CACHE_BYTES", 1)
    policy = tiny.load(llama, freeze_prompt=True)
    assert_sampled_from(tiny.plain_peft(policy, llama, tmp_path), sample_together(policy))


def test_a_shared_prefix_and_an_earlier_reply_are_computed_once(llama):
    policy = tiny.load(llama)
    first = policy(ask("Write a.")).tokens
    passes = record_passes(policy)
    policy.sampler.sample(
        Request(np.concatenate([first.prompt, first.sampled, [5, 6]], dtype=np.int32), 1, 1.0)
    )
    assert sum(passes) == 3
    policy(ask("Write b."))
    assert sum(passes) < 40


@pytest.mark.parametrize(("freeze_prompt", "recomputed"), [(False, True), (True, False)])
def test_only_a_frozen_prompt_outlives_an_update(llama, freeze_prompt, recomputed):
    policy = tiny.load(llama, freeze_prompt=freeze_prompt)
    prompt = policy(ask("Write a.")).tokens.prompt
    tiny.perturb(policy)
    passes = record_passes(policy)
    policy(ask("Write a."))
    assert sum(passes) >= len(prompt) if recomputed else sum(passes) < 25


def test_concurrent_calls_decode_in_one_batch(llama):
    policy = tiny.load(llama, max_tokens=50)
    policy.model.format.stop_ids = [-1]
    passes = record_passes(policy)
    sample_together(policy, [ask(f"Task {i}") for i in range(8)])
    assert len(passes) < 8 * 50 / 3


def test_replies_that_start_together_read_one_copy_of_what_they_share(llama):
    decoder = tiny.load(llama).sampler.decoder
    decoder.model.format.stop_ids = [-1]
    with torch.no_grad():
        for last in range(3):
            decoder.start(Request(np.array([9] * 300 + [last] * 20, np.int32), 8, 1.0))
        decoder.step()
    assert len({store.data_ptr() for reply in decoder._replies for store, _ in reply.shared}) == 1


def test_tokens_are_drawn_as_often_as_their_logprobs_say(llama):
    decoder = tiny.load(llama).sampler.decoder
    requests = [Request(np.zeros(1, np.int32), 1, 0.5) for _ in range(4000)]
    decoder._choose(requests, torch.tensor([[0.0, 1.0, -torch.inf, 0.5]]).repeat(4000, 1))
    expected = torch.tensor([0.0, 2.0, -torch.inf, 1.0]).softmax(0).numpy()
    drawn = [request.sampled[0] for request in requests]
    np.testing.assert_allclose(np.bincount(drawn) / 4000, expected, atol=0.025)
    np.testing.assert_allclose(
        np.exp([request.logprobs[0] for request in requests]), expected[drawn], rtol=1e-5
    )


@pytest.mark.parametrize("device", DEVICES)
def test_greedy_is_what_generate_gives(llama, tmp_path, device):
    policy = tiny.load(llama, device)
    tokens = policy.greedy()(ask("Write a.")).tokens
    prompt = torch.tensor(tokens.prompt, device=device).long()[None]
    generated = tiny.plain_peft(policy, llama, tmp_path).generate(input_ids=prompt, max_new_tokens=8)
    assert tokens.sampled.tolist() == generated[0, prompt.shape[1] :].tolist()
    assert (tokens.temperature, policy.temperature) == (0, 1)


def test_a_models_own_sampling_defaults_are_ignored(tmp_path):
    base = tiny.make_model(tmp_path / "base", "unlisted")
    defaults = {"do_sample": True, "top_k": 2, "repetition_penalty": 5.0}
    (base / "generation_config.json").write_text(json.dumps(defaults))
    policy = tiny.load(base)
    assert_sampled_from(tiny.plain_peft(policy, base, tmp_path / "saved"), sample_together(policy))


def test_prompt_and_reply_fit_the_context(tmp_path):
    policy = hg.load_policy(tiny.make_model(tmp_path, max_position_embeddings=64), device="cpu")
    policy.model.format.stop_ids = [-1]
    cut = policy(ask("hi", tools=[]))
    assert cut.finish_reason == "length"
    assert cut.usage.prompt_tokens + cut.usage.completion_tokens == 64
    full = policy(ask("hi" * 40, tools=[]))
    assert (full.finish_reason, full.tokens) == ("context_overflow", None)


@pytest.mark.parametrize("options", [{}, {"lora": 4}, {"lora": 4, "freeze_prompt": True}])
def test_a_saved_policy_loads_from_anywhere(llama, tmp_path, monkeypatch, options):
    monkeypatch.chdir(llama.parent)
    policy = hg.load_policy(llama.name, max_tokens=8, device="cpu", **options)
    if options:
        tiny.perturb(policy)
    policy.save(tmp_path / "saved")
    monkeypatch.chdir(tmp_path)
    again = hg.load_policy("saved", max_tokens=8, device="cpu")
    assert again(ask("Write a.")).tokens == policy(ask("Write a.")).tokens
    assert again.version == policy.version == bool(options)


def test_a_failure_reaches_every_caller_and_the_next_call_works(llama):
    policy = tiny.load(llama)
    head = policy.model.network.get_output_embeddings()
    with (
        head.register_forward_hook(lambda _, __, logits: logits * torch.nan),
        ThreadPoolExecutor(4) as threads,
    ):
        calls = [threads.submit(policy, ask(str(i))) for i in range(4)]
        errors = [call.exception() for call in calls]
    assert all("not finite" in str(error) for error in errors)
    assert policy(ask("again")).tokens is not None


def test_saving_does_not_wait_for_callers_that_keep_coming(llama, tmp_path):
    policy, saved, asked = tiny.load(llama), threading.Event(), threading.Event()
    policy.model.format.stop_ids = [-1]

    def keep_asking(length):
        twin = policy.greedy()
        twin.max_tokens = length
        while not saved.is_set():
            twin(ask("hi"))
            asked.set()

    with ThreadPoolExecutor(9) as threads:
        callers = [threads.submit(keep_asking, length) for length in (23, 29, 31, 37, 41, 43, 47, 53)]
        try:
            asked.wait()
            threads.submit(policy.save, tmp_path).result(timeout=20)
        finally:
            saved.set()
    assert not any(caller.exception() for caller in callers)


@pytest.mark.parametrize("kind", ["llama", "unlisted"])
def test_the_process_ends_cleanly_and_at_once_in_mid_reply(tmp_path, kind):
    script = f"""
import threading, time, harness_gym as hg
policy = hg.load_policy({str(tiny.make_model(tmp_path, kind))!r}, max_tokens=8000, device="cpu")
policy.model.format.stop_ids = [-1]
under_way = threading.Event()
policy.model.network.register_forward_hook(lambda *_: under_way.set() or time.sleep(0.1))
asked = {{"messages": [{{"role": "user", "content": "hi"}}], "tools": []}}
threading.Thread(target=policy, args=[asked], daemon=True).start()
assert under_way.wait(120)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 0}, "lora must be"),
        ({"lora": True}, "lora must be"),
        ({"max_tokens": 1.5}, "max_tokens must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"freeze_prompt": True}, "Pass lora"),
        ({"lora_layers": 1}, "Pass lora"),
        ({"lora": 4, "lora_layers": 0}, "lora_layers must be"),
        ({"dtype": "bf16"}, "bfloat16"),
        ({"device": "gpu"}, "Unknown device"),
        ({"api_key": "made-up"}, "needs a base_url"),
    ],
)
def test_bad_options(llama, options, message):
    with pytest.raises(UsageError, match=message):
        hg.load_policy(llama, **options)


def test_bad_folders(llama, tmp_path):
    with pytest.raises(UsageError, match="no folder"):
        hg.load_policy(tmp_path / "missing")
    with pytest.raises(UsageError, match="holds no model"):
        hg.load_policy(tmp_path)
    broken = tiny.make_model(tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(UsageError, match="Cannot load"):
        hg.load_policy(broken)
    with pytest.raises(UsageError, match="cannot be frozen"):
        hg.load_policy(tiny.make_model(tmp_path / "slow", "unlisted"), lora=4, freeze_prompt=True)
    with pytest.raises(SetupError, match="no device"):
        hg.load_policy(llama, device="cuda:99")
    policy = tiny.load(llama)
    with pytest.raises(UsageError, match="another kind of model"):
        policy.save(llama)
    policy.save(tmp_path / "saved")
    with pytest.raises(UsageError, match="adapter of its own"):
        hg.load_policy(tmp_path / "saved", lora=8)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc keeps freed memory like this.")
def test_memory_that_an_earlier_thread_has_freed_is_given_back(tmp_path):
    script = """
        import sys, psutil, torch
        from concurrent.futures import ThreadPoolExecutor
        from tests.policy import tiny

        policy, resident = tiny.load(sys.argv[1], max_tokens=1), lambda: psutil.Process().memory_info().rss
        policy(tiny.ask("Hi."))
        before = resident()
        with ThreadPoolExecutor() as thread:
            kept = thread.submit(lambda: [torch.ones(1 << 14) for _ in range(12_000)][::100]).result()
        held = resident()
        policy(tiny.ask("Hi."))
        print(held - before, resident() - before)
        """
    said, errors = python(script, tiny.make_model(tmp_path), cwd=Path(__file__).parents[2]).communicate()
    assert said, errors
    held, left = map(int, said.split())
    assert left < 100e6 and held > 600e6
