"""`harness-gym find-mistake`"""

from pathlib import Path
from typing import Annotated

import typer

import harness_gym as hg
from harness_gym.cli import options
from harness_gym.console import console, plain
from harness_gym.errors import UsageError


def find_mistake(
    episode: Annotated[Path, typer.Argument(help="The file of a failed episode.")],
    model: Annotated[str, typer.Option(help="A Hugging Face name, a folder, or a model at --base-url.")],
    tasks: Annotated[
        str | None, typer.Option(help=f"{options.TASKS_HELP} A bundled task is found without it.")
    ] = None,
    env: Annotated[
        str | None, typer.Option(help="module:Name-v0, if your module registers the episode's harness.")
    ] = None,
    confidence: Annotated[float, typer.Option(help="Stop once the step is this sure.")] = 0.95,
    max_rollouts: Annotated[int, typer.Option(min=1, help="Or else after this many rollouts.")] = 128,
    num_envs: Annotated[int, typer.Option(min=1, help="Rollouts at a time. Fewer need fewer in all.")] = 4,
    ignore: Annotated[
        str | None, typer.Option(help="A regular expression for what else may differ in a replay.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the episode with its chances. By default its own.")
    ] = None,
    base_url: options.BaseUrl = None,
    temperature: options.Temperature = None,
    max_tokens: options.MaxTokens = None,
    extra_body: options.ExtraBody = None,
    timeout: options.Timeout = None,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    home: options.Home = None,
    no_mcp: options.NoMcp = None,
    config: options.Config = None,
    sandbox: options.Sandbox = "auto",
    judge: options.Judge = None,
    judge_base_url: options.JudgeBaseUrl = None,
) -> None:
    """Find the step that lost an episode's reward.

    It forks along the episode, and prints the model's chance of success before each step.
    """
    from harness_gym.rollouts.forks import env_like, task_of

    if not (episode := episode.expanduser()).is_file():
        raise UsageError(f"{episode} is no file. Pass one episode, such as RUN/TASK.episode.json.gz.")
    [failure] = hg.load_episodes(episode)
    if env:
        options.env_id(env)
    judged_by = options.load_judge(judge, judge_base_url, False)
    task = task_of(failure, hg.load_tasks(tasks, judge=judged_by) if tasks else [])
    if wrappers := failure.origin.settings.get("wrappers"):
        console.print(
            plain(f"Note: the forks lack the episode's wrappers ({wrappers}). See hg.find_mistake.")
        )
    sampling = options.model_options(
        base_url, temperature, max_tokens, extra_body, timeout, chat_template_kwargs
    )
    arguments = options.harness_options(None, home, no_mcp, config)
    with env_like(failure, task, num_envs=num_envs, sandbox=sandbox, **arguments) as pool:
        found = hg.find_mistake(
            pool,
            failure,
            hg.load_policy(model, **sampling),
            confidence=confidence,
            max_rollouts=max_rollouts,
            ignore=ignore,
            out=out or episode.parent,
        )
    print(found.chances)
    console.print(plain(f"To see them beside the steps, run: harness-gym view {out or episode.parent}"))
