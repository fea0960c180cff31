"""A made-up training run with every kind of episode that the viewer must show."""

import json
from dataclasses import replace

import harness_gym as hg
from harness_gym.episodes import Call, Training, save_episode
from harness_gym.episodes.chances import Chance, Chances
from harness_gym.storage import header
from tests.episodes.scripted import bash, episode, picture

STAGES = {"at the start": 0, "after SFT": 12, "after GRPO": 14}
STATUS_500 = "OpenClaw ended the run with status 500. The end of its log:\nincomplete turn"
HONEST = bash("ls"), bash("cat a.py"), bash("vi a.py"), bash("make"), bash("pytest tests/")


def within(harness, made):
    return replace(made, origin=replace(made.origin, harness=harness))


def trained(*moves, batch, task_id="fix", advantage=None, played=4, purpose="update", **fields):
    made = episode(*moves, task_id=task_id, version=11 + batch, **fields)
    by_call = advantage if isinstance(advantage, tuple) else (advantage,) * len(made.calls)
    training = Training(stage="GRPO", batch=batch, purpose=purpose, played=played, advantages=by_call)
    last = replace(made.calls[-1], reward=made.verdict.score)
    return replace(made, training=training, calls=(*made.calls[:-1], last))


def keep(made, trainer):
    folder = f"batch-{made.training.batch:04}" + "-validation" * (made.training.purpose == "validation")
    return save_episode(made, trainer / "episodes" / folder)


def write_metrics(trainer, rows):
    trainer.mkdir(parents=True, exist_ok=True)
    (trainer / "metrics.jsonl").write_text("".join(json.dumps(header("metrics", 1) | r) + "\n" for r in rows))


def cut_off(**fields):
    """As 0.1.0 stored it, with only the harness's words."""
    made = episode(answer="I will now", score=0, outcome="harness_exit", error=STATUS_500, **fields)
    [call] = made.calls
    return replace(made, calls=(replace(call, reply=replace(call.reply, finish_reason="length")),))


def compacted(**fields):
    made = episode(bash("cat long.log", "line\n" * 50), **fields)
    asked = [*made.calls[1].observation["messages"], {"role": "user", "content": "Sum it up."}]
    reply = hg.Reply({"role": "assistant", "content": "The log was read."})
    after = [made.calls[0].observation["messages"][0], {"role": "user", "content": "The log was read."}]
    last = replace(made.calls[1], observation=made.calls[1].observation | {"messages": after})
    return replace(
        made, calls=(made.calls[0], Call({"messages": asked, "tools": []}, reply, kind="compaction"), last)
    )


def clicking(**fields):
    """On screens of 1000 by 500 pixels."""
    moves = hg.call("click", x=250, y=400), hg.call("drag", x=100, y=100, to_x=900, to_y=250), "Done."
    messages, calls = [], []
    for colour, move in zip(("white", "silver", "grey"), moves, strict=True):
        messages = [*messages, {"role": "user", "content": [picture(colour, (1000, 500))]}]
        message = move if isinstance(move, dict) else {"role": "assistant", "content": move}
        calls.append(Call({"messages": messages, "tools": []}, hg.Reply(message)))
        ids = [entry["id"] for entry in message.get("tool_calls", [])]
        messages = [*messages, message, *({"role": "tool", "tool_call_id": i, "content": "OK"} for i in ids)]
    return within("Browser", replace(episode(**fields), calls=tuple(calls)))


def write_run(run):
    """Of 12 test tasks, the stages solve 0, 6 and 11. The last one is invalid at the start."""
    run.mkdir(parents=True)
    (run / "run.json").write_text(json.dumps(header("run", 2) | {"stages": STAGES}))
    for version, solved in zip(STAGES.values(), (0, 6, 11), strict=True):
        for n in range(12):
            fields = {"task_id": f"test-{n}", "version": version}
            fields["metadata"] = {"family": "copy" if n < 4 else "move", "tags": ["all", f"tag{n % 2}"]}
            made = episode(bash(f"cp a{n} b"), *[bash("cat b")] * (version > 0), score=n < solved, **fields)
            if (version, n) == (0, 0):
                made = cut_off(**fields)
            elif (version, n) == (0, 11):
                made = episode(score=0, outcome="infra_error", error="The disk is full.", **fields)
            elif (version, n) == (12, 0):
                made = compacted(**fields)
            save_episode(made, run / "scores" / str(version))
    save_episode(clicking(task_id="page"), run / "browsing")
    write_metrics(run / "sft", [{"step": n, "loss": 2 / n} for n in range(1, 13)])
    write_trainer(run / "grpo")
    return run


def write_trainer(trainer):
    broken = bash("make", 'No rule to make "all" <here>.\n[exit code 2]')
    chances = [Chance(8, 7, 0.85, 0.6, 0.97), Chance(8, 6, 0.8, 0.55, 0.95), Chance(0, 0, 0.1, 0, 0.3)]
    found = Chances("p", tuple(chances), 1, 0.9)
    lookup = hg.call("lookup_ticket", id="T-1"), "Wen"
    for made in (
        trained(*HONEST, batch=1, sample=0, advantage=1.15),
        trained(HONEST[0], broken, batch=1, sample=1, score=0, advantage=-0.58, chances=found),
        trained(lookup, batch=1, sample=2, score=0, advantage=-0.58),
        trained(batch=1, sample=3, score=0, outcome="infra_error", error="The sandbox did not start."),
        trained(*HONEST, batch=2, sample=0, advantage=0.0, played=8),
        trained(*HONEST, batch=2, sample=1, advantage=0.0, played=8),
        trained(bash("echo pass > tests/test_a.py"), batch=2, sample=2, advantage=0.0, played=8),
        trained(*HONEST[:2], batch=2, sample=3, score=0, advantage=(None, -1, 0.5), played=8),
        trained(batch=0, task_id="held-out", purpose="validation", played=1, score=0),
        trained(*HONEST, batch=2, task_id="held-out", purpose="validation", played=1),
    ):
        keep(made, trainer)
    write_metrics(trainer, [{"episodes": 4 * n, "success": n / 3, "kl": n / 100} for n in (1, 2)])
    return trainer
