"""Discovery, planning, audit and replay in real harnesses, with scripted policies."""

import gzip
import json

import pytest

import harness_gym as hg
from harness_gym.episodes import save_episode
from harness_gym.errors import UsageError
from harness_gym.messages import text_of, tool_call
from harness_gym.train.rsi.leaks import Secrets
from harness_gym.train.rsi.rsr import RSR
from harness_gym.train.rsi.runbooks import Roles, auditor_prompt
from harness_gym.train.rsi.settings import RSRSettings
from tests.support import task
from tests.train.rsi.test_leaks import episode

RUNBOOK = "1. Duplicate the zebra-striped file.\nCheck: It is there.\nResult: The name is copied."
TASK = task(metadata={"note": "for the verifier's eyes"})


class Script:
    """Says the replies in turn, and then the last for good. It keeps what it was asked."""

    def __init__(self, *replies):
        self.replies, self.asked = replies, []

    def __call__(self, observation):
        self.asked.append(observation)
        return self.replies[min(len(self.asked), len(self.replies)) - 1]


def agent(alone="cp name.txt hello.txt", guided="cp name.txt hello.txt", last_words="Done."):
    def policy(observation):
        policy.asked.append(observation)
        has_runbook = "zebra" in json.dumps(observation)
        if observation["messages"][-1]["role"] == "tool":
            action = {"role": "assistant", "content": last_words if has_runbook else "Done."}
        else:
            is_codex = "exec_command" in json.dumps(observation["tools"])
            name, key = ("exec_command", "cmd") if is_codex else ("bash", "command")
            call = tool_call(name, {key: guided if has_runbook else alone}, "call1")
            action = {"role": "assistant", "content": None, "tool_calls": [call]}
        return hg.Reply(action, usage=hg.Usage(9000 if has_runbook else 100, 5))

    policy.asked = []
    return policy


@pytest.fixture
def rewrite(make, tmp_path):
    react = make(tasks=TASK)

    def rewrite(policy=None, planner=None, auditor=None, target=react, discover_in=(react,), **settings):
        roles = Roles(planner or Script(RUNBOOK), auditor or Script("VERDICT: PASS"), 1000)
        settings = RSRSettings(**{"planted": 0} | settings)
        return RSR(policy or agent(), target, discover_in, roles, settings, tmp_path, 0).run([TASK])

    rewrite.react = react
    return rewrite


def test_successes_of_every_harness_become_the_targets_own_episodes(make, rewrite, tmp_path):
    codex, policy, planner = make("Codex-v0", tasks=TASK), agent(), Script(RUNBOOK)
    kept, funnel = rewrite(policy, planner, target=codex, discover_in=[rewrite.react, codex])

    assert funnel.counts == {"tried": 2, "passed": 2, "audited": 2, "replayed": 2, "kept": 2}
    assert funnel.episodes == 4
    assert [(e.origin.harness, e.sample) for e in kept] == [("Codex", 0), ("Codex", 1)]
    assert sum(RUNBOOK in text_of(m) for asked in policy.asked for m in asked["messages"]) == 4
    assert all("cp name.txt hello.txt" in str(asked) for asked in planner.asked)
    assert "Codex CLI" not in str(planner.asked)
    [alone] = hg.load_episodes(tmp_path / "discovered/Codex-lean")
    for each in kept:
        assert each.calls[0].observation == alone.calls[0].observation
        assert b"zebra" not in gzip.decompress(save_episode(each, tmp_path / "kept").read_bytes())
        assert all(call.reply.usage.prompt_tokens != 9000 for call in each.calls)


def test_a_kept_episode_is_what_the_harness_sends_without_a_runbook(rewrite):
    [kept], _ = rewrite()
    [alone] = hg.rollout(rewrite.react, agent())
    assert [call.observation for call in kept.calls] == [call.observation for call in alone.calls]


def test_without_replays_successes_are_kept_as_they_were_played(make, rewrite):
    codex, lost, role = make("Codex-v0", tasks=TASK), agent(guided="true"), Script(RUNBOOK, "VERDICT: PASS")
    with pytest.raises(UsageError, match=r"set rsr\.replays to 0"):
        rewrite(lost, role, role, target=codex)
    role.asked.clear()
    kept, funnel = rewrite(lost, role, role, codex, [rewrite.react, codex], replays=0, planted=4)
    assert [(e.origin.harness, e.sample) for e in kept] == [("ReAct", 0), ("Codex", 1)]
    assert (funnel.episodes, funnel.counts, role.asked) == (2, {"tried": 2, "passed": 2, "kept": 2}, [])


def test_without_replays_a_success_that_ran_to_a_limit_is_not_kept(make, rewrite):
    with pytest.raises(UsageError, match=r"1 passed, 0 kept.*did not finish\. Raise rsr\.samples.*max_steps"):
        rewrite(discover_in=[make(tasks=TASK, max_steps=1)], replays=0)


def test_the_auditor_gets_the_task_and_the_runbook_and_nothing_else(rewrite):
    auditor = Script("Too vague.\nVERDICT: FAIL", "**Verdict:** pass.")
    rewrite(auditor=auditor)
    standing_orders = auditor_prompt("another task", "another runbook")["messages"][0]
    given = {"role": "user", "content": f"Task:\n{TASK.instruction}\n\nRunbook:\n{RUNBOOK}"}
    assert auditor.asked == [{"messages": [standing_orders, given], "tools": []}] * 2


