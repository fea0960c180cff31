"""Episodes that were under way go on."""

import signal

import pytest

import harness_gym as hg
from tests.episodes.scripted import picture
from tests.support import python, task

EVALUATION = """
    import os, signal, sys
    import harness_gym as hg

    def policy(observation):
        step = sum(message["role"] == "assistant" for message in observation["messages"])
        print(step, flush=True)
        if step + 1 == int(os.environ["KILLED_AT"]):
            os.kill(os.getpid(), signal.SIGKILL)
        name, key = {"ReAct-v0": ("bash", "command"), "Codex-v0": ("exec_command", "cmd")}[sys.argv[1]]
        return hg.call(name, **{key: f"echo {step} >> log; wc -l log"}) if step < 49 else "Done."

    each_once = [*map(str, range(49))]
    task = hg.Task(id="count", instruction="Count.", verify=lambda e: e.read_text("log").split() == each_once)
    hg.evaluate(policy, sys.argv[1], task, out=sys.argv[2])
"""


@pytest.mark.parametrize("harness", ["ReAct-v0", "Codex-v0"])
def test_an_evaluation_killed_at_step_40_of_50_asks_only_for_the_rest(harness, make, tmp_path):
    make(harness)
    asked = []
    for killed_at in 20, 40, 0:
        process = python(EVALUATION, harness, tmp_path, env={"KILLED_AT": str(killed_at)})
        output, errors = process.communicate()
        assert process.returncode == (-signal.SIGKILL if killed_at else 0), errors
        asked.append([*map(int, output.split())])
    assert asked == [[*range(20)], [*range(19, 40)], [*range(39, 50)]]
    [episode] = hg.load_episodes(tmp_path)
    assert (episode.verdict.success, len(episode.calls), episode.retries) == (True, 50, 0)
    assert not list(tmp_path.rglob("*.jsonl"))


class Policy:
    name = "policy"

    def __init__(self, command):
        self.command = command

    def __call__(self, observation):
        step = sum(message["role"] == "assistant" for message in observation["messages"])
        if step == STATE.stops_at:
            raise KeyboardInterrupt
        STATE.asked.append(step)
        tokens = hg.Tokens(*([len(str(observation)), step], [step], [-0.5]))
        return hg.Reply(hg.call("bash", command=self.command), tokens=tokens) if step < 3 else "Done."


class STATE:
    __module__ = "builtins"  # So that the digests do not follow it.
    stops_at, asked = None, None


def interrupted_and_resumed(env, policy, out, between=lambda: None, /, **changes):
    STATE.stops_at, STATE.asked = 2, []
    with pytest.raises(KeyboardInterrupt):
        hg.rollout(env, policy, out=out)
    STATE.stops_at, STATE.asked = None, []
    between()
    [episode] = hg.rollout(**{"env_or_pool": env, "policy": policy, "out": out} | changes)
    assert (episode.valid, len(episode.calls), episode.retries) == (True, 4, 0)
    assert hg.load_episodes(out) == [episode]
    return episode, STATE.asked


def test_the_record_keeps_what_the_model_saw_and_the_wrappers_rewards(make, tmp_path):
    env = hg.wrappers.StepPenalty(make(), cost=0.125)
    episode, asked = interrupted_and_resumed(env, Policy("date +%FT%T.%N"), tmp_path)
    assert asked == [2, 3]
    assert [call.reply.tokens.sampled[0] for call in episode.calls[:3]] == [0, 1, 2]
    first, again = (call.observation["messages"][3]["content"] for call in episode.calls[1:3])
    assert first != again
    assert [call.reward for call in episode.calls] == [
        call.reward for call in hg.rollout(env, Policy("true"))[0].calls
    ]


def test_a_replay_that_differs_starts_afresh(make, tmp_path, caplog):
    assert interrupted_and_resumed(make(), Policy("cat /proc/sys/kernel/random/uuid"), tmp_path)[1] == [
        0,
        1,
        2,
        3,
    ]
    assert "starts afresh" in caplog.text


def test_so_does_one_that_shows_another_picture(make, tmp_path):
    class Shown(hg.wrappers.StepPenalty):
        def reset(self, **arguments):
            observation, info = super().reset(**arguments)
            observation["messages"].append(
                {"role": "user", "content": [picture("red" if STATE.stops_at else "blue", (8, 8))]}
            )
            return observation, info

    assert interrupted_and_resumed(Shown(make()), Policy("true"), tmp_path)[1] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "change",
    [
        {"policy": Policy("false")},
        {"seed": 1},
        {"tasks": task(instruction="Another.")},
        {"tasks": task(verify=bool)},
    ],
)
def test_the_replies_of_another_run_are_not_used(change, make, tmp_path):
    assert interrupted_and_resumed(make(), Policy("true"), tmp_path, **change)[1] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("damage", "asked"),
    [
        (lambda data: data[:-9], [1, 2, 3]),
        (lambda data: data + b"\0" * 99, [2, 3]),
        (lambda data: b"", [0, 1, 2, 3]),
        (lambda data: data.replace(b'"role"', b'"roll"'), [0, 1, 2, 3]),
    ],
)
def test_damaged_replies_cost_only_themselves(damage, asked, make, tmp_path):
    def between():
        [path] = tmp_path.glob(".*.replies.jsonl")
        path.write_bytes(damage(path.read_bytes()))

    assert interrupted_and_resumed(make(), Policy("true"), tmp_path, between)[1] == asked
