import dataclasses
import gzip
import itertools
import json
import random
import tracemalloc

import numpy as np
import pytest

import harness_gym as hg
from harness_gym.episodes import Call, Origin, SharedParts, Training, files, save_episode
from harness_gym.episodes.chances import Chance, Chances
from harness_gym.errors import UsageError


def random_episode(seed, steps=6, rewrite=0.3):
    rng = random.Random(seed)
    messages, ids, calls = [{"role": "system", "content": "é\ud83d" + rng.randbytes(2000).hex()}], [1, 2], []
    for _ in range(steps):
        if rng.random() < rewrite:
            messages, ids = messages[:1], ids[: rng.randrange(len(ids) + 1)]
        messages = [*messages, {"role": "user", "content": rng.randbytes(200).hex()}]
        ids = ids + [rng.randrange(150_000) for _ in range(rng.randrange(100))]
        sampled = [rng.randrange(150_000) for _ in range(rng.randrange(1, 20))]
        logprobs = np.float32([-rng.random() for _ in sampled])
        tokens = hg.Tokens(np.int32(ids), np.int32(sampled), logprobs, 0.7, rng.choice([None, 0, 7]))
        reply = hg.Reply(hg.call("f", x=seed), "length", hg.Usage(len(ids), 3), tokens)
        if rng.random() < 0.2:
            reply = hg.Reply(reply.message)
        calls.append(Call({"messages": messages, "tools": []}, reply, rng.random()))
        messages, ids = [*messages, reply.message], ids + sampled
    return hg.Episode(
        task_id=f"../a/{seed}",
        sample=seed,
        calls=tuple(calls),
        outcome="finished",
        verdict=hg.Verdict(False, 0.5, {"a": True, "b": False}),
        origin=Origin(harness="H", harness_version="1", profile="lean", task_hash="0", policy="p"),
        logs={"harness": "log"},
    )


@pytest.mark.parametrize("seed", range(25))
def test_an_episode_comes_back_whole(seed, tmp_path):
    episode = random_episode(seed, steps=seed % 9)
    assert save_episode(episode, tmp_path).parent == tmp_path
    assert hg.load_episodes(tmp_path) == [episode]


def interleaved(*episodes):
    calls = itertools.chain(*zip(*(episode.calls for episode in episodes), strict=True))
    return dataclasses.replace(episodes[0], calls=tuple(calls))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_file_grows_with_the_steps_and_not_with_their_square(threads, tmp_path):
    sizes = []
    for steps in 60, 300:
        episode = interleaved(*(random_episode(seed, steps, rewrite=0) for seed in range(threads)))
        sizes.append(len(gzip.decompress(save_episode(episode, tmp_path).read_bytes())))
    assert sizes[1] < 5.5 * sizes[0]
    assert hg.load_episodes(tmp_path) == [episode]


def test_each_message_is_encoded_once_while_it_is_recorded_and_saved(tmp_path, monkeypatch):
    episode, encoded, index = random_episode(0, 200, rewrite=0), [], SharedParts.index
    monkeypatch.setattr(SharedParts, "index", lambda self, part: encoded.append(part) or index(self, part))
    shared = SharedParts()
    for call in episode.calls:
        assert shared.copy(json.loads(json.dumps(call.observation))) == call.observation
    save_episode(episode, tmp_path)
    assert len(encoded) < 10 * len(episode.calls)


def test_reading_asks_for_no_more_memory_than_the_files_need(tmp_path):
    for seed in range(3):
        save_episode(random_episode(seed), tmp_path)
    tracemalloc.start()
    try:
        assert len(hg.load_episodes(tmp_path)) == 3
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("save", [save_episode, hg.save_atif])
def test_its_place_in_a_run_and_its_chances_come_back(save, tmp_path):
    extras = {
        "metadata": {"family": "é\ud83d", "levels": [1, {"a": None}]},
        "seed": 0,
        "training": Training(stage="GRPO", batch=3, played=32, advantages=(None, -0.5, 1.5)),
        "chances": Chances("p v2", (Chance(4, 3, 0.7, 0.3, 0.9),) * 3, None, 0.5),
    }
    [back] = hg.load_episodes(save(dataclasses.replace(random_episode(0, 3), **extras), tmp_path))
    assert {name: getattr(back, name) for name in extras} == extras
    assert back.advantage == 0.5


def test_ids_that_look_alike_get_files_of_their_own(tmp_path):
    for task_id in "a/b", "a-b", "A/b", "é" * 500:
        save_episode(dataclasses.replace(random_episode(0), task_id=task_id), tmp_path)
    assert len(hg.load_episodes(tmp_path)) == 4


def test_an_unpacked_and_resaved_file_opens(tmp_path):
    episode = random_episode(1)
    text = json.dumps(json.loads(gzip.decompress(save_episode(episode, tmp_path).read_bytes())), indent=1)
    (tmp_path / "edited.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert hg.load_episodes(tmp_path / "edited.json") == [episode]


def test_unpacked_files_in_a_folder_count_once(tmp_path):
    episodes = [random_episode(seed) for seed in (1, 2)]
    paths = [save_episode(episode, tmp_path) for episode in episodes]
    for path in paths:
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    paths[0].unlink()
    assert hg.load_episodes(tmp_path) == episodes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-30], "Cannot read the episode"),
        (lambda data: b"", "Cannot read the episode"),
        (lambda data: b"[" * 10**6, "Cannot read the episode"),
        (lambda data: gzip.decompress(data).replace(b'{"a": true, "b": false}', b"null"), "Cannot read"),
        (lambda data: gzip.decompress(data).replace(b'"sampled": [', b'"sampled": [9999999999,'), "Cannot"),
        (lambda data: b"{}", "not a harness-gym episode"),
        (lambda data: gzip.decompress(data).replace(b'"version": 4', b'"version": 5'), "Upgrade harness-gym"),
        (lambda data: gzip.compress(b" " * 2**22), "more than 2 MiB"),
    ],
)
def test_a_bad_file_is_named(change, message, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 2**21)
    path = save_episode(random_episode(1), tmp_path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UsageError, match=message) as error:
        hg.load_episodes(path)
    assert path.name in str(error.value)


@pytest.mark.parametrize("kept", [0, 1, 20, 1000, -4])
def test_a_half_written_file_costs_only_its_episode(kept, tmp_path, caplog):
    whole, cut = (save_episode(random_episode(seed), tmp_path) for seed in (1, 2))
    cut.write_bytes(cut.read_bytes()[:kept])
    assert hg.load_episodes(tmp_path) == hg.load_episodes(whole)
    assert cut.name in caplog.text


@pytest.mark.parametrize("content", ["{}", "[]", '{"format": "harness-gym/episode", "version": "1"}'])
def test_so_does_a_file_with_a_wrong_header(content, tmp_path, caplog):
    save_episode(random_episode(1), tmp_path)
    (tmp_path / "x.episode.json").write_text(content)
    assert len(hg.load_episodes(tmp_path)) == 1
    assert "x.episode.json" in caplog.text


def test_a_missing_folder_is_an_error(tmp_path):
    with pytest.raises(UsageError, match="no file or folder"):
        hg.load_episodes(tmp_path / "none")
