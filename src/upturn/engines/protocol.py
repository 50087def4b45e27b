"""The engine boundary: submit a request, receive its token IDs as they come, cancel it."""

import queue
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from upturn.core.episode import GREEDY as GREEDY
from upturn.core.episode import Sampling as Sampling
from upturn.core.hashing import digest

FinishReason = Literal["stop", "length"]
TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class Request:
    """Several samples of one prompt.

    Samples are numbered, so that a resumed run can ask for just the ones it lacks.
    Requests with the same `group` share prefixes and are best kept on one worker.
    """

    prompt_ids: TokenIds
    max_tokens: int
    samples: Sequence[int] = (0,)
    sampling: Sampling = Sampling()
    seed: int = 0
    stop_ids: TokenIds = ()
    group: str = ""
    urgent: bool = False  # a trace under way waits for it, so it should not queue behind new ones
    begun: int = 0  # how many of the prompt's last tokens are the sample's own, written earlier

    def seed_of(self, sample: int) -> int:
        # Hashed, because servers give child i the seed plus i, and neighbours would overlap.
        return int(digest(self.seed, self.prompt_ids, sample)[:8], 16) >> 1

    def unbroken_seed(self, sample: int) -> int:
        """The seed with which it began, for an engine that can draw on as if with no break."""
        prompt_ids = self.prompt_ids[: len(self.prompt_ids) - self.begun]
        return replace(self, prompt_ids=prompt_ids).seed_of(sample)

    def finish_reason(self, last_id: int, num_generated: int) -> FinishReason | None:
        if last_id in self.stop_ids:
            return "stop"
        return "length" if num_generated >= self.max_tokens else None


@dataclass(frozen=True)
class Chunk:
    """The next tokens of one sample. Its last chunk has a finish reason.

    A stop token is included. `logprobs` are the model's own, before temperature and
    truncation, and None where the engine has none.
    """

    sample: int
    token_ids: TokenIds
    logprobs: tuple[float, ...] | None = None
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class EngineInfo:
    name: str
    identity: str  # a hash of the model's files, or of what a server says that it serves
    precision: str
    context: int | None = None  # a limit of the engine's own, beside the model's
    tuning: str = ""  # further settings that change its samples
    # It cannot share a running sample's keys with a probe, so a watched trace pauses for each.
    in_segments: bool = False
    as_text: bool = False  # it has no token IDs, and so tokenizes every prefix again
    visible_weights: str | None = None  # of a server: a hash of those that lie on this machine
    hides_weights: bool = False  # they might change while its identity stays the same
    reserves_budget: bool = False  # it sets room aside for all that a request may write
    omits_logprobs: bool = False  # a trace may lack log-probabilities that its probes still have


Listener = Callable[[Chunk | Exception], None]
Cancel = Callable[[], None]


class Engine(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    def submit(self, request: Request, listener: Listener) -> Cancel:
        """Start a request, from any thread, and return at once.

        The listener gets chunks until every sample has finished, or else one exception.
        It may be called on the engine's thread, so it must be quick and must not raise.
        """

    def close(self) -> None:
        """Fail whatever is in flight and release the model."""


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of two sequences' common prefix."""
    partings = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(partings, min(len(first), len(second)))


class Assembler:
    """Joins the chunks of one request into whole samples."""

    def __init__(self) -> None:
        self._chunks: dict[int, list[Chunk]] = {}

    def add(self, chunk: Chunk) -> Chunk | None:
        """The whole sample as one chunk, if this chunk ends it."""
        self._chunks.setdefault(chunk.sample, []).append(chunk)
        if chunk.finish_reason is None:
            return None
        chunks = self._chunks.pop(chunk.sample)
        token_ids = tuple(token for part in chunks for token in part.token_ids)
        logprobs = tuple(value for part in chunks for value in part.logprobs or ())
        complete = len(logprobs) == len(token_ids)
        return Chunk(chunk.sample, token_ids, logprobs if complete else None, chunk.finish_reason)


def stream(engine: Engine, requests: Sequence[Request]) -> Iterator[tuple[int, Chunk]]:
    """Each chunk as it comes, with its request's index. Leaving early cancels the rest."""
    events: queue.SimpleQueue[tuple[int, Chunk | Exception]] = queue.SimpleQueue()

    def listener_for(index: int) -> Listener:
        return lambda event: events.put((index, event))

    cancels: list[Cancel] = []
    try:
        for index, request in enumerate(requests):
            cancels.append(engine.submit(request, listener_for(index)))
        unfinished = sum(len(request.samples) for request in requests)
        while unfinished:
            index, event = events.get()
            if isinstance(event, Exception):
                raise event
            unfinished -= event.finish_reason is not None
            yield index, event
    finally:
        for cancel in cancels:
            cancel()


def generate(engine: Engine, requests: Sequence[Request]) -> list[list[Chunk]]:
    """The blocking batch: for each request, its whole samples in the order asked."""
    assemblers = [Assembler() for _ in requests]
    finished: dict[tuple[int, int], Chunk] = {}
    for index, chunk in stream(engine, requests):
        if whole := assemblers[index].add(chunk):
            finished[index, whole.sample] = whole
    return [
        [finished[index, sample] for sample in request.samples]
        for index, request in enumerate(requests)
    ]
