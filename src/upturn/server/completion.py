"""One chat completion. Its choices run on threads, and write into one reply."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Protocol

from upturn.core.episode import Decision
from upturn.core.files import Json
from upturn.core.response import Response
from upturn.server.holdout.ledger import Ledger
from upturn.server.policy import Treatment

_PUBLIC = (
    *("gate_score", "corrected", "action", "cut", "reason", "answer", "answer_source"),
    *("strategy", "confidence", "candidates", "lacks", "usage"),
)


@dataclass(frozen=True)
class Finished:
    decision: Decision
    response: Response
    ending: Json  # the choice's `finish_reason`, and whatever else its last chunk has
    usage: Json  # in OpenAI's shape
    is_empty: bool
    shared_prompt_tokens: int  # of `usage`, those that all choices have in common
    empty_content: str | None = ""
    undone: dict[str, str] = field(default_factory=dict)
    last: Json = field(default_factory=dict)  # fields of the upstream's, beside its choices


class Choice(Protocol):
    def run(self) -> Finished:
        """On a thread."""

    def abandon(self) -> None:
        """On the event loop. If it is still running, it then ends."""


@dataclass(frozen=True)
class Completion:
    treatment: Treatment
    ledger: Ledger
    choices: Sequence[Choice]

    async def run(self, threads: Executor) -> list[Finished]:
        loop = asyncio.get_running_loop()
        try:
            finished = await asyncio.gather(
                *(loop.run_in_executor(threads, c.run) for c in self.choices)
            )
        finally:
            for choice in self.choices:
                choice.abandon()
        return [self._told(each) for each in finished]

    def _told(self, done: Finished) -> Finished:
        """Chat has no answer, whatever numbers it holds."""
        if not self.treatment.is_chat or done.response.reason in ("sure", "finished"):
            return done
        return replace(done, response=replace(done.response, answer=None, answer_source="none"))

    def summary(self, done: Finished, whole: bool) -> Json:
        """The `upturn` object of a choice."""
        fields, draw = done.response.to_dict(), self.treatment.draw
        if not whole:
            for candidate in fields["candidates"]:
                del candidate["text"]
            fields = {name: fields[name] for name in _PUBLIC}
        return {**fields, "held_out": bool(draw and draw.is_held), "undone": done.undone}


def usage_of(finished: Sequence[Finished]) -> Json:
    """The choices share their prompt, which is billed once."""
    first = finished[0]
    if "completion_tokens" not in first.usage:  # an upstream that counts nothing
        return first.usage
    prompt = sum(each.usage["prompt_tokens"] - each.shared_prompt_tokens for each in finished)
    prompt += first.shared_prompt_tokens
    generated = sum(each.usage["completion_tokens"] for each in finished)
    details = [each.usage.get("completion_tokens_details") or {} for each in finished]
    totals = {name: sum(each.get(name) or 0 for each in details) for name in details[0]}
    counts = {"prompt_tokens": prompt, "completion_tokens": generated}
    return (
        first.usage
        | counts
        | {"total_tokens": prompt + generated, "completion_tokens_details": totals}
    )
