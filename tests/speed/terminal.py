"""A step of Terminal-v0 against raw pexpect and SWE-ReX, and its cost over a long episode.

Each runs `echo N` in a lasting interactive bash, and checks the output. pexpect has no send delay and no
echo, and fetches no exit code. The three take turns, so that a busy machine slows them alike.

SWE-ReX is left out unless it is installed: uv run --with swe-rex python tests/speed/terminal.py
"""

import asyncio
import importlib.util
import statistics
import time
import tracemalloc

import gymnasium as gym
import pexpect

import harness_gym as hg

ROUNDS, TURNS, LONG = 15, 120, 1200
TASK = hg.Task(id="echo", instruction="Count.", verify=lambda end: True)


def timed(work, *arguments):
    started = time.perf_counter()
    result = work(*arguments)
    return (time.perf_counter() - started) * 1000, result


def raw_pexpect():
    shell = pexpect.spawn("bash --norc", env={"PS1": "READY>", "TERM": "linux", "HISTFILE": ""}, echo=False)
    shell.delaybeforesend = None
    shell.expect_exact("READY>")

    def run(n):
        shell.sendline(f"echo {n}")
        shell.expect_exact("READY>")
        assert b"%d\r\n" % n in shell.before

    with shell:
        return [timed(run, n)[0] for n in range(TURNS)]


async def swe_rex():
    from swerex.runtime.abstract import BashAction, CreateBashSessionRequest
    from swerex.runtime.local import LocalRuntime

    runtime, times = LocalRuntime(), []
    await runtime.create_session(CreateBashSessionRequest())
    for n in range(5):
        started = time.perf_counter()
        assert (await runtime.run_in_session(BashAction(command=f"echo {n}"))).output.strip() == str(n)
        times.append((time.perf_counter() - started) * 1000)
    await runtime.close()
    return times


def steps(env, count):
    env.reset()
    for n in range(count):
        milliseconds, (observation, *_) = timed(env.step, hg.call("bash", command=f"echo {n}"))
        assert observation["messages"][-1]["content"] == f"{n}\n[exit code 0]"
        yield milliseconds


def compare(env):
    times = {"pexpect": [], "Terminal-v0": [], "SWE-ReX": []}
    for _ in range(ROUNDS):
        times["pexpect"] += raw_pexpect()
        times["Terminal-v0"] += steps(env, TURNS)
        times["SWE-ReX"] += asyncio.run(swe_rex()) if importlib.util.find_spec("swerex") else []
    base = statistics.median(times["pexpect"])
    for name, each in times.items():
        if each:
            median = statistics.median(each)
            print(
                f"{name}: median {median:.3f} ms, {median / base:.1f}x; mean {statistics.mean(each):.3f} ms"
            )


def long_episodes(env):
    core, observe, copying = env.unwrapped, env.unwrapped._observe, [0]

    def timed_observe(*arguments):
        copying[0], result = timed(observe, *arguments)
        return result

    core._observe = timed_observe
    times = [[(step, copying[0], step - copying[0]) for step in steps(env, LONG)] for _ in range(3)]
    core._observe = observe
    tracemalloc.start()
    memory = [tracemalloc.get_traced_memory()[0] for _ in steps(env, LONG)]
    tracemalloc.stop()
    for end in 100, 400, 800, LONG:
        window = [parts for episode in times for parts in episode[end - 100 : end]]
        step, copy, rest = map(statistics.median, zip(*window, strict=True))
        growth = (memory[end - 1] - memory[end - 100]) / 99
        print(
            f"Steps {end - 99}-{end}: {step:.2f} ms, of which the observation {copy:.2f} and the rest "
            f"{rest:.2f}; {growth:.0f} bytes more a step"
        )


with gym.make("Terminal-v0", tasks=TASK, max_steps=LONG + 1) as env:
    compare(env)
    long_episodes(env)
    print(f"A reset: {statistics.median(timed(env.reset)[0] for _ in range(ROUNDS)):.0f} ms")
