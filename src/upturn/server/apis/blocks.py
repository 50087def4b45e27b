"""A reply as a row of blocks, as both of the other APIs have it."""

import secrets
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from aiohttp import web

from upturn.core.files import Json
from upturn.server.apis.reply import Reply

Kind = Literal["thinking", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call: Json  # a tool call's first chunk
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def name(self) -> str:
        return str(self.call["function"].get("name") or "")

    @property
    def call_id(self) -> str:
        return str(self.call.get("id") or f"call_{self.id}")


class BlockReply(Reply):
    def __init__(self, request: web.Request, asked: Json) -> None:
        super().__init__(request, asked)
        self.id = secrets.token_hex(12)
        self.blocks: list[Block] = []
        self._has_begun = False
        self._calls: dict[int, Block] = {}
        self._space = ""

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _open(self, block: Block) -> None: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def _close(self, block: Block) -> None: ...

    def _add(self, chunk: Json, choice: Json) -> None:
        self._begin_once()
        delta = choice["delta"]
        if thought := delta.get("reasoning_content"):
            self._write(self._last("thinking"), thought)
        if isinstance(text := delta.get("content") or delta.get("refusal"), str):
            # White space alone, as before a tool call, makes no block.
            self._space += text
            if text.strip() or (self.blocks and self.blocks[-1].kind == "text"):
                self._write(self._last("text"), self._space)
                self._space = ""
        for call in delta.get("tool_calls") or ():
            index = call.get("index", 0)
            self._calls[index] = block = self._calls.get(index) or self._new("call", call)
            if arguments := (call.get("function") or {}).get("arguments"):
                self._write(block, arguments)

    def _begin_once(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._begin()

    def _close_last(self) -> None:
        self._begin_once()
        for block in self.blocks[-1:]:
            self._close(block)

    def _last(self, kind: Kind) -> Block:
        return (
            self.blocks[-1] if self.blocks and self.blocks[-1].kind == kind else self._new(kind, {})
        )

    def _new(self, kind: Kind, call: Json) -> Block:
        self._close_last()
        self.blocks.append(block := Block(kind, len(self.blocks), call))
        self._open(block)
        return block

    def _write(self, block: Block, text: str) -> None:
        block.parts.append(text)
        self._grow(block, text)


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def content_of(parts: list[Json]) -> str | list[Json]:
    """Plain text where it can be, since not every template reads parts."""
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts
