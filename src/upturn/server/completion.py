"""One chat completion: its choices run on threads, and their events become a reply or a stream."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

from upturn.core.errors import EngineError, InputError, UpstreamError
from upturn.core.files import Json
from upturn.core.hashing import digest
from upturn.server.choice import EVENT, Choice, Finished, summary
from upturn.server.policy import Policy
from upturn.server.wire import ApiError, ChatRequest

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0

Event = tuple[int, Json | Finished | Exception]  # with its choice's index


class Completion:
    """Making one checks the request against the model. Nothing runs until `start`."""

    def __init__(
        self, policy: Policy, request: ChatRequest, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.request = request
        self.treatment = policy.treatment(request)
        self.finished: dict[int, Finished] = {}
        self.status = 499  # until it ends otherwise, the client has left
        self._loop = loop
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._early: list[Event | None] = []  # heard before the stream began
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": policy.corrector.backend.reasoner.checkpoint.name,
        }
        seed = secrets.randbits(63) if request.seed is None else request.seed
        seeds = [seed, *(int(digest(seed, index)[:15], 16) for index in range(1, request.n))]
        self._choices = [
            Choice(self.treatment, each, request, partial(self._show, index))
            for index, each in enumerate(seeds)
        ]

    def start(self, threads: Executor) -> None:
        def run(index: int) -> None:
            try:
                self._post((index, self._choices[index].run()))
            except Exception as error:
                self._post((index, error))

        for index in range(len(self._choices)):
            threads.submit(run, index)

    async def begun(self) -> None:
        """Waits for the first token, or for one silence."""
        self._early = [await anext(self._progress())]

    def abandon(self) -> None:
        for choice in self._choices:
            choice.abandon()

    async def reply(self) -> Json:
        async for _ in self._progress():
            pass
        choices = [
            {"index": index, "message": {"role": "assistant", **done.message}, **self._ending(done)}
            for index, done in sorted(self.finished.items())
        ]
        return {
            **self._head,
            "object": "chat.completion",
            "choices": choices,
            "usage": self.usage(),
            "upturn": choices[0]["upturn"],
        }

    async def stream(self) -> AsyncIterator[str]:
        def chunk(choices: list[Json], **more: Any) -> str:
            return _sse(
                {**self._head, "object": "chat.completion.chunk", "choices": choices, **more}
            )

        def delta(index: int, fields: Json) -> str:
            return chunk([{"index": index, "delta": fields, "finish_reason": None}])

        for index in range(self.request.n):
            yield delta(index, {"role": "assistant", "content": ""})
        try:
            async for event in self._progress():
                if event is None:
                    yield ": keep-alive\n\n"
                elif isinstance(event[1], Finished):
                    ending = self._ending(event[1])
                    yield chunk(
                        [{"index": event[0], "delta": {}, **ending}], upturn=ending["upturn"]
                    )
                elif isinstance(event[1], dict) and EVENT in event[1]:
                    yield chunk(
                        [{"index": event[0], "delta": {}, "finish_reason": None}], **event[1]
                    )
                elif isinstance(event[1], dict) and event[1]:
                    yield delta(event[0], event[1])
            if self.request.stream_options.include_usage:
                yield chunk([], usage=self.usage())
        except ApiError as error:  # the status line has gone, so the error goes in the stream
            yield _sse(error.body)
        yield "data: [DONE]\n\n"

    def usage(self) -> Json:
        usages = [done.response.usage for done in self.finished.values()]
        # The choices share their first prompt, which is billed once.
        prompt = sum(usage.prompt_tokens for usage in usages)
        prompt -= len(self.finished[0].response.prompt_ids) * (len(usages) - 1)
        generated = sum(done.generated_tokens for done in self.finished.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            # OpenAI's name for tokens that were generated, are billed, and are not shown.
            "completion_tokens_details": {
                "rejected_prediction_tokens": sum(usage.dropped_tokens for usage in usages)
            },
        }

    async def _progress(self) -> AsyncIterator[Event | None]:
        """Events until every choice has ended, and None after each silence."""
        while self._early:
            yield self._early.pop()
        while len(self.finished) < len(self._choices):
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    index, event = await self._events.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(event, Exception):
                error = as_api_error(event)
                self.status = error.status
                raise error
            if isinstance(event, Finished):
                self.finished[index] = event
            yield index, event
        self.status = 200

    def _ending(self, done: Finished) -> Json:
        upturn = summary(done.response, self.request.upturn.trace)
        return {"finish_reason": done.finish_reason, "logprobs": None, "upturn": upturn}

    def _show(self, index: int, fields: Json) -> None:
        if self.request.stream:
            self._post((index, fields))

    def _post(self, event: Event) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, InputError):
        code = "context_length_exceeded" if "context" in str(error) else "invalid_request"
        return ApiError(400, code, str(error))
    # Neither message reaches the log whole: another server's error may quote the prompt.
    if isinstance(error, EngineError):
        log.error("The engine failed: %.60s", str(error).partition(": ")[0])
        if isinstance(error, UpstreamError) and error.said:
            return ApiError(error.status, "upstream_error", error.said)
        return ApiError(502, "engine_error", "The engine failed. Try again.")
    log.error("A request failed with %s.", type(error).__name__)
    return ApiError(500, "internal_error", "The server failed.")


def _sse(event: Json) -> str:
    return f"data: {json.dumps(event)}\n\n"
