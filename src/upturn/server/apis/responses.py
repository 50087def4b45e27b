"""OpenAI's Responses API."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from upturn.core.files import Json
from upturn.server.apis.blocks import Block, BlockReply, content_of, tool_call
from upturn.server.apis.reply import Untranslatable
from upturn.server.completion import Finished
from upturn.server.errors import ApiError

_STATEFUL = (
    "previous_response_id",
    "conversation",
    "background",
    "store",
    "prompt",
    "top_logprobs",
)
_TRANSLATED = (
    *("input", "instructions", "max_output_tokens", "text", "tools", "tool_choice", *_STATEFUL),
    *("include", "truncation", "metadata", "stream_options", "max_tool_calls", "client_metadata"),
)
_ECHOED = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    **{"metadata": {}, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []},
    "text": {"format": {"type": "text"}},
}
_EVENTS = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesReply(BlockReply):
    route = "/v1/responses"

    def __init__(self, request: web.Request, asked: Json) -> None:
        super().__init__(request, asked)
        self._numbers = itertools.count()

    @staticmethod
    def as_chat(asked: Json) -> Json:
        for name in filter(asked.get, _STATEFUL):
            raise Untranslatable(name)
        fields = {name: value for name, value in asked.items() if name not in _TRANSLATED}
        items = asked["input"]
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        lead = (
            [{"role": "developer", "content": asked["instructions"]}]
            if asked.get("instructions")
            else []
        )
        fields["messages"] = _messages([*lead, *items])
        if limit := asked.get("max_output_tokens"):
            fields["max_tokens"] = limit
        if tools := asked.get("tools"):
            fields["tools"] = list(map(_function, tools))
            choice = asked.get("tool_choice") or "auto"
            fields["tool_choice"] = choice if isinstance(choice, str) else _function(choice)
        form = dict((asked.get("text") or {}).get("format") or {"type": "text"})
        if (kind := form.pop("type")) != "text":
            fields["response_format"] = {"type": kind, **({kind: form} if form else {})}
        return fields

    def _tell(self, name: str, /, **fields: Any) -> None:
        kind = f"response.{name}"
        self.send({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def _whole(self, status: str, **more: Any) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.head.get("created") or int(time.time()),
            "model": self.head.get("model", ""),
            "status": status,
            "output": [_item(block, "completed") for block in self.blocks],
            **{name: self.asked.get(name, default) for name, default in _ECHOED.items()},
            **{"store": False, "error": None, "incomplete_details": None, "usage": None, **more},
        }

    def _begin(self) -> None:
        for name in ("created", "in_progress"):
            self._tell(name, response=self._whole("in_progress"))

    def _open(self, block: Block) -> None:
        self._tell("output_item.added", output_index=block.index, item=_item(block, "in_progress"))
        if block.kind != "call":
            self._tell("content_part.added", **_place(block), part=_part(block))

    def _grow(self, block: Block, text: str) -> None:
        self._tell(f"{_EVENTS[block.kind]}.delta", **_place(block), delta=text, logprobs=[])

    def _close(self, block: Block) -> None:
        done = f"{_EVENTS[block.kind]}.done"
        if block.kind == "call":
            self._tell(done, **_place(block), name=block.name, arguments=block.text)
        else:
            self._tell(done, **_place(block), text=block.text, logprobs=[])
            self._tell("content_part.done", **_place(block), part=_part(block))
        self._tell("output_item.done", output_index=block.index, item=_item(block, "completed"))

    def _end(self, finished: Sequence[Finished], usage: Json, summaries: Sequence[Json]) -> Json:
        self._close_last()
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        thinking = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
        counted = {
            "input_tokens": usage.get("prompt_tokens", 0),
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": usage.get("completion_tokens", 0),
            "output_tokens_details": {"reasoning_tokens": thinking},
            "total_tokens": usage.get("total_tokens", 0),
        }
        is_cut = finished[0].ending["finish_reason"] == "length"
        status, why = (
            ("incomplete", {"reason": "max_output_tokens"}) if is_cut else ("completed", None)
        )
        whole = self._whole(status, usage=counted, incomplete_details=why, upturn=summaries[0])
        self._tell(status, response=whole)
        return whole

    def _fail(self, error: ApiError) -> None:
        self._begin_once()
        told = {"code": "server_error", "message": error.error["message"]}
        self._tell("failed", response=self._whole("failed", error=told))


def _place(block: Block) -> Json:
    return {"item_id": _item_id(block), "output_index": block.index, "content_index": 0}


def _item_id(block: Block) -> str:
    return {"thinking": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id


def _part(block: Block) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _EVENTS[block.kind], "text": block.text, **more}


def _item(block: Block, status: str) -> Json:
    item = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        return {**item, "type": "function_call", **call}
    content = [_part(block)] if block.parts else []
    if block.kind == "thinking":
        return {**item, "type": "reasoning", "summary": [], "content": content}
    return {**item, "type": "message", "role": "assistant", "content": content}


def _function(tool: Json) -> Json:
    if tool["type"] != "function":
        raise Untranslatable("tools")
    described = {name: value for name, value in tool.items() if value is not None}
    return {"type": described.pop("type"), "function": described}


def _messages(items: list[Json]) -> list[Json]:
    """The thinking, text and calls of one turn are several items, and one message."""
    messages: list[Json] = []

    def own_turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        kind = item.get("type") or "message"
        if kind == "reasoning":
            parts = item.get("content") or item.get("summary") or ()
            own_turn()["reasoning_content"] = "".join(part["text"] for part in parts)
        elif kind == "function_call":
            call = tool_call(item["call_id"], item["name"], item["arguments"])
            own_turn().setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            answered = {"tool_call_id": item["call_id"], "content": _content(item["output"])}
            messages.append({"role": "tool", **answered})
        elif kind != "message":
            raise Untranslatable("input")
        elif item["role"] == "assistant":
            own_turn()["content"] += _content(item["content"])
        else:
            messages.append({"role": item["role"], "content": _content(item["content"])})
    return messages


def _content(content: str | list[Json]) -> Any:
    def part(given: Json) -> Json:
        if given["type"] in ("input_text", "output_text", "text"):
            return {"type": "text", "text": given["text"]}
        if given["type"] == "input_image" and given.get("image_url"):
            return {"type": "image_url", "image_url": {"url": given["image_url"]}}
        raise Untranslatable("input")

    return content if isinstance(content, str) else content_of(list(map(part, content)))
