import re
from itertools import permutations

from harness_gym.benchmarks.seeded import Draw, vocabulary
from harness_gym.tasks.registry import SPLITS


def test_the_splits_partition_a_large_vocabulary():
    words = [word for split in SPLITS for word in vocabulary(split)]
    assert len(set(words)) == len(words) >= 1200
    assert all(re.fullmatch("[a-z]{3,7}", word) for word in words)
    assert all(len(vocabulary(split)) >= 180 for split in SPLITS)


def test_no_word_contains_another():
    words = [word for split in SPLITS for word in vocabulary(split)]
    assert [(part, whole) for part, whole in permutations(words, 2) if part in whole] == []


def test_a_draw_gives_each_word_once():
    words = vocabulary("test")
    assert sorted(Draw("test", "seed").words(len(words))) == sorted(words)


def test_integers_include_both_ends():
    draw = Draw("test", "seed")
    assert {draw.integer(2, 4) for _ in range(100)} == {2, 3, 4}


def test_the_seed_decides():
    first, again, other = (Draw("train", seed).shuffled(range(20)) for seed in "aab")
    assert first == again != other
    assert sorted(first) == list(range(20))
