"""One request to the upstream, as a row of pieces. A trace has several if it is interrupted."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

from upturn.core.files import Json
from upturn.core.thinking import Sorter
from upturn.engines.servers.link import Events
from upturn.server.relay.model import ServedModel

# A server notices that we have left when it next writes, and only then frees its slot.
TOKENS_TO_LEAVE, LONGEST_LEAVING_SECONDS = 3, 1.0


@dataclass(slots=True)
class Piece:
    chunk: Json  # to be sent on, with any thinking under both of its names
    thought: str
    content: str
    replies: bool  # whether it holds more than thinking and white space
    tokens: int  # of its leg, up to here


class Leg:
    def __init__(self, model: ServedModel, events: Events, asked: Json, in_thinking: bool) -> None:
        """`in_thinking` says that content at its start is thinking, which no parser has seen."""
        self.pieces: deque[Piece] = deque()
        self.tokens = 0
        self.usage: Json = {}
        self.ending: Json | None = None  # the fields of its choice's last chunk
        self.last: Json = {}  # those beside that choice
        self.is_open = True
        self._model, self._events = model, events
        self._keeps_timings = asked.get("timings_per_token")
        self._keeps_usage = (asked.get("stream_options") or {}).get("continuous_usage_stats")
        self._is_counted = False
        self._sorter = None if "reasoning_format" in asked else Sorter(model.thinking, in_thinking)
        self._after_marker = in_thinking
        self._began = self._free_at = 0.0

    async def fill(self) -> None:
        chunks = await self._events.more()
        self._take(chunks)
        if self._events.has_ended:
            self.close()
            if self.ending is None:
                raise self._model.link.failure(EOFError())
        elif len(chunks) > 64:  # with a backlog, nothing else here would let others run
            await asyncio.sleep(0)

    def pause(self) -> None:
        """Unless its reply has begun to arrive, which no later request could go on from."""
        self._take(self._events.arrived())
        if self.ending is None and not any(piece.replies for piece in self.pieces):
            self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._take(self._events.arrived())
            self._events.close()
            if self._model.pauses and self.ending is None and self._began:
                each = (time.monotonic() - self._began) / max(1, self.tokens)
                leaving = min(TOKENS_TO_LEAVE * each, LONGEST_LEAVING_SECONDS)
                self._free_at = time.monotonic() + leaving

    def abandon(self) -> None:
        self.is_open = False
        self._events.close()

    async def left(self) -> None:
        """Waits until the next request can have this one's slot, and so its KV cache."""
        if (seconds := self._free_at - time.monotonic()) > 0:
            await asyncio.sleep(seconds)

    def _take(self, chunks: list[Json]) -> None:
        self._began = self._began or time.monotonic()
        try:
            for chunk in chunks:
                self._sort(chunk)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise self._model.link.failure(error) from error

    def _sort(self, chunk: Json) -> None:
        if timings := chunk.get("timings"):
            self.last["timings"] = timings if self._keeps_timings else chunk.pop("timings")
            self._count_by(timings)
        if usage := chunk.get("usage"):
            self.usage = usage if self._keeps_usage else chunk.pop("usage")
            self.tokens, self._is_counted = int(usage["completion_tokens"]), True
        if not (choices := chunk.get("choices", ()) if usage else chunk["choices"]):
            return
        [choice] = choices
        if "message" in choice:  # a reply that was not streamed
            choice["delta"] = choice.pop("message")
            for index, call in enumerate(choice["delta"].get("tool_calls") or ()):
                call.setdefault("index", index)
        delta = choice["delta"]
        if choice.get("finish_reason"):
            self.ending = {k: v for k, v in choice.items() if k not in ("delta", "logprobs")}
            choice["finish_reason"] = None
        thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
        content = delta.get("content") or ""
        other = delta.get("tool_calls") or delta.get("function_call") or delta.get("refusal")
        if isinstance(content, list):  # parts, which are sent on unread
            content, other = "", content
        self.tokens += not self._is_counted and bool(thought or content or other)
        if thought:
            self._sorter, self._model.parses = None, True
        elif self._sorter and (content or other or self.ending):
            thought, content = self._split(delta, content, bool(other or self.ending))
        if thought:
            delta["reasoning"] = delta["reasoning_content"] = thought + ""
        replies = bool(other or content.strip())
        self.pieces.append(Piece(chunk, thought, content, replies, self.tokens))

    def _count_by(self, timings: Json) -> None:
        """llama.cpp's, which come with every token."""
        self.tokens, self._is_counted = timings["predicted_n"], True
        if not self.usage:
            cached = timings.get("cache_n", 0)
            self.usage = {
                "prompt_tokens": cached + timings["prompt_n"],
                "prompt_tokens_details": {"cached_tokens": cached},
            }

    def _split(self, delta: Json, text: str, last: bool) -> tuple[str, str]:
        """For an upstream that leaves the thinking in the content."""
        assert self._sorter
        parts = {"reasoning": "", "content": ""}
        for channel, part in self._sorter.feed(text, last):
            if channel == "markup":
                self._after_marker = True
            elif part := part.lstrip("\n") if self._after_marker else part:
                parts[channel] += part
                self._after_marker = False
        if parts["content"].strip():
            parts["content"] += "".join(part for _, part in self._sorter.feed("", last=True))
            self._sorter = None
        if parts["content"] != text:
            delta["content"] = parts["content"]
        return parts["reasoning"], parts["content"]
