"""The tasks, played in a real sandbox."""

import dataclasses
import re

import gymnasium as gym
import pytest

import harness_gym as hg
from harness_gym.benchmarks.files import FAMILIES, load
from harness_gym.benchmarks.seeded import vocabulary
from harness_gym.messages import text_of

# A family, a pattern in its solution's commands, what replaces it, and the checks that then fail.
VARIATIONS = [
    ("copy", r"cp (\S+) (\S+)", r'printf %s "$(cat \1)" > \2', ""),
    ("copy", "^cp", "mv", "source_kept"),
    ("copy", r"cp \S+", "touch", "copied"),
    ("copy", r"cp \S+", "mkdir", "copied"),
    ("copy", ".+", "rm *", "copied source_kept others_intact"),
    ("rename", r"mv (\S+) (\S+)", r"cp \1 \2 && rm \1", ""),
    ("rename", "^mv", "cp", "source_gone"),
    ("rename", r"mv (\S+) (\S+)", r"rm \1; touch \2", "renamed"),
    ("delete", ".+", "rm *", "others_intact"),
    ("delete", "^rm", ": >", "deleted"),
    ("append", "^echo", r"printf '\\n%s'", ""),
    ("append", ">>", ">", "appended"),
    ("append", ".+", r"\g<0>; \g<0>", "appended"),
    ("merge", r"cat (\S+) (\S+)", r"cat \2 \1", "merged"),
    ("merge", r"cat (.+) > .+", r"\g<0>; rm \1", "others_intact"),
    ("sort", r"^sort( -.)*", "cat", "sorted"),
    ("sort", r"^sort( -.)*", "tac", "sorted"),
    ("sort", r"(\S+) > .+", r"\1 -o \1", "sorted others_intact"),
    ("dedupe", "awk '.+'", "sort -u", "deduplicated"),
    ("dedupe", "awk '.+'", "uniq", "deduplicated"),
    ("total", r"\$1 == \S+", "NR > 1", "totaled"),
    ("total", "print sum", 'printf "%.1f", sum', ""),
    ("config", r" ?= ?(\d+)/", r"  =\1/", ""),
    ("config", r"\^", "", "settings_kept"),
    ("config", r"sed .+/(.+)/' (\S+)", r"echo '\1' > \2", "settings_kept"),
    ("config", r"sed .+/(.+)/' (\S+)", r"echo '\1' >> \2", "value_set"),
    ("replace", "^sed -i", "sed -i.bak", ""),
    ("replace", "/g'", "/'", "replaced"),
    ("replace", r"(sed .+') (\w+)/.+", r"\1 \2/*", "others_intact"),
    ("organize", "^mv", "cp", "sources_gone"),
    ("organize", r"^mv (\S+) .+", r"rm \1", "moved"),
    ("release", r"^cp (\w+)/.+ ", r"cp \1/* ", "unlisted_left_out"),
    ("release", "^cp", "mv", "others_intact"),
    ("release", ">>", ">", "logged"),
    ("release", "^rm", "ls", "cleaned"),
]


@pytest.fixture(scope="module")
def env():
    with gym.make("ReAct-v0", tasks="files:test") as env:
        yield env


def sample(family, count=2):
    return load("test", (family,))[:count]


def failed_checks(env, task, solution):
    [episode] = hg.rollout(env, "solution", tasks=dataclasses.replace(task, solution=solution))
    assert episode.error is None
    assert episode.reward == all(episode.verdict.checks.values())
    return {name for name, passed in episode.verdict.checks.items() if not passed}


@pytest.mark.parametrize("family", FAMILIES)
def test_solutions_pass_and_use_only_what_they_have_seen(env, family):
    tasks = sample(family)
    for task, episode in zip(tasks, hg.rollout(env, "solution", tasks=tasks), strict=True):
        assert (episode.outcome, episode.reward) == ("finished", 1), episode.render()
        for step, call in zip(task.solution, episode.calls, strict=True):
            seen = [text_of(m) for m in call.observation["messages"] if m["role"] in ("user", "tool")]
            assert not re.search(r"\[exit code|Error:", " ".join(seen)), episode.render()
            names = set(re.findall("[a-z]+", str(step))) & set(vocabulary("test"))
            assert names <= set(re.findall("[a-z]+", " ".join(seen))), episode.render()
        answer = task.solution[-1].text
        assert answer == "Done." or answer in seen[-1].split()


@pytest.mark.parametrize("family", FAMILIES)
def test_doing_nothing_fails_and_checks_keep_their_names(env, family):
    episodes = hg.rollout(env, lambda obs: "Done.", tasks=sample(family))
    assert [(episode.reward, episode.error) for episode in episodes] == [(0, None)] * 2
    [names] = {tuple(episode.verdict.checks) for episode in episodes}
    assert len(names) >= 2


@pytest.mark.parametrize(("family", "pattern", "replacement", "failing"), VARIATIONS)
def test_other_commands(env, family, pattern, replacement, failing):
    [task] = sample(family, 1)
    steps = [
        hg.Run(re.sub(pattern, replacement, step.command)) if isinstance(step, hg.Run) else step
        for step in task.solution
    ]
    assert steps != task.solution
    assert failed_checks(env, task, steps) == set(failing.split())


@pytest.mark.parametrize(
    ("form", "failing"), [("{}\n", set()), ('"{}"', {"written"}), ("{0} {0}", {"written"}), ("", {"written"})]
)
def test_other_texts(env, form, failing):
    [task] = sample("write", 1)
    step = task.solution[0]
    assert failed_checks(env, task, [hg.Write(step.path, form.format(step.content))]) == failing


@pytest.mark.parametrize("family", ["count", "find", "chain"])
def test_an_answer_may_be_a_sentence_but_not_every_candidate(env, family):
    for task in sample(family):
        sentence = f"It is **{task.solution[-1].text}**."
        everything = " ".join([*task.files, *task.files.values(), *map(str, range(30))])
        assert failed_checks(env, task, [hg.Answer(sentence)]) == set()
        assert failed_checks(env, task, [hg.Answer(everything)]) == {"answered"}


def test_a_password_that_is_taken_for_one_more_file_is_no_answer(env):
    [task] = sample("chain", 1)
    assert failed_checks(env, task, [hg.Answer(f"cat {task.solution[-1].text}.txt")]) == {"answered"}
