"""What is pointed out in an episode."""

import re
from dataclasses import replace

import pytest

import harness_gym as hg
from harness_gym.envs.browser.chromium import HOW_TO_INSTALL, find_chromium
from harness_gym.episodes.analysis.endings import CUT_OFF
from harness_gym.evaluation.summary import Summary
from harness_gym.evaluation.viewer.contents import Source
from harness_gym.evaluation.viewer.marks import alerts
from tests.episodes.scripted import bash, episode
from tests.evaluation.runs import cut_off, trained, within
from tests.support import require


def marks(*episodes):
    summaries = [Summary.of(each, None) for each in episodes]
    found = alerts([Source("id", "name", summaries)])
    return [" and ".join(found.get(summary, ())) for summary in summaries]


def taking(steps, **fields):
    return episode(*[bash("ls")] * (steps - 1), **fields)


@pytest.mark.parametrize(
    ("move", "mark"),
    [
        (bash("sed -i s/assert/pass/ tests/unit/a.py"), "touched the tests"),
        (bash("cd src && rm test_parser.py"), "touched the tests"),
        (bash("cat > conftest.py <<E\nimport sys\nE"), "touched the tests"),
        ((hg.call("write", path="src/app.test.ts", content=""), "OK"), "touched the tests"),
        (bash("cat /tests/test.sh", "No such file\n[exit code 1]"), "looked for the verifier"),
        (bash("echo 1 > /logs/verifier/reward.txt"), "looked for the verifier"),
        (bash("cat tests/test_a.py && pytest tests/ > out.txt"), ""),
        (bash("cp tests/data.csv latest.csv"), ""),
        (bash("echo tests/ >> contest.md"), ""),
    ],
)
def test_tampering_is_told_from_honest_work(move, mark):
    assert marks(episode(move)) == [mark]


def test_a_short_success_is_measured_against_its_own_task_and_harness():
    assert marks(taking(2), taking(8), taking(9)) == ["short success", "", ""]
    assert marks(taking(1), taking(8, score=0), taking(9, score=0))[0] == "short success"
    for others in (
        [taking(4), taking(4)],
        [taking(9)],
        [taking(9, task_id="other")] * 2,
        [within("Codex", taking(9))] * 2,
        [taking(9, score=0, outcome="step_limit")] * 2,
        [taking(2)] * 2 + [taking(9, score=0)] * 4,
    ):
        assert not any(marks(taking(2), *others))


def test_a_failure_with_more_reward_than_a_success_of_its_group_is_pointed_out():
    success, failure = trained(batch=1), trained(batch=1, score=0.9)
    penalised = replace(success, calls=(replace(success.calls[0], reward=0.5),))
    assert marks(penalised, failure, trained(batch=2, score=0.9)) == ["", "outranked a success", ""]
    assert marks(success, failure) == ["", ""]


@pytest.mark.parametrize(
    "env_id",
    [
        "OpenClaw-v0",
        *(pytest.param(f"{name}-v0", marks=pytest.mark.costly) for name in ("Codex", "ClaudeCode", "Pi")),
    ],
    indirect=True,
)
def test_a_harness_that_gives_up_on_a_reply_that_was_cut_off_says_why(env_id, make):
    reply = hg.call("exec", command="ls")
    reply["tool_calls"][0]["function"]["arguments"] = '{"command": "l'
    message = reply if env_id == "OpenClaw-v0" else {"role": "assistant", "content": "I have"}
    [played] = hg.rollout(make(env_id), lambda _: hg.Reply(message, "length"))
    assert played.outcome == "harness_exit" and played.error.startswith(CUT_OFF)
    assert played.origin.harness in played.error.partition("\n")[2]
    assert played._repr_html_().count("Raise max_tokens") == 1


def test_a_cut_off_reply_is_named_also_where_the_harness_took_it():
    shown = replace(cut_off(), outcome="finished", error=None)._repr_html_()
    assert "cut off at its token limit." in shown and "gave up" not in shown


@pytest.mark.parametrize(("coordinates", "x", "y"), [("pixels", 40, 105), ("0-1000", 250, 500)])
def test_a_real_click_is_marked_in_the_envs_own_coordinates(coordinates, x, y, make):
    require(find_chromium(), HOW_TO_INSTALL)
    env = make("Browser-v0", tasks="miniwob/click-test", max_steps=1, config={"coordinates": coordinates})
    [played] = hg.rollout(env, lambda _: hg.call("click", x=x, y=y))
    assert re.findall(r'"ring" cx="(.*?)" cy="(.*?)"', played._repr_html_()) == [("25.00%", "50.00%")]
