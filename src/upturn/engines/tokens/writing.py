"""A trace while it is written: read it at checkpoints, then let it finish or stop it."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from upturn.core.episode import CHECKPOINT_TOKENS, Writing, last_call
from upturn.core.errors import InputError
from upturn.engines.decoding import Decoder
from upturn.engines.protocol import Chunk, FinishReason
from upturn.engines.tokens.stream import Stream
from upturn.engines.tokens.trace import TokenTrace

MAX_CHECKPOINTS = 2048  # of one trace; each takes time and memory for all the tokens before it
_ENDS_A_PARAGRAPH = re.compile(r"\n[^\S\n]*\n\Z")

# Hears each token's text, and returns whether the response is to end there.
Watcher = Callable[[str], bool]
# From a sample, or its beginning, to its trace. A beginning comes with its tokens' text.
Build = Callable[[Chunk, Sequence[str] | None], TokenTrace]


class TokenWriting(Writing[TokenTrace]):
    def __init__(
        self,
        number: int,
        stream: Stream,
        build: Build,
        decoder: Decoder,
        before_waiting: Callable[["TokenWriting"], None],
        thinks: bool,
    ) -> None:
        self.number, self.stream = number, stream
        self.trace: TokenTrace | None = None  # once it has ended
        self.tokens = 0
        self.overshoot = 0  # written after the place at which it was stopped
        self.budget = stream.request.max_tokens  # less what its open probes have taken
        self.watcher: Watcher | None = None
        self._make, self._decoder, self._before_waiting = build, decoder, before_waiting
        self._in_segments, self._thinks = stream.in_segments, thinks
        self._pieces: list[str] = []

    def checkpoints(
        self, every: int = CHECKPOINT_TOKENS, cue: str | None = None
    ) -> Iterator[TokenTrace]:
        """Each lies at the last paragraph break of its stretch."""
        if every < 1:
            raise ValueError("Checkpoints must lie at least one token apart.")
        last = self.budget if cue else every * MAX_CHECKPOINTS
        if self.budget > last and not self.stream.open_ended:
            raise InputError(
                f"A trace may have {MAX_CHECKPOINTS:,} probes, and one every {every} of "
                f"{self.budget:,} tokens is more. Raise --probe-every, or lower --max-tokens."
            )
        while not (self.trace or self.stream.is_given) and self.tokens < last:
            if not self._read((self.tokens // every + 1) * every if self._in_segments else None):
                return
            if cue:
                place = self._start_of(cue)
            else:
                place = self.tokens if self.tokens % every == 0 else None
            if place:
                trace = self._beginning(place)
                if trace.thinks and not trace.end.in_think:
                    return
                yield trace if cue else self._beginning(_last_break(trace, place, every))

    def think_to(self, place: int, room: int) -> TokenTrace | None:
        if not self._thinks:
            return None
        place = max(min(place, last_call(room)), self.tokens + 1)
        end = min(place + CHECKPOINT_TOKENS, room)
        while self.tokens < place or not (self.tokens == end or self._at_paragraph_break):
            if self.trace or not self._read(end if self._in_segments else room):
                return None
        is_last = self.tokens >= (last_call(room) if self._at_paragraph_break else room)
        trace = self._beginning(self.tokens, "length" if is_last else None)
        if not trace.end.in_think:
            return None
        if self._in_segments:
            self.stream.wait_for_pause()
        return trace

    def finish(self) -> TokenTrace:
        if self.trace:
            return self.trace
        is_shortened = self.budget < self.stream.request.max_tokens
        while (self.watcher or is_shortened) and not self.trace and self._read(self.budget):
            pass
        if is_shortened and not self.trace and self.tokens >= self.budget:
            self.overshoot = self.stream.stop(self.tokens)
            self.trace = self._build(self._first(self.tokens, "length"), None)
        if not self.trace:
            self._before_waiting(self)
            whole = self.stream.whole(as_read=self.tokens > 0)
            self.tokens, self.trace = len(whole.token_ids), self._build(whole, None)
        return self.trace

    def stop(self) -> TokenTrace:
        """The engine frees its room. The store keeps what was read, and can go on from there."""
        if self.stream.is_given:
            return self.finish()
        if not self.trace:
            self.overshoot = self.stream.stop(self.tokens)
            self.trace = self._beginning(self.tokens)
        return self.trace

    def close(self) -> None:
        """Lets go of its episode, so that both are freed at once, and not by the collector."""
        self.stream.cancel()
        del self._make, self._before_waiting, self.watcher

    @property
    def _at_paragraph_break(self) -> bool:
        return bool(_ENDS_A_PARAGRAPH.search("".join(self._pieces[-4:])))

    def _read(self, pause_at: int | None) -> bool:
        """Read one token. Returns whether more may follow."""
        self._before_waiting(self)
        found = self.stream.token(self.tokens, pause_at)
        if not found or found[1] or found[0] in self.stream.request.stop_ids:
            return False
        self.tokens += 1
        self._pieces.append(self._decoder(found[0]))
        if self.watcher and self.watcher(self._pieces[-1]):
            self._end_as_if_finished()
        return not self.trace and self.tokens < self.budget

    def _end_as_if_finished(self) -> None:
        self.stream.cancel()
        read = self.stream.first(self.tokens)
        ids = (*read.token_ids, self.stream.request.stop_ids[0])
        logprobs = read.logprobs and (*read.logprobs, 0.0)
        whole = replace(read, token_ids=ids, logprobs=logprobs, finish_reason="stop")
        self.tokens, self.trace = len(ids), self._build(whole, None)

    def _build(self, sample: Chunk, pieces: Sequence[str] | None) -> TokenTrace:
        trace = self._make(sample, pieces)
        trace.number = self.number
        return trace

    def _beginning(self, count: int, reason: FinishReason | None = None) -> TokenTrace:
        return self._build(self._first(count, reason), self._pieces[:count])

    def _first(self, count: int, reason: FinishReason | None) -> Chunk:
        return replace(self.stream.first(count), finish_reason=reason)

    def _start_of(self, cue: str) -> int | None:
        """The token at which the cue begins, if the last token completes it."""
        last = self._pieces[-len(cue) :]
        text = "".join(last)
        begins = text.find(cue, max(0, len(text) - len(last[-1]) - len(cue) + 1))
        if begins < 0:
            return None
        ends = itertools.accumulate(map(len, last))
        return self.tokens - sum(end > begins for end in ends)


def _last_break(trace: TokenTrace, own_tokens: int, within: int) -> int:
    """Counted in the writing's own tokens, which are the trace's last."""
    inherited, within = trace.tokens - own_tokens, min(within, own_tokens, CHECKPOINT_TOKENS)
    return trace.transcript.last_break(within) - inherited
