import itertools
import json
import random
import re
import secrets
from functools import partial

import gymnasium as gym
import pytest

import harness_gym as hg
from harness_gym.errors import UsageError
from harness_gym.messages import text_of
from harness_gym.rollouts import player
from harness_gym.tasks.replay import Move, Replay, results_in
from tests.support import descendants, eventually, named, shell, started_since, task

MISTAKE = "ls -l; date; mv name.txt lost.txt"


def scripted(env, *steps):
    """Commands or actions, by the count of replies in the conversation. Then it answers."""

    def policy(observation):
        step = [*steps, None][min(sum(m["role"] == "assistant" for m in observation["messages"]), len(steps))]
        return shell(env, step) if isinstance(step, str) else step or "Done."

    return policy


def record(env, *steps, **arguments):
    [episode] = hg.rollout(env, scripted(env, *steps), **arguments)
    return episode


def reasons(env, episodes, **arguments):
    skipped = []
    found = hg.from_failures(env, episodes, on_skip=lambda _, reason: skipped.append(reason), **arguments)
    return found, skipped


@pytest.mark.parametrize("harness", ["ReAct-v0", "Terminal-v0", "OpenClaw-v0", "Codex-v0"])
def test_a_stored_failure_becomes_a_task_that_starts_after_the_mistake(harness, make, request, tmp_path):
    if harness == "OpenClaw-v0":
        request.getfixturevalue("warm_gateway")
    env = make(harness)
    record(env, MISTAKE, out=tmp_path)
    [recovery] = hg.from_failures(env, hg.load_episodes(tmp_path))
    assert recovery.metadata["forked_from"] == {"task_id": "greet", "sample": 0, "step": 1}
    assert recovery.solution is None  # It copies a file that is gone.

    episode = record(env, None, "cp lost.txt hello.txt", tasks=recovery)
    assert episode.verdict.success
    assert len(episode.calls) == 2
    assert "lost.txt" in str(episode.calls[0].observation["messages"])


def test_a_fork_has_the_shell_and_the_steps_of_that_moment(make):
    commands = [hg.call("bash", command=command) for command in ("mkdir d; cd d; X=7", "X=8")]
    episode = record(make("Terminal-v0", max_steps=4), *commands)
    with hg.fork(episode, 1, tasks=task()) as env:
        for _ in range(2):
            observation, _ = env.reset()
            assert observation == episode.calls[1].observation
            steps = [env.step(shell(env, "echo $X $PWD; X=9")) for _ in range(3)]
            assert text_of(steps[0][0]["messages"][-1]).startswith("7 /workspace/d")
            assert [step[-1].get("outcome") for step in steps] == [None, None, "step_limit"]


def test_a_fork_finds_a_bundled_task_and_makes_a_pool(make):
    [episode] = hg.rollout(make(tasks=hg.load_tasks("files/copy:test")[3]), "solution")
    with hg.fork(episode, -1, num_envs=2) as pool:
        branches = hg.rollout(pool, lambda _: "Done.", samples=3)
    assert [(len(branch.calls), branch.reward) for branch in branches] == [(1, 1.0)] * 3


def test_a_fork_of_a_fork_replays_both(make):
    env = make()
    [first] = hg.from_failures(env, [record(env, "echo a > log")])
    [second] = hg.from_failures(env, [record(env, None, "echo b >> log", tasks=first)], tasks=first)
    env.reset(options={"task": second})
    assert env.unwrapped.end.read_text("log") == "a\nb\n"
    assert record(env, tasks=second).origin.task_hash != record(env, tasks=first).origin.task_hash
    assert hg.rollout(env, "solution", tasks=second)[0].verdict.success


def test_a_state_that_is_not_reached_is_noticed(make, monkeypatch):
    monkeypatch.setattr(player, "PAUSES", [0])
    env = make()
    episode = record(env, "echo id=$(cat /proc/sys/kernel/random/uuid)")
    assert reasons(env, [episode]) == ([], ["the replay differs"])
    assert len(hg.from_failures(env, [episode], ignore=r"id=\S+")) == 1
    with hg.fork(episode, 1, tasks=task()) as forked:
        with pytest.raises(hg.InfraError, match="after reply 0 a tool gave 'id="):
            forked.reset()
        with pytest.raises(gym.error.ResetNeeded):
            forked.step("Done.")
        assert not record(forked, retries=0).valid


def test_a_difference_that_no_tool_shows_is_found_by_the_verdict(make):
    states = iter([True, False])
    hidden = task(state=lambda: [next(states)], verify=lambda end: {"hidden": end.state[0], "done": False})
    env = make(tasks=hidden)
    assert reasons(env, [record(env, "true")]) == ([], ["the verdict differs"])


