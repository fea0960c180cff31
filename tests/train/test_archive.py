import itertools
from collections import Counter
from dataclasses import replace

import pytest

import harness_gym as hg
from harness_gym.errors import UsageError
from harness_gym.train.archive import Archive
from tests.episodes.test_files import random_episode
from tests.policy import tiny
from tests.support import task

SHORT, LONG = random_episode(0, steps=1), random_episode(0, steps=12)


def batch(tasks=8, samples=4):
    """The successes are much larger than the failures."""
    return [
        replace(LONG if n % 2 else SHORT, task_id=f"t{n}", sample=i, verdict=hg.Verdict(bool(n % 2), 0.0))
        for n in range(tasks)
        for i in range(samples)
    ]


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.gz"))


def kept(folder):
    return Counter((e.training.batch, e.training.purpose) for e in hg.load_episodes(folder))


def test_past_the_budget_every_batch_keeps_a_fair_sample_of_whole_groups(tmp_path):
    for number in range(1, 41):
        if number in (1, 25):  # As after a resume.
            archive = Archive(tmp_path, "GRPO", 3)
        archive.keep(number, batch(), {})
        assert size(tmp_path) <= 3e6
    assert size(tmp_path) > 2.8e6
    episodes, counts = hg.load_episodes(tmp_path), kept(tmp_path).values()
    assert len(counts) == 40
    assert 4 <= min(counts) >= max(counts) - 4 < 16
    groups = Counter((episode.training.batch, episode.task_id) for episode in episodes)
    assert set(groups.values()) == {4}
    assert sum(episode.verdict.success for episode in episodes) / len(episodes) == pytest.approx(0.5, abs=0.1)
    assert {episode.training.played for episode in episodes} == {32}


def test_a_batchs_last_group_keeps_its_first_episodes(tmp_path):
    Archive(tmp_path, "GRPO", 0.02).keep(1, [replace(SHORT, sample=i) for i in range(12)], {})
    samples = [episode.sample for episode in hg.load_episodes(tmp_path)]
    assert samples == [*range(len(samples))]
    assert 2 < len(samples) < 12


def test_a_budget_for_less_than_an_episode_of_each_batch_thins_the_batches_evenly(tmp_path):
    archive = Archive(tmp_path, "PPO", 0.02)
    for number in range(1, 33):
        archive.keep(number, [SHORT], {})
    assert size(tmp_path) <= 2e4
    assert {8, 16, 24, 32} <= {number for number, _ in kept(tmp_path)}
    assert len(list(tmp_path.glob("episodes/*"))) == len(kept(tmp_path))


def test_a_batch_that_is_played_again_replaces_only_ours_from_there_on(tmp_path):
    archive = Archive(tmp_path, "PPO", 10)
    for number, purpose in itertools.product([1, 2, 3], ["update", "validation"]):
        archive.keep(number, batch(2, 2), {}, purpose)
    (note := tmp_path / "episodes/batch-0003/note.txt").write_text("Mine.")
    Archive(tmp_path, "PPO", 10).keep(2, batch(1, 1), {})
    assert kept(tmp_path) == {(1, "update"): 4, (1, "validation"): 4, (2, "update"): 1}
    assert note.exists()


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "episodes").write_text("")
    with pytest.raises(UsageError, match="Cannot keep episodes in"):
        Archive(tmp_path, "PPO", 10).keep(1, batch(1, 1), {})


@pytest.fixture
def policy(tmp_path):
    return tiny.load(tiny.make_model(tmp_path / "model"))


def in_turn(*rewards, **fields):
    results = itertools.cycle(rewards)
    return task(verify=lambda _: next(results), metadata={"level": 3}, **fields)


def test_grpo_keeps_what_it_played_with_the_advantages_that_the_loss_got(make, policy, tmp_path):
    seen, played = [], []

    def loss(inputs):
        seen.append(
            {e.sample: inputs.advantages[inputs.episode == i][0] for i, e in enumerate(inputs.episodes)}
        )
        return -(inputs.logprobs * inputs.advantages).mean()

    hg.train.GRPO(
        policy,
        make(tasks=in_turn(True, False, False, False)),
        out=tmp_path / "run",
        validation=task(id="held-out"),
        callbacks=[lambda _, episodes: played.append(episodes)],
        batch_size=4,
        group_size=4,
        loss=loss,
    ).learn(8)
    assert kept(tmp_path / "run") == {
        (0, "validation"): 1,
        (1, "update"): 4,
        (2, "update"): 4,
        (2, "validation"): 1,
    }
    last = hg.load_episodes(tmp_path / "run/episodes/batch-0002")
    assert [replace(episode, training=None) for episode in last] == played[1]
    assert {e.sample: e.advantage for e in last} == pytest.approx({i: a.item() for i, a in seen[-1].items()})
    assert max(e.advantage for e in last) == pytest.approx(3**0.5)
    assert {(e.training.stage, e.origin.policy_version, e.metadata["level"]) for e in last} == {
        ("GRPO", policy.version - 1, 3)
    }


def test_a_group_that_a_refill_replaced_is_kept_without_an_advantage(make, policy, tmp_path):
    env = make(tasks=in_turn(False, False, True, False))
    hg.train.GRPO(policy, env, out=tmp_path / "run", batch_size=2, group_size=2, max_refills=1).learn(2)
    advantages = [episode.advantage for episode in hg.load_episodes(tmp_path / "run")]
    assert advantages == [None, None, pytest.approx(1), pytest.approx(-1)]


def test_ppo_keeps_the_batch_whose_update_failed_and_nothing_if_told_so(make, policy, tmp_path):
    env = make(tasks=in_turn(True, False))
    hg.train.PPO(policy, env, out=tmp_path / "none", batch_size=2, episodes_mb=0).learn(2)
    assert not (tmp_path / "none/episodes").exists()
    broken = hg.train.PPO(
        policy, env, out=tmp_path / "run", batch_size=2, loss=lambda i: i.logprobs.sum() / 0
    )
    with pytest.raises(hg.HarnessGymError, match="not finite"):
        broken.learn(2)
    assert [(e.reward, e.advantage > 0) for e in hg.load_episodes(tmp_path / "run")] == [
        (1, True),
        (0, False),
    ]


def test_a_recorder_reads_the_policy_and_its_version_from_the_replies(make, policy, tmp_path):
    start = policy.version
    env = hg.wrappers.RecordEpisodes(make(tasks=in_turn(True, False)), tmp_path / "recorded")
    hg.train.GRPO(policy, env, batch_size=2, group_size=2).learn(4)
    origins = [episode.origin for episode in hg.load_episodes(tmp_path / "recorded")]
    assert [(each.policy, each.policy_version) for each in origins] == [
        (policy.name, v) for v in (start, start, start + 1, start + 1)
    ]
