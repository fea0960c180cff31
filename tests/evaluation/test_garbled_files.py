import copy
import gzip
import json
import random

import pytest

import harness_gym as hg
from harness_gym.episodes import save_episode
from tests.episodes.scripted import bash, episode

JUNK = [None, "", "x", -1, 1, 0.5, True, [], [None], {}, {"type": "text"}, float("nan")]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key]) if key != "parameters" else ()


@pytest.mark.parametrize("save", [save_episode, hg.save_atif])
def test_a_wrong_value_anywhere_is_read_or_refused_but_never_crashes(save, tmp_path, rounds=60):
    path = save(episode(bash("cp a b", [{"type": "text", "text": "[exit code 1]"}]), score=0), tmp_path)
    whole = json.loads(gzip.decompress(path.read_bytes()) if save is save_episode else path.read_bytes())
    rng, refused = random.Random(0), 0
    for _ in range(rounds):
        record = copy.deepcopy(whole)
        holder, key = rng.choice(list(places(record)))
        holder[key] = rng.choice(JUNK)
        if rng.random() < 0.2:
            del holder[key]
        path.write_text(json.dumps(record))
        try:
            [loaded] = hg.load_episodes(path)
        except hg.HarnessGymError as error:
            assert path.name in str(error)
            refused += 1
        else:
            report = hg.Report([loaded])
            assert loaded._repr_html_() and str(report) and report.scores.to_csv() and report._repr_html_()
            assert report.save(tmp_path / "report.html")
    assert 0 < refused < rounds
