"""One sample's tokens: first what the store knows, then what the engine adds."""

import threading
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from upturn.core.errors import UpturnError
from upturn.core.meter import Meter
from upturn.engines.protocol import Cancel, Chunk, Engine, EngineInfo, FinishReason, Request
from upturn.engines.store.samples import Samples

# If an engine reserves each budget, a sample with none but the context would keep all others
# waiting. So it is asked for this much, and then for as much again as it has written.
FIRST_STRETCH_TOKENS = 2048
# A running sample is stored after so many more tokens, or such a share, which a kill can lose.
SAVING_TOKENS, SAVING_SHARE = 64, 1 / 32


@dataclass(frozen=True)
class Source:
    engine: Engine
    samples: Samples | None = None
    meter: Meter = field(default_factory=Meter)

    @property
    def info(self) -> EngineInfo:
        """The engine's, with the identity under which its samples are stored."""
        return self.samples.info if self.samples else self.engine.info

    def stored(self, request: Request) -> list[Chunk]:
        """Those of its samples that need no more generation."""
        known = self.samples.known(request) if self.samples else []
        return [whole for whole in known if whole.finish_reason]

    def wholes(self, requests: Sequence[Request]) -> list[list[Chunk]]:
        """For each request, its whole samples in the order asked. They are written together."""
        streams = [[Stream(self, replace(r, samples=(s,))) for s in r.samples] for r in requests]
        with ExitStack() as running:
            for stream in (stream for of_request in streams for stream in of_request):
                running.callback(stream.cancel)
                stream.start()
            return [[stream.whole() for stream in of_request] for of_request in streams]


class Stream:
    """One thread reads it. A finished sample is on disk before that thread hears of its end."""

    def __init__(
        self, source: Source, request: Request, given: Chunk | None = None, open_ended: bool = False
    ) -> None:
        """The request has one sample. A `given` one is neither generated nor stored."""
        self.request = request
        self.open_ended, self.is_given = open_ended, given is not None
        self.in_segments = source.engine.info.in_segments
        self._source = source
        [self._sample] = request.samples
        stored = source.samples.known(request) if source.samples and not given else []
        known = given or next(iter(stored), Chunk(self._sample, ()))
        self._ids = list(known.token_ids)
        # In the store's precision, so that a resumed run decides on the very same figures.
        self._logprobs = array("f", known.logprobs or ())
        self._reason: FinishReason | None = known.finish_reason
        self._num_known = self._num_saved = len(self._ids)
        self._stored: Chunk | None = None
        self._changed = threading.Condition()
        self._error: Exception | None = None
        self._running = self._pausing = self._cancelled = False
        self._cancel: Cancel = lambda: None
        self._stop_clock: Callable[[], None] = lambda: None
        if self._reason and not request.urgent:
            source.meter.count(free=1)

    @property
    def written(self) -> int:
        return len(self._ids)

    def start(self, pause_at: int | None = None) -> None:
        """Have the engine write on, unless it is writing or the sample has ended."""
        with self._changed:
            if self._running or self._reason or self._error or self._cancelled:
                return
            self._running, written = True, tuple(self._ids)
        budget = self.request.max_tokens
        end = min(pause_at or budget, budget)
        if self.open_ended and self._source.engine.info.reserves_budget:
            end = min(end, max(FIRST_STRETCH_TOKENS, 2 * len(written)))
        self._pausing = end < budget
        rest = replace(
            self.request,
            prompt_ids=self.request.prompt_ids + written,
            max_tokens=end - len(written),
            begun=len(written),
            urgent=self.request.urgent or len(written) > self._num_known,
        )
        self._stop_clock = self._source.meter.start("engine")
        self._cancel = self._source.engine.submit(rest, self._receive)

    def token(self, index: int, pause_at: int | None = None) -> tuple[int, bool] | None:
        """Waits for a token, and says whether it is a stop token. None is past the end."""
        while True:
            with self._changed:
                if self._error:
                    raise self._error
                if index < len(self._ids):
                    is_last = self._reason == "stop" and index + 1 == len(self._ids)
                    return self._ids[index], is_last
                if self._reason:
                    return None
                if self._running:
                    self._changed.wait()
                    continue
            self.start(pause_at)

    def wait_for_pause(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._error or not self._running)
            if self._error:
                raise self._error

    def whole(self, as_read: bool = False) -> Chunk:
        """If another run stored this sample first, it is theirs, unless ours has been read."""
        while not self._reason:
            self.start()
            self.wait_for_pause()
        if self._stored and not as_read:
            return self._stored
        return replace(self.first(len(self._ids)), finish_reason=self._reason)

    def first(self, count: int) -> Chunk:
        with self._changed:
            has_logprobs = count and len(self._logprobs) == len(self._ids)
            logprobs = tuple(self._logprobs[:count]) if has_logprobs else None
            return Chunk(self._sample, tuple(self._ids[:count]), logprobs)

    def stop(self, count: int) -> int:
        """Keep so many tokens, to go on from later. Returns how many more the engine wrote."""
        self.cancel()
        if self._source.samples and count and not self._reason:
            self._source.samples.keep(self.request, self.first(count))
        return max(0, len(self._ids) - max(count, self._num_known))

    def cancel(self) -> None:
        self._cancel()
        self._cancel = lambda: None  # the engine's refers back to this stream
        self._stop_clock()
        with self._changed:
            self._cancelled = True

    def fail(self, error: Exception) -> None:
        """From any thread. The reader gets the error."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def _receive(self, event: Chunk | Exception) -> None:
        if isinstance(event, Exception):
            self.fail(event)
            return
        with self._changed:
            if self._cancelled:
                return
            self._ids += event.token_ids
            self._logprobs.extend(event.logprobs or ())
            self._count(len(event.token_ids), len(event.token_ids))
            try:
                if event.finish_reason:
                    self._end_request(event.finish_reason)
                else:
                    self._save_now_and_then()
            except UpturnError as error:
                self._error = error
            self._changed.notify_all()

    def _save_now_and_then(self) -> None:
        due = self._num_saved + max(SAVING_TOKENS, SAVING_SHARE * self._num_saved)
        if self._source.samples and len(self._ids) >= due:
            self._num_saved = len(self._ids)
            self._source.samples.keep(self.request, self.first(self._num_saved), archived=False)

    def _end_request(self, reason: FinishReason) -> None:
        self._running = False
        self._stop_clock()
        left = self.request.max_tokens - len(self._ids)
        paused = self._pausing and reason == "length"
        written = replace(self.first(len(self._ids)), finish_reason=None if paused else reason)
        if self._source.samples:
            kept = self._source.samples.keep(self.request, written, archived=not paused)
            self._stored = None if paused else kept
        if not paused:
            self._count(0, left + self._num_known, samples=1)
            self._reason = reason

    def _count(self, tokens: int, of_budget: int, samples: int = 0) -> None:
        # Progress is measured in full samples, beside which a probe is nothing.
        work = samples if self.open_ended else of_budget / self.request.max_tokens
        self._source.meter.count(tokens, samples, 0 if self.request.urgent else work)
