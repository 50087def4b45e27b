"""What upturn reads of a chat request, in any of the usual spellings."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, Self

import pydantic
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field

from upturn.core.files import Json
from upturn.server.errors import ApiError

MAX_CHOICES = 16
LIMITS = ("max_completion_tokens", "max_tokens", "n_predict")
_BUDGETS = (
    "thinking_token_budget",  # vLLM
    *("thinking_budget_tokens", "reasoning_budget_tokens", "reasoning_budget"),  # llama.cpp
    "thinking_budget",  # Qwen's service
)
# They say nothing but how to think, and upturn carries them out.
THINKING_FIELDS = (
    *(*_BUDGETS, "reasoning_effort", "reasoning", "thinking"),
    *("enable_thinking", "think", "include_reasoning"),
)
_EFFORTS = {each: each for each in ("minimal", "low", "medium", "high")}
_EFFORTS |= {"xhigh": "high", "max": "high"}
_CONSTRAINTS = (
    *("json_schema", "grammar", "regex", "ebnf", "structured_outputs", "format"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)


def _spelled(*paths: str) -> AliasChoices:
    return AliasChoices(*(AliasPath(*path.split(".")) for path in paths))


class Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @classmethod
    def checked(cls, fields: Any) -> Self:
        try:
            return cls.model_validate(_without_nulls(fields))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            param = ".".join(map(str, problem["loc"])) or None
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                message = "this field is not supported"
            raise ApiError(
                400, "invalid_request", f"{param or 'request'}: {message}", param
            ) from None


class UpturnOptions(Fields):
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


class Asked(Fields):
    messages: list[Json] = Field(min_length=1)
    model: str = ""
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stream: bool = False
    include_usage: bool = Field(False, validation_alias=_spelled("stream_options.include_usage"))
    limit: int = Field(-1, ge=-1, validation_alias=_spelled(*LIMITS))  # -1 is none
    chat_template_kwargs: Json = {}
    upturn: UpturnOptions = UpturnOptions()
    budget: int = Field(
        -1,
        ge=-1,
        validation_alias=_spelled(
            *("upturn.thinking_budget", *_BUDGETS, "reasoning.max_tokens"),
            *("thinking.budget_tokens", "custom_params.thinking_budget"),
            "chat_template_kwargs.thinking_budget",
        ),
    )
    effort: str | None = Field(
        None,
        validation_alias=_spelled(
            "reasoning_effort", "reasoning.effort", "chat_template_kwargs.reasoning_effort"
        ),
    )
    switch: bool | str | None = Field(
        None,
        validation_alias=_spelled(
            *("chat_template_kwargs.enable_thinking", "chat_template_kwargs.thinking"),
            *("enable_thinking", "think", "reasoning.enabled", "thinking.type"),
        ),
    )
    includes_thinking: bool = Field(True, validation_alias=_spelled("include_reasoning"))
    excludes_thinking: bool = Field(False, validation_alias=_spelled("reasoning.exclude"))

    @pydantic.model_validator(mode="after")
    def _settled(self) -> Self:
        if not self.limit:
            raise ValueError("max_tokens must be at least 1")
        if self.switch in _EFFORTS:  # as Ollama's `think` may be
            self.effort = self.effort or str(self.switch)
        self.messages = _tidied(self.messages)
        return self

    @property
    def max_tokens(self) -> int | None:
        return self.limit if self.limit > 0 else None

    @property
    def thinks(self) -> bool | None:
        """None leaves it to the server."""
        if self.switch is not None:
            return self.switch not in (False, "disabled")
        return False if self.effort == "none" else None

    @property
    def hides_thinking(self) -> bool:
        return self.excludes_thinking or not self.includes_thinking

    @property
    def tactics(self) -> Json:
        """Those of `auto` that it sets."""
        effort = _EFFORTS.get(self.effort or "")
        budget = {"thinking_budget": self.budget} if self.budget >= 0 else {}
        return budget | ({"effort": effort} if effort else {})

    @property
    def question(self) -> str:
        last = self.messages[-1]
        return text_of(last.get("content")) if last.get("role") == "user" else ""

    @property
    def is_one_question(self) -> bool:
        return bool(self.question) and [m.get("role") for m in self.messages].count("user") == 1


def has_tools(fields: Json) -> bool:
    offered = fields.get("tools") or fields.get("functions")
    return bool(offered) and fields.get("tool_choice") != "none"


def is_constrained(fields: Json) -> bool:
    """Whether a grammar binds the reply from its first token."""
    has_format = fields.get("response_format") not in (None, {"type": "text"})
    must_call = has_tools(fields) and fields.get("tool_choice") not in (None, "auto")
    return has_format or must_call or any(map(fields.get, _CONSTRAINTS))


def has_images(fields: Json) -> bool:
    """Or any other part that is not text."""
    return any(not is_text(part) for m in fields["messages"] for part in _parts(m.get("content")))


def text_length(fields: Json) -> int:
    said = (text_of(m.get("content")) + str(m.get("tool_calls") or "") for m in fields["messages"])
    return sum(map(len, said)) + len(str(fields.get("tools") or ""))


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in _parts(content) if is_text(part))


def is_text(part: Any) -> bool:
    return _is(part, "text")


def _is(part: Any, kind: str) -> bool:
    return isinstance(part, dict) and part.get("type") == kind and isinstance(part.get(kind), str)


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else []


def _without_nulls(value: Any, depth: int = 2) -> Any:
    if not (depth and isinstance(value, dict)):
        return value
    return {k: _without_nulls(v, depth - 1) for k, v in value.items() if v is not None}


def _tidied(messages: list[Json]) -> list[Json]:
    """As every template can read them. Most drop a second system message, or refuse it."""
    lead = list(itertools.takewhile(lambda m: m.get("role") in ("system", "developer"), messages))
    rest = list(_with_thinking_in_fields(messages[len(lead) :]))
    if all(message["role"] == "system" for message in lead):
        return lead + rest
    merged = "\n\n".join(text_of(message.get("content")) for message in lead)
    return [{"role": "system", "content": merged}, *rest]


def _with_thinking_in_fields(messages: list[Json]) -> Iterator[Json]:
    """Clients echo it under either name, or as a part. Each server reads only one of those."""
    for message in messages:
        parts = _parts(message.get("content"))
        thought = "".join(part["thinking"] for part in parts if _is(part, "thinking"))
        if thought:
            kept = [part for part in parts if not _is(part, "thinking")]
            message = {**message, "content": kept or ""}
        if thought := thought or message.get("reasoning_content") or message.get("reasoning", ""):
            message = {**message, "reasoning": thought, "reasoning_content": thought}
        yield message