def test_which_failures_give_a_task(make):
    env = make()
    spoiled = record(env, "cp name.txt hello.txt", "false", "rm hello.txt")
    episodes = [record(env), record(env, "cp name.txt hello.txt"), spoiled, spoiled]
    found, skipped = reasons(env, episodes)
    assert (len(found), skipped) == (1, ["no step to start at", "the same start as another"])
    assert reasons(env, [spoiled], at="first_error") == ([], ["solved already"])
    stumbled = record(env, "true", "cat nothing", "true")
    for at, step in ("first_error", 2), ("end", 3), (lambda _: 1, 1):
        assert hg.from_failures(env, [stumbled], at=at)[0].metadata["forked_from"]["step"] == step


def test_the_state_of_tools_is_replayed_without_faults_or_records(make, tmp_path):
    class Tally:
        count = 0

        def add(self) -> int:
            """Add one."""
            self.count += 1
            return self.count

    counting = task(state=Tally, tools=[Tally.add], verify=lambda end: end.state.count == 3, solution=None)
    env = make(tasks=counting)
    episode = record(env, hg.call("add"), hg.call("add"))
    flaky = hg.wrappers.RecordEpisodes(hg.wrappers.FlakyTools(env, 1, max_in_a_row=1), tmp_path)
    [recovery] = hg.from_failures(flaky, [episode])
    assert not list(tmp_path.iterdir())
    flaky.reset(options={"task": recovery})
    results = [text_of(flaky.step(hg.call("add"))[0]["messages"][-1]) for _ in range(2)]
    assert "unavailable" in results[0]
    assert results[1] == "3"


def test_calls_that_a_wrapper_found_in_text_are_replayed(make):
    env = hg.wrappers.ParseToolCalls(make())
    text = '<tool_call>{"name": "bash", "arguments": {"command": "touch x"}}</tool_call>'
    [recovery] = hg.from_failures(env, [record(env, {"content": text})])
    env.reset(options={"task": recovery})
    assert env.unwrapped.end.exists("x")


def test_a_mixed_pool_gives_each_task_to_its_harness(make):
    envs = [make("ReAct-v0"), make("Terminal-v0")]
    episodes = [record(env, "touch x") for env in envs]
    with hg.Pool([lambda env=env: env for env in envs]) as pool:
        recoveries = hg.from_failures(pool, episodes)
        played = hg.rollout(pool, "solution", tasks=recoveries, samples=2)
        assert [(e.origin.harness, e.reward) for e in played] == [("ReAct", 1)] * 2 + [("Terminal", 1)] * 2
        with pytest.raises(UsageError, match="replays an episode of Terminal"):
            envs[0].reset(options={"task": recoveries[1]})
        with pytest.raises(UsageError, match="needs an env of Terminal"):
            hg.from_failures(envs[0], episodes)


def test_mistakes_in_use_are_named(make):
    env = make(config={"command_timeout": 5})
    episode = record(env, "true")
    for arguments, message in [
        ({"tasks": None}, "tasks="),
        ({"tasks": task(instruction="Another.")}, "as it is now"),
        ({"step": 2}, "one of the 2 calls"),
        ({"ignore": "("}, "regular expression"),
        ({"episode": "runs/base"}, "load_episodes"),
        ({}, "config="),
    ]:
        with pytest.raises(UsageError, match=message):
            hg.fork(**{"episode": episode, "step": 1, "tasks": task()} | arguments)
    with pytest.raises(UsageError, match="first_error"):
        hg.from_failures(env, [episode], at="first-error")


@pytest.mark.parametrize("arguments", [{}, {"num_envs": 2}])
def test_a_fork_that_is_refused_closes_what_it_made(make, monkeypatch, arguments):
    env, closed = make(config={"command_timeout": 5}), []
    episode = record(env, "true")
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="config="):
        patch.setattr(type(env.unwrapped), "close", lambda self: closed.append(self))
        hg.fork(episode, 1, tasks=task(), **arguments)
    assert len(closed) == arguments.get("num_envs", 1)


@pytest.mark.parametrize("num_envs", [1, 2])
def test_replays_that_break_off_leave_nothing_running_and_the_pool_open(make, monkeypatch, num_envs):
    before, pool = descendants(), make(num_envs=num_envs)
    episodes = [record(pool.envs[0], f"sleep {seconds} > /dev/null &") for seconds in (1000, 2000)]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(type(pool.envs[0].unwrapped), "finish", lambda self: 1 / 0)
        hg.from_failures(pool, episodes)
    eventually(lambda: not named("sleep", started_since(before)))
    assert len(hg.from_failures(pool, episodes)) == 2


def test_times_may_differ_and_other_numbers_may_not():
    draw, replay = random.Random(0), Replay(None, keeps_order=True)

    def result(size):
        day, hour, minute = (draw.randint(1, 23) for _ in range(3))
        return (
            f"Chunk ID: {secrets.token_hex(3)}\nWall time: {draw.random():.4f} seconds\n"
            f"-rw-r--r-- 1 root root {size} Dec {day:2} {hour:02}:{minute:02} a\n"
            f"2026-01-{day:02}T{hour:02}:{minute:02}:00.{day} 1 passed in {draw.random():.2f}s"
        )

    for size in range(100):
        move = Move(hg.Reply(hg.call("bash")), "main", [result(size)])
        for other in size, size + 1:
            observation = {"messages": [{"role": "tool", "content": result(other)}]}
            assert bool(replay.difference(move, "main", observation)) == (other != size)


def follows(*moves, keeps_order=True):
    """Each move is a command, its recorded result and its new one. Returns the commands that were sent."""
    replay, sent = Replay(None, keeps_order), []
    for command, then, now in moves:
        move = Move(hg.Reply(hg.call("bash", command=command)), "main", [then])
        sent.append(json.loads(replay.renamed(move.reply).message["tool_calls"][0]["function"]["arguments"]))
        if replay.difference(move, "main", {"messages": [{"role": "tool", "content": now}]}):
            return None
    return [each["command"] for each in sent]


OLD, NEW = "a492ab8" + "c" * 33, "01816d8" + "e" * 33
COMMITTED = "make release", "[main a492ab8] Fix", "[main 01816d8] Fix"
STARTED = "./server & echo $!", "94", "101"


def test_new_names_take_the_place_of_the_recorded_ones():
    sent = follows(
        COMMITTED,
        ("git rev-parse HEAD", OLD, NEW),
        (f"echo {OLD} a492ab8c > id; cat id", f"{OLD} a492ab8c", f"{NEW} 01816d8e"),
        STARTED,
        ("seq 94 | tail -1", "94", "94"),
        ("kill 94; kill 94", "kill: (94) - No such process", "kill: (101) - No such process"),
        ("mktemp", "/tmp/tmp.AbCdEf", "/tmp/tmp.GhIjKl"),
        ("rm /tmp/tmp.AbCdEf", "", ""),
    )
    assert sent[2] == f"echo {NEW} 01816d8e > id; cat id"
    assert sent[4:6] == ["seq 94 | tail -1", "kill 101; kill 101"]
    assert sent[7] == "rm /tmp/tmp.GhIjKl"


@pytest.mark.parametrize(
    "moves",
    [
        [COMMITTED, ("git log", "a492ab8 Fix", "7654abc Fix")],
        [("git log", "a492ab8 Fix", "a492ab8 Fix"), ("git log", "a492ab8 Fix", "01816d8 Fix")],
        [("git commit", "[main a492ab8] Fix\n 1 file changed", "[main 01816d8] Fix\n 2 file changed")],
        [("git count-objects", "12345678", "12345679")],
        [("sha1sum data", f"{OLD}  data", f"{NEW}  data")],
        [("wc -l < rapid", "94", "101")],
        [("cat data", "cupid: 94", "cupid: 101")],
        [STARTED, ("cat app.pid", "94", "102")],
        [("cat data", "a\nb", "b\na")],
        [("cat data", "a\nb", "a\nb\nb")],
    ],
)
def test_a_real_difference_is_refused(moves):
    assert follows(*moves[:-1]) is not None
    assert follows(*moves) is None


@pytest.mark.parametrize("seed", range(20))
def test_two_streams_may_mix_in_any_way_but_each_keeps_its_order(seed):
    draw = random.Random(seed)

    def mixed():
        streams = iter("abcdef"), iter("uvwxyz")
        return "\n".join(next(streams[i]) for i in draw.sample([0, 1] * 6, 12))

    assert follows(("make", mixed(), mixed()), keeps_order=False)
    assert not follows(("make", text := mixed(), text[::-1]), keeps_order=False)


