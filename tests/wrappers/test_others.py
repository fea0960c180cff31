import gymnasium as gym
import pytest

import harness_gym as hg
from harness_gym.errors import UsageError
from harness_gym.wrappers import FlakyTools, ParseToolCalls, RecordEpisodes, StepPenalty
from tests.support import play, shell, task

COPY = "cp name.txt hello.txt"


@pytest.mark.parametrize(
    ("syntax", "call"),
    [
        ("hermes", f'{{"name": "bash", "arguments": {{"command": "{COPY}"}}}}'),
        ("qwen_xml", f"<function=bash>\n<parameter=command>\n{COPY}\n</parameter>\n</function>"),
    ],
)
def test_raw_text_becomes_a_tool_call(make, syntax, call):
    env = ParseToolCalls(make(), syntax)
    env.reset()
    observation, *_ = env.step(f"<think>Easy.</think><tool_call>\n{call}\n</tool_call>")
    assert observation["messages"][-2]["reasoning_content"] == "Easy."
    assert env.step("<tool_call>broken")[1:3] == (1.0, True)
    assert play(env, COPY)[1][1] == 1.0


def test_an_unknown_syntax_is_explained(make):
    with pytest.raises(UsageError, match="Did you mean 'hermes'"):
        ParseToolCalls(make(), "Hermes")


def test_recorded_episodes_equal_those_of_a_rollout(make, tmp_path):
    record = lambda env: RecordEpisodes(StepPenalty(env), tmp_path, policy="solution")  # noqa: E731
    played = hg.rollout(make(num_envs=4, env_wrappers=[record]), "solution", samples=8)
    recorded = hg.load_episodes(tmp_path)
    assert [episode.sample for episode in recorded] == list(range(8))
    assert {e.origin == played[0].origin and e.reward == 0.98 for e in recorded} == {True}
    assert {str(e.calls) for e in recorded} == {str(e.calls) for e in played}


@pytest.mark.parametrize("inside", [True, False])
def test_a_truncated_episode_is_recorded_once_and_an_abandoned_one_not(make, tmp_path, inside):
    env = RecordEpisodes(make(max_episode_steps=1 if inside else None), tmp_path)
    env = env if inside else gym.wrappers.TimeLimit(env, 1)
    env.reset()
    [played] = hg.rollout(env, lambda _: shell(env, COPY))
    [recorded] = hg.load_episodes(tmp_path)
    assert [(e.outcome, e.reward, len(e.calls)) for e in (played, recorded)] == [("step_limit", 1, 1)] * 2


def add(state):
    state.append(1)


def failures(env, seed):
    env.reset(seed=seed, options={"task": task(state=list, tools=[add])})
    results = [env.step(hg.call("add"))[0]["messages"][-1]["content"] for _ in range(40)]
    assert len(env.unwrapped.end.state) == results.count("Done.")
    return "".join("x" if result.startswith("Error") else "." for result in results)


def test_failures_are_seeded_and_leave_the_state_alone(make):
    env = FlakyTools(make(), 0.5)
    assert failures(env, 1) == failures(env, 1) != failures(env, 2)
    assert failures(FlakyTools(make(), 1), 0).startswith("xx.xx.")
    assert "x" not in failures(FlakyTools(make(), 1, tools=["other"]), 0)
