"""Anthropic's Messages API."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from upturn.core.files import Json
from upturn.server.apis.blocks import Block, BlockReply, content_of, tool_call
from upturn.server.apis.reply import Untranslatable
from upturn.server.completion import Finished
from upturn.server.errors import ApiError

_HOSTED = ("mcp_servers", "container")
_TRANSLATED = (
    *("system", "messages", "stop_sequences", "tools", "tool_choice", "output_config", *_HOSTED),
    *("output_format", "metadata", "service_tier", "context_management", "cache_control"),
)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOPS = {"length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    route = "/v1/messages"

    @staticmethod
    def as_chat(asked: Json) -> Json:
        for name in filter(asked.get, _HOSTED):
            raise Untranslatable(name)
        fields = {name: value for name, value in asked.items() if name not in _TRANSLATED}
        lead = [{"role": "system", "content": asked["system"]}] if asked.get("system") else []
        fields["messages"] = [each for m in (*lead, *asked["messages"]) for each in _messages(m)]
        if stops := asked.get("stop_sequences"):
            fields["stop"] = stops
        if tools := asked.get("tools"):
            choice = asked.get("tool_choice") or {"type": "auto"}
            named = {"type": "function", "function": {"name": choice.get("name")}}
            fields |= {"tools": list(map(_function, tools))}
            fields |= {"tool_choice": _CHOICES.get(choice["type"], named)}
            fields |= (
                {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
            )
        output = asked.get("output_config") or {}
        if effort := output.get("effort"):
            fields["reasoning_effort"] = effort
        if form := output.get("format") or asked.get("output_format"):
            schema = {"name": "reply", "schema": form["schema"]}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        return fields

    @staticmethod
    def error_body(error: ApiError) -> Json:
        kind = "api_error" if error.status >= 500 else error.error["type"]
        return {"type": "error", "error": {"type": kind, "message": error.error["message"]}}

    def _tell(self, name: str, **fields: Any) -> None:
        self.send({"type": name, **fields}, name)

    def _whole(self, **more: Any) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.head.get("model", ""),
            "content": list(map(_block, self.blocks)),
            **more,
        }

    def _begin(self) -> None:
        usage = {"input_tokens": 0, "output_tokens": 0}  # most upstreams count only at the end
        self._tell(
            "message_start", message=self._whole(stop_reason=None, stop_sequence=None, usage=usage)
        )

    def _open(self, block: Block) -> None:
        self._tell("content_block_start", index=block.index, content_block=_block(block))

    def _grow(self, block: Block, text: str) -> None:
        kind, name = _DELTAS[block.kind]
        self._tell("content_block_delta", index=block.index, delta={"type": kind, name: text})

    def _close(self, block: Block) -> None:
        self._tell("content_block_stop", index=block.index)

    def _end(self, finished: Sequence[Finished], usage: Json, summaries: Sequence[Json]) -> Json:
        self._close_last()
        ending = finished[0].ending
        matched = ending.get("stop_reason") or ending.get("matched_stop")
        matched = matched if matched in (self.asked.get("stop_sequences") or ()) else None
        # A call that the request forces ends as plain text does.
        has_call = any(block.kind == "call" for block in self.blocks)
        plain = "tool_use" if has_call else "stop_sequence" if matched else "end_turn"
        stop = {"stop_reason": _STOPS.get(ending["finish_reason"], plain), "stop_sequence": matched}
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        counted = {
            "input_tokens": usage.get("prompt_tokens", 0) - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": usage.get("completion_tokens", 0),
        }
        self._tell("message_delta", delta=stop, usage=counted, upturn=summaries[0])
        self._tell("message_stop")
        return self._whole(**stop, usage=counted, upturn=summaries[0])

    def _fail(self, error: ApiError) -> None:
        self.send(self.error_body(error), "error")


def _block(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = {}
    with suppress(ValueError):  # a call that was cut off, as its stop reason says
        arguments = json.loads(block.text)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _function(tool: Json) -> Json:
    if "input_schema" not in tool:
        raise Untranslatable("tools")
    described = {name: tool[name] for name in ("name", "description", "strict") if name in tool}
    return {"type": "function", "function": {**described, "parameters": tool["input_schema"]}}


def _messages(message: Json) -> Iterator[Json]:
    """Each tool's result is a message of its own, and comes first."""
    parts, calls, thought = [], [], ""
    for block in _blocks(message["content"]):
        if block["type"] == "tool_result":
            result = content_of(list(map(_part, _blocks(block.get("content") or []))))
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}
        elif block["type"] == "tool_use":
            arguments = json.dumps(block["input"], ensure_ascii=False)
            calls.append(tool_call(block["id"], block["name"], arguments))
        elif block["type"] in ("thinking", "redacted_thinking"):
            thought += block.get("thinking", "")
        else:
            parts.append(_part(block))
    more = {"tool_calls": calls, "reasoning_content": thought}
    if parts or calls or thought:
        given = {name: value for name, value in more.items() if value}
        yield {"role": message["role"], "content": content_of(parts), **given}


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _part(block: Json) -> Json:
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    if block["type"] != "image":
        raise Untranslatable("messages")
    source = block["source"]
    url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}
