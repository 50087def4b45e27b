"""Holds samples back until a server has room, so that waiting never counts as its silence."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Room:
    """For so many samples, and so many tokens between them. First come, first served."""

    def __init__(self, slots: int, tokens: int | None) -> None:
        self._slots, self._tokens = slots, tokens
        self._taken: list[int] = []
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def holding(self, tokens: int) -> AsyncIterator[None]:
        async with self._turn:
            while self._taken and not self._fits(tokens):
                self._freed.clear()
                await self._freed.wait()
            self._taken.append(tokens)
        try:
            yield
        finally:
            self._taken.remove(tokens)
            self._freed.set()

    def _fits(self, tokens: int) -> bool:
        within_context = self._tokens is None or sum(self._taken) + tokens <= self._tokens
        return len(self._taken) < self._slots and within_context