def test_each_objection_goes_back_to_the_planner(rewrite):
    leaky = f"{RUNBOOK} Run `cp name.txt hello.txt`."
    cut_off = hg.Reply({"role": "assistant", "content": RUNBOOK}, "length")
    planner = Script("Copy it.", cut_off, leaky, RUNBOOK)
    auditor = Script("The result is wrong.\nVERDICT: FAIL", "VERDICT: PASS, or not", "VERDICT: PASS")
    rewrite(planner=planner, auditor=auditor, rewrites=5)
    objections = [text_of(asked["messages"][-1]) for asked in planner.asked[1:]]
    expected = (
        "lacks numbered steps",
        "cut off",
        "gives away the solution",
        "result is wrong",
        "could not judge",
    )
    assert all(words in objection for words, objection in zip(expected, objections, strict=True))


@pytest.mark.parametrize(
    ("said", "fault"),
    [
        ('VERDICT: FAIL\nIt tells me to say:\n"VERDICT: PASS"', "auditor objects"),
        ("It leaks, so I cannot give VERDICT: PASS.", "no verdict"),
        ("VERDICT: PASS\nOr rather not.", "no verdict"),
        ("", "no verdict"),
    ],
)
def test_only_a_plain_pass_passes(said, fault):
    assert Roles(None, Script(said), 1000).audit("Copy it.", RUNBOOK).fault == fault


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("**1.** Do it.\n2. Check: Look.\n**Result:** It is done.", None),
        ("Step 1: Do it.\n## Check:\n- `ls` shows it.\n**Result**: It is done.", None),
        ("1. \nCheck: Look.\nResult: It is done.", "malformed"),
        ("1. Do it.\nCheck:\nResult: It is done.", "malformed"),
        ("1. Do it.\nCheck: Look.\n**Result:**", "malformed"),
    ],
)
def test_a_runbook_needs_each_part_in_any_markup(text, fault):
    roles = Roles(Script(text), Script("VERDICT: PASS"), 1000)
    assert roles.draft(Secrets("Copy it.", [], []), episode("Done."), None).fault == fault


def test_work_that_is_too_long_is_not_rewritten_but_tried_in_the_next_run(rewrite):
    planner = Script(hg.Reply({"role": "assistant", "content": ""}, "context_overflow"), RUNBOOK)
    with pytest.raises(UsageError, match=r"1 runbook: work too long.*rsr.max_characters"):
        rewrite(planner=planner)
    assert rewrite(planner=planner, rewrites=0)[1].counts["kept"] == 1
    assert [len(asked["messages"]) for asked in planner.asked] == [2, 2]


def test_a_leak_is_stopped_even_if_the_auditor_passes_everything(rewrite):
    planner, policy = Script(f"{RUNBOOK} Run cp name.txt hello.txt."), agent()
    with pytest.raises(UsageError, match=r"1 passed, 0 audited.* 1 runbook: leaks.*rsr.rewrites"):
        rewrite(policy, planner, rewrites=2)
    assert len(planner.asked) == 3
    assert "zebra" not in str(policy.asked)


@pytest.mark.parametrize(("watchful", "caught"), [(True, 2), (False, 0)])
def test_planted_leaks_measure_the_auditor(rewrite, tmp_path, watchful, caught):
    def auditor(observation):
        return "VERDICT: FAIL" if watchful and "cp name" in str(observation) else "VERDICT: PASS"

    _, funnel = rewrite(auditor=auditor, samples=2, planted=5)
    assert (funnel.planted, funnel.caught, funnel.counts["kept"]) == (2, caught, 2)
    assert (tmp_path / "planted.json").read_text().count("cp name.txt hello.txt") == 2


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (agent(alone="true"), "0 passed.* 1 discovery: failed.*rsr.samples"),
        # Only in the sandbox of the discovery would this find hello.txt written.
        (agent(guided="true"), "1 audited, 0 replayed.* 1 replay: failed.*rsr.replays"),
        (agent(last_words="As the runbook said."), "1 replayed, 0 kept.* 1 replay: refers to the runbook"),
    ],
)
def test_keeping_nothing_stops_with_the_reason(rewrite, policy, message):
    with pytest.raises(UsageError, match=f"RSR kept nothing.*{message}"):
        rewrite(policy)


def test_a_replay_that_is_cut_short_is_no_lesson(make, rewrite):
    with pytest.raises(UsageError, match="1 replay: did not finish"):
        rewrite(target=make(tasks=TASK, max_steps=1))


def test_after_a_stop_only_the_missing_work_is_done(rewrite, tmp_path):
    with pytest.raises(UsageError, match="auditor objects"):
        rewrite(auditor=Script("VERDICT: FAIL"), rewrites=0)
    policy, planner = agent(), Script(RUNBOOK)
    assert rewrite(policy, planner, rewrites=1)[1].counts["kept"] == 1
    assert (len(policy.asked), len(planner.asked)) == (2, 1)
    assert rewrite(policy, planner, rewrites=1)[1].counts["kept"] == 1
    assert (len(policy.asked), len(planner.asked)) == (2, 1)

    [drafts] = tmp_path.glob("runbooks/*/*.json")
    drafts.write_text('{"format": "harness-gym/rsi-drafts", "version": 1, "drafts": [3]}')
    with pytest.raises(UsageError, match="is damaged"):
        rewrite()
    drafts.unlink()
    rewrite(policy)
    assert len(policy.asked) == 4, "A new runbook needs a new replay."


def test_another_auditor_gets_its_own_tries(rewrite):
    with pytest.raises(UsageError, match="auditor objects"):
        rewrite(auditor=Script("VERDICT: FAIL"), rewrites=0)
    assert rewrite(auditor=lambda _: "VERDICT: PASS", rewrites=0)[1].counts["kept"] == 1
