"""The parts of ATIF 1.0 to 1.8 that we read. Other keys are passed over."""

from typing import Any, Literal

from pydantic import BaseModel, Field

EXTRA_VERSION = 4
"""Of what we keep under `extra.harness_gym`."""
IMAGE_TYPES = "image/png", "image/jpeg", "image/gif", "image/webp"

Extra = dict[str, Any] | None


class Source(BaseModel):
    media_type: str
    path: str


class Part(BaseModel):
    type: str
    text: str | None = None
    source: Source | None = None


class ToolCall(BaseModel):
    tool_call_id: str
    function_name: str
    arguments: dict[str, Any]
    extra: Extra = None


class Reference(BaseModel):
    trajectory_id: str | None = None
    trajectory_path: str | None = None


class Result(BaseModel):
    source_call_id: str | None = None
    content: str | list[Part] | None = None
    subagent_trajectory_ref: list[Reference] | None = None


class Observation(BaseModel):
    results: list[Result]


class Metrics(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None
    logprobs: list[float] | None = None


class Step(BaseModel):
    source: Literal["system", "user", "agent"]
    message: str | list[Part]
    model_name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    observation: Observation | None = None
    metrics: Metrics | None = None
    is_copied_context: bool | None = None
    extra: Extra = None


class Agent(BaseModel):
    name: str
    version: str
    model_name: str | None = None
    tool_definitions: list[dict[str, Any]] | None = None


class Trajectory(BaseModel):
    schema_version: str = Field("ATIF-v1.8", pattern=r"^ATIF-v1\.\d+$")
    session_id: str | None = None
    trajectory_id: str | None = None
    agent: Agent
    steps: list[Step] = Field(min_length=1)
    continued_trajectory_ref: str | None = None
    subagent_trajectories: "list[Trajectory] | None" = None
    extra: Extra = None