@pytest.mark.parametrize("harness", ["ReAct-v0", "Codex-v0", "OpenClaw-v0"])
def test_a_policy_that_uses_a_new_commit_and_a_process_is_replayed(harness, make, request):
    if harness == "OpenClaw-v0":
        request.getfixturevalue("warm_gateway")
    commit = "git -c user.name=A -c user.email=a@example.com commit --allow-empty -m One"
    steps = iter(
        [
            lambda _: f"git init -qb main; GIT_COMMITTER_DATE=@$(shuf -n1 -i 1000000000-2000000000) {commit}",
            lambda seen: "git tag good " + re.search(r"commit\) (\w+)", seen)[1],
            lambda _: (
                "seq $(shuf -n1 -i 1-50) | xargs -n1 true; setsid sleep 99 &> /dev/null & echo $!; sleep 1"
            ),
            lambda seen: f"kill {seen.split()[-1]} && python3 -c 'print(set(\"abcdefgh\"))'",
        ]
    )
    env = make(harness, tasks=task(verify=lambda end: end.run("git rev-parse good").returncode == 0))

    def policy(observation):
        step = next(steps, None)
        return shell(env, step("".join(results_in(observation)))) if step else "Done."

    [episode] = hg.rollout(env, policy)
    assert episode.verdict.success
    for arguments in {"env": env}, {"tasks": env.unwrapped.tasks}:
        with hg.fork(episode, -1, **arguments) as forked:
            forked.reset()
            assert forked.step("Done.")[1] == 1


@pytest.mark.costly
@pytest.mark.parametrize("harness", ["ReAct-v0", "Codex-v0", "OpenClaw-v0"])
def test_the_terminal_suites_solutions_replay(harness, make):
    env, refused = make(harness, tasks=hg.load_tasks("terminal:validation")[:14]), []
    for episode in hg.rollout(env, "solution"):
        assert episode.verdict.success
        with hg.fork(episode, -1, env=env) as forked:
            try:
                forked.reset()
                assert forked.step(episode.calls[-1].reply)[1] == 1
            except hg.InfraError as error:
                refused.append(f"{episode.task_id}: {error}")
    print(f"{harness}: {14 - len(refused)} of 14 replay", *refused, sep="\n")
    assert len(refused) <= 1


def test_a_fork_in_a_live_env_has_its_config_its_wrappers_and_their_faults(make):
    def ping() -> str:
        """Answer."""
        return "pong"

    wrappers = [partial(hg.wrappers.FlakyTools, rate=0.5), partial(hg.wrappers.StepPenalty, cost=0.125)]
    pinging = task(tools=[ping], verify=lambda _: True)
    pool = make(tasks=pinging, config={"command_timeout": 5}, max_steps=9, env_wrappers=wrappers, num_envs=2)
    policy = scripted(pool, *[hg.call("ping")] * 20)
    [episode] = hg.rollout(pool, policy, seed=5)
    results = [results_in(call.observation) for call in episode.calls]
    assert len(set(results[1:6])) == 2

    with hg.fork(episode, 5, env=pool) as forked:
        branches = hg.rollout(forked, policy, samples=2)
        with hg.fork(branches[0], 2, env=forked) as further:
            assert results_in(further.reset()[0][0]) == results[7]
    for branch in branches:
        assert [results_in(call.observation) for call in branch.calls] == results[5:]
        assert [call.reward for call in branch.calls] == [call.reward for call in episode.calls[5:]]
        assert branch.metadata["forked_from"]["step"] == 5
    assert hg.rollout(pool, "solution")[0].valid
    with pytest.raises(UsageError, match="same config"):
        hg.fork(episode, 1, env=make(tasks=pinging))
    with pytest.raises(UsageError, match="leave out num_envs"):
        hg.fork(episode, 1, env=pool, num_envs=2)


def test_ppo_trains_on_recovery_tasks_and_not_on_the_replayed_replies(make, tmp_path):
    from tests.policy import tiny

    # A random model solves nothing, and rewards must differ for there to be a gradient.
    rewards = itertools.cycle([False] * 2 + [True, False] * 4)
    original = task(verify=lambda _: next(rewards), solution=None)
    env, policy = make(tasks=original), tiny.load(tiny.make_model(tmp_path))
    pool = make(tasks=hg.from_failures(env, [record(env, MISTAKE)]), num_envs=2)
    before = [weight.clone() for weight in policy.model.trainable().values()]
    [metrics] = hg.train.PPO(policy, pool, batch_size=4).learn(4)
    assert (metrics["invalid"], metrics["success"]) == (0, 0.5)
    assert not any(a.equal(b) for a, b in zip(before, policy.model.trainable().values(), strict=True))
    [episode] = hg.rollout(pool, policy)
    [call] = episode.calls
    assert MISTAKE in policy.model.format.tokenizer.decode(call.reply.tokens.prompt)
