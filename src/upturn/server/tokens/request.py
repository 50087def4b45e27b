"""What a request may hold where upturn itself renders the prompt and samples."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from upturn.core.files import Json
from upturn.server.asked import LIMITS, THINKING_FIELDS, Asked, Fields, is_text, text_of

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
_READ = (
    "messages",
    "model",
    "n",
    "seed",
    "stream",
    "stream_options",
    "upturn",
    *LIMITS,
    *THINKING_FIELDS,
)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str = ""
    reasoning_content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return text_of(content) if content is None or isinstance(content, list) else content

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        names = ("reasoning", "reasoning_content") if self.reasoning_content else ()
        return {
            "role": role,
            "content": self.content,
            **dict.fromkeys(names, self.reasoning_content),
        }


class TokenRequest(Fields):
    messages: list[Message]
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**20)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(
        [], max_length=MAX_STOPS
    )
    chat_template_kwargs: Json = Field(default_factory=dict)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] * bool(stop) if isinstance(stop, str) else stop

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_options(cls, options: Json) -> Json:
        if options.keys() & {"chat_template", "messages", "conversation"}:
            raise ValueError("it cannot replace the template or the messages")
        return options

    def sampling(self) -> Json:
        changes = {
            "temperature": 0 if self.top_p == 0 else self.temperature,
            "top_p": self.top_p or None,
            "top_k": self.top_k and max(0, self.top_k),
        }
        return {name: value for name, value in changes.items() if value is not None}


def not_ours(fields: Json, asked: Asked) -> Iterator[tuple[str, str]]:
    """Each field that asks for what only an upstream can give, and why."""
    for name, value in fields.items():
        ours = name in TokenRequest.model_fields or name in _READ or name in _LABELS
        if not (ours or value is None or value in _NEUTRAL.get(name, ())):
            yield name, f"{name} is not supported"
    yield from (("messages", f"messages: {why}") for why in _in_messages(asked.messages))


def _in_messages(messages: list[Json]) -> Iterator[str]:
    for message in messages:
        if message.get("role") in ("tool", "function"):
            yield "a tool's message is not supported"
        for name in filter(message.get, ("tool_calls", "function_call", "audio", "images")):
            yield f"{name} is not supported"
        for part in content if isinstance(content := message.get("content"), list) else ():
            if not is_text(part):
                kind = part.get("type") if isinstance(part, dict) else None
                yield f"only text parts are supported, and not {str(kind)[:40]},"
    if messages[-1].get("role") != "user":
        yield "the last message must be the user's"
