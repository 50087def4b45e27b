"""What a request may hold, what makes it another server's business, and the shape of errors."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_CHOICES = 16
MAX_STOPS = 16

# These are ours only with a value that asks for nothing, which clients send by default.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions", "stop_token_ids", "bad_words"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("logprobs", "echo", "ignore_eos", "continue_final_message"), (False,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "top_a"), (0,)),
    **dict.fromkeys(("top_logprobs", "min_tokens"), (0,)),
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "length_penalty"), (1,)),
    **dict.fromkeys(("typical_p", "best_of"), (1,)),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
# These change nothing in a reply.
_LABELS = (
    *("user", "metadata", "safety_identifier", "service_tier", "store", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt"),
)
_EFFORTS = {"xhigh": "high", "max": "high"}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, kind)
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class Message(_Fields):
    """Clients echo other fields back with earlier replies. No template is given them."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if isinstance(content, list) and all(map(_is_text, content)):
            return "\n".join(part["text"] for part in content)
        return content

    def for_template(self) -> dict[str, str]:
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content,
        }


class StreamOptions(_Fields):
    include_usage: bool = False


class UpturnOptions(_Fields):
    model_config = ConfigDict(extra="forbid")

    enabled: bool = True
    strategy: str | None = None
    thinking_budget: int | None = Field(None, ge=0)
    threshold: float | None = Field(None, ge=0, le=1)
    stream_draft: bool = False  # as reasoning, while it is written
    events: bool = False  # stream each trace and each probe, as `upturn_event`
    trace: bool = False  # reply with the whole `Response`
    draft_ids: list[Annotated[int, Field(ge=0)]] | None = Field(None, min_length=1)
    cut: int | None = None  # correct here, whatever the heads say
    action: str = "turn"  # what to do at the cut

    @property
    def ask_for_judgement(self) -> bool:
        return any(x is not None for x in (self.strategy, self.threshold, self.cut, self.draft_ids))


class ChatRequest(_Fields):
    messages: list[Message] = Field(min_length=1)
    model: str = ""
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**20)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(
        [], max_length=MAX_STOPS
    )
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    upturn: UpturnOptions = UpturnOptions()

    @classmethod
    def checked(cls, body: bytes) -> "ChatRequest":
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            param = ".".join(map(str, problem["loc"])) or None
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                message = "this field is not supported"
            raise ApiError(
                400, "invalid_request", f"{param or 'request'}: {message}", param
            ) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] * bool(stop) if isinstance(stop, str) else stop

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _no_limit(cls, limit: Any) -> Any:
        return None if limit == -1 else limit

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        if options.keys() & {"chat_template", "messages", "conversation"}:
            raise ValueError("it cannot replace the template or the messages")
        return options

    @property
    def tactics(self) -> dict[str, Any]:
        """Those of `auto` that it sets."""
        effort = _EFFORTS.get(self.reasoning_effort or "", self.reasoning_effort)
        asked = {
            "effort": effort if effort in ("minimal", "low", "medium", "high") else None,
            "thinking_budget": self.upturn.thinking_budget,
        }
        return {name: value for name, value in asked.items() if value is not None}

    @property
    def is_one_question(self) -> bool:
        return sum(message.role == "user" for message in self.messages) == 1

    @property
    def template_options(self) -> dict[str, Any]:
        off = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        return {**off, **self.chat_template_kwargs}

    def recipe_changes(self) -> dict[str, Any]:
        changes = {
            "temperature": 0 if self.top_p == 0 else self.temperature,
            "top_p": self.top_p or None,
            "top_k": self.top_k and max(0, self.top_k),
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "threshold": self.upturn.threshold,
        }
        return {name: value for name, value in changes.items() if value is not None}


def not_ours(fields: Any) -> Iterator[tuple[str, str]]:
    """Each field that asks for what no strategy can give, and why."""
    for name, value in fields.items() if isinstance(fields, dict) else ():
        ours = name in ChatRequest.model_fields or name in _LABELS
        if not (ours or value is None or value in _NEUTRAL.get(name, ())):
            yield name, f"{name} is not supported"
        elif name == "messages" and isinstance(value, list):
            messages = [message for message in value if isinstance(message, dict)]
            yield from ((name, f"messages: {why}") for why in _in_messages(messages))


def _in_messages(messages: list[dict[str, Any]]) -> Iterator[str]:
    for message in messages:
        if message.get("role") in ("tool", "function"):
            yield "a tool's message is not supported"
        for name in filter(message.get, ("tool_calls", "function_call", "audio", "images")):
            yield f"{name} is not supported"
        content = message.get("content")
        if isinstance(content, list) and not all(map(_is_text, content)):
            yield "only text parts are supported, not image_url, audio or files"
    if messages and messages[-1].get("role") != "user":
        yield "the last message must be the user's"


def _is_text(part: Any) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )
