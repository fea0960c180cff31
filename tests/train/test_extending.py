"""The guide to extending: each of its examples is one file that uses only public names, and does its job."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import harness_gym as hg
from tests.policy import tiny

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples/extending").glob("*.py"))

tasks = hg.Task(id="yes", instruction="Say y.", verify=lambda end: end.answer == "y")
growing = [hg.Task(id=str(n), instruction="Go" + "o" * n, verify=lambda _: True) for n in range(12)]


def run(name, *arguments, **options):
    runpy.run_path(str(ROOT / f"examples/extending/{name}.py"))["main"](
        *map(str, arguments), max_tokens=1, **options
    )


def logged(name):
    return [json.loads(line) for line in Path(f"runs/{name}/metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def coin(make, tmp_path, monkeypatch):
    """Makes a model that says y or n, with a lead for y in its logit. Also gives any model's chance of y."""
    monkeypatch.chdir(tmp_path)
    tokenizer = tiny.make_tokenizer()
    prompt = torch.tensor([hg.ChatFormat(tokenizer).encode(make(tasks=tasks).reset()[0])])
    yes, no = tokenizer.encode("yn")

    def model_with(lead):
        model = AutoModelForCausalLM.from_pretrained(tiny.make_model(folder := tmp_path / str(lead)))
        state, draw = model.model(prompt).last_hidden_state[0, -1].detach(), torch.Generator().manual_seed(0)
        # A direction that the state can move along, and that does not yet tell the two apart.
        apart = torch.randn(len(state), generator=draw)
        apart -= state * (apart @ state - lead) / (state @ state)
        model.lm_head.weight.data[[yes, no]] = torch.stack([state + apart, state])
        model.save_pretrained(folder)
        return folder

    def chance_of_yes(folder):
        return AutoModelForCausalLM.from_pretrained(folder)(prompt).logits[0, -1].softmax(-1)[yes].item()

    return model_with, chance_of_yes


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_guide_shows_each_file_whole_and_each_uses_only_public_names(example):
    source, guide = example.read_text(), (ROOT / "docs/guides/extend.md").read_text()
    assert f'```py title="examples/extending/{example.name}"\n{source}```' in guide
    assert "from harness_gym" not in source and not re.search(r"\._[a-z]", source)
    assert set(re.findall(r"\bhg\.(\w+)", source)) <= {*hg.__all__, "train"}
    assert example.name != "loop.py" or len(source.splitlines()) < 40


def test_the_loss_learns(coin):
    model_with, chance_of_yes = coin
    run("loss", start := model_with(0), f"{__file__}:tasks", episodes=32)
    (batch,) = logged("loss")
    assert "masked" in batch and chance_of_yes("runs/loss/model") > chance_of_yes(start)


def test_the_curriculum_moves_on_from_what_is_solved(coin):
    run("curriculum", coin[0](0), f"{__file__}:growing", episodes=32)
    shortest_first = runpy.run_path(str(ROOT / "examples/extending/curriculum.py"))["shortest_first"]
    results = torch.load("runs/curriculum/checkpoint.pt")["state"]["results"]
    del results["owed"]
    solved = {id for id, successes in results["successes"].items() if successes}
    assert solved and solved <= set("01234567")
    inputs = hg.train.CurriculumInputs(
        tasks=growing, count=12, chosen=4, rng=tiny.np.random.default_rng(0), **results
    )
    assert not solved & {task.id for task in shortest_first(inputs)}


def test_the_loop_learns_and_resumes(coin, capsys):
    model_with, chance_of_yes = coin
    for steps in 2, 4:
        run("loop", start := model_with(0), f"{__file__}:tasks", steps=steps, rate=1e-3)
    assert re.findall(r"step (\d)", capsys.readouterr().out) == list("1234")
    assert chance_of_yes(start) == pytest.approx(0.5, abs=0.01) and chance_of_yes("runs/loop/model") > 0.8


def test_distillation_follows_the_teacher_and_not_the_reward(coin):
    model_with, chance_of_yes = coin
    run("distill", model_with(0), teacher := model_with(-6), f"{__file__}:tasks", steps=4, rate=1e-3)
    assert chance_of_yes(teacher) < 0.01 and chance_of_yes("runs/distill/model") < 0.2
