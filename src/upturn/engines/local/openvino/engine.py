"""The default on x86 processors: OpenVINO with int8 weights, in a batch that we schedule."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property

import torch

from upturn.engines.local import hardware
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.local.openvino.blocks import BLOCK_TOKENS, BlockCache, Prefix, blocks_for
from upturn.engines.local.openvino.export import converted, step_bytes
from upturn.engines.local.openvino.guessing import guess
from upturn.engines.local.openvino.steps import CHEAP_TOKENS, Draw, Span, Steps
from upturn.engines.local.openvino.tuning import Tuning, tuning_for
from upturn.engines.local.stepped import Job, SteppedEngine, is_urgent, outgrown
from upturn.engines.protocol import Chunk, EngineInfo, shared_length

MAX_ROWS = 128
STEP_TOKENS = 512  # prompt and generated tokens in one step; more is no faster
# To attend from several tokens, OpenVINO first unpacks the sequence's whole cache. So a guess
# needs a match one token longer each time that the cache grows by this share of the weights.
CACHE_SHARE_PER_MATCH = 1 / 50
LOOKAHEAD_PROMPTS = 256
# Most samples end far short of a long budget, so each is promised only this much more room. If
# too many outgrow that, the youngest are set aside and read again, which costs more than the larger
# batch gained. It is about the length of a small model's thinking.
GROWTH_TOKENS = 2048
# An urgent prompt with no more than this to read waits for nothing, or its prefix might be lost.
PROBE_TOKENS = 128


@dataclass(eq=False)
class Row:
    """One sample in the batch."""

    job: Job
    sample: int
    token_ids: list[int]  # prompt and response
    prefix: Prefix = field(default_factory=Prefix)

    @cached_property
    def seed(self) -> int:
        return self.job.request.unbroken_seed(self.sample)

    @property
    def written(self) -> int:
        return len(self.token_ids) - len(self.job.request.prompt_ids)

    @property
    def unread(self) -> int:
        return len(self.token_ids) - self.prefix.length

    @property
    def promised_tokens(self) -> int:
        return len(self.token_ids) + min(self.job.request.max_tokens - self.written, GROWTH_TOKENS)


class OpenVinoEngine(SteppedEngine):
    def __init__(self, checkpoint: LocalCheckpoint, tuning: Tuning | None = None) -> None:
        self._checkpoint = checkpoint
        self._tuning = tuning or tuning_for(checkpoint)
        self._rows: list[Row] = []  # oldest first
        self._set_aside: list[Row] = []
        self._steps: Steps | None = None
        self.weight_bytes_read = 0
        self.read_tokens = 0  # of prompts, and again of samples that were set aside
        super().__init__(
            EngineInfo(
                "openvino",
                checkpoint.fingerprint,
                self._tuning.precision,
                checkpoint.unstated_context,
                tuning=self._tuning.label,
            )
        )

    def _load(self) -> Steps:
        folder = converted(self._checkpoint, self._tuning.form)
        token_bytes = self._tuning.bytes_per_value * self._checkpoint.kv_values_per_token()
        fitting = hardware.kv_cache_bytes(torch.device("cpu")) // int(token_bytes * BLOCK_TOKENS)
        self._cache = BlockCache(min(fitting, MAX_ROWS * blocks_for(self._checkpoint.context)))
        self._step_bytes = step_bytes(self._checkpoint, folder)
        self._tokens_per_match = CACHE_SHARE_PER_MATCH * self._step_bytes / token_bytes
        return Steps(folder, self._cache.capacity, self._tuning.properties())

    def _unload(self) -> None:
        if self._steps:
            self._steps.close()
        self._rows, self._set_aside, self._steps = [], [], None

    def _idle(self) -> bool:
        return not (self._rows or self._set_aside)

    def _step(self) -> None:
        self._steps = self._steps or self._load()
        for row in [row for row in self._rows if row.job.cancelled]:
            self._remove(row)
        self._make_room()
        self._admit()
        if spans := self._spans():
            draws = [
                Draw(row.job.request.sampling, row.seed, row.job.request.begun + row.written)
                for row in spans
            ]
            drawn = self._steps.step(self._cache.take_copies(), list(spans.values()), draws)
            self.weight_bytes_read += self._step_bytes
            for (row, span), tokens in zip(spans.items(), drawn, strict=True):
                self._collect(row, span, tokens)

    def _remove(self, row: Row) -> None:
        self._rows.remove(row)
        self._cache.release(row.prefix)

    def _make_room(self) -> None:
        """For each row's newest token. A row that is set aside finds what is left of its prefix."""
        for row in self._rows.copy():
            while row in self._rows and not self._cache.grow(row.prefix, len(row.token_ids)):
                self._set_aside.insert(0, self._rows[-1])
                self._remove(self._rows[-1])

    def _admit(self) -> None:
        while self._set_aside and self._join(self._set_aside[0]):
            del self._set_aside[0]
        is_full = bool(self._set_aside)
        for prompt_ids in list(itertools.islice(self._waiting, LOOKAHEAD_PROMPTS)):
            samples, taken = self._wanted(prompt_ids), 0
            if is_full and samples and not is_urgent(samples):
                return  # the urgent ones wait in front
            for job, sample in samples:
                if self._is_being_read(row := Row(job, sample, list(prompt_ids))):
                    break
                if not self._join(row):
                    is_full = True
                    break
                taken += 1
                self.reused_tokens += row.prefix.length
            self._take(prompt_ids, taken)

    def _is_being_read(self, row: Row) -> bool:
        """Whether another row is about to compute a part of its prompt, which is worth the wait."""
        shared = (
            length
            for other in self._rows
            if other.unread > 1
            and (length := shared_length(other.token_ids, row.token_ids[:-1])) > other.prefix.length
        )
        return (most := max(shared, default=0)) > 0 and most > self._cache.find(
            row.token_ids
        ).length

    def _join(self, row: Row) -> bool:
        """Returns whether it need wait no longer."""
        request, size = row.job.request, len(row.token_ids)
        if blocks_for(size) > self._cache.capacity:
            row.job.fail(outgrown(request, self._cache.capacity * BLOCK_TOKENS))
        if row.job.cancelled:
            return True
        found = self._cache.find(row.token_ids[:-1])  # the last token is computed for its logits
        promised = sum(
            max(0, blocks_for(other.promised_tokens) - len(other.prefix.blocks))
            for other in self._rows
        )
        fits = (
            len(self._rows) < MAX_ROWS
            and sum(other.unread for other in self._rows) < STEP_TOKENS
            and self._cache.cost(found, row.promised_tokens) + promised <= self._cache.room
        )
        borrows = (
            request.urgent
            and size - found.length <= PROBE_TOKENS
            and self._cache.cost(found, size) <= self._cache.room
        )
        if self._rows and not (fits or borrows):
            return False
        row.prefix = self._cache.hold(found, size)
        self._rows.append(row)
        self.read_tokens += row.unread
        return True

    def _spans(self) -> dict[Row, Span]:
        """Rows with the least to read come first, so a long prompt holds up no other."""
        spans, left = {}, STEP_TOKENS
        spare = CHEAP_TOKENS - sum(row.unread for row in self._rows)
        for row in sorted(self._rows, key=lambda row: row.unread):
            start = row.prefix.length
            if not (token_ids := row.token_ids[start : start + left]):
                break
            guesses = self._guesses(row, spare // len(self._rows))
            token_ids += guesses
            blocks = row.prefix.blocks[: blocks_for(start + len(token_ids))]
            spans[row] = Span(token_ids, start, [block.index for block in blocks], len(guesses))
            left -= len(token_ids)
        return spans

    def _guesses(self, row: Row, most: int) -> list[int]:
        if (most := min(most, row.job.request.max_tokens - row.written - 1)) < 1:
            return []
        size = len(row.token_ids)
        guesses = guess(row.token_ids, most, 1 + int(size / self._tokens_per_match))
        return guesses if self._cache.grow(row.prefix, size + len(guesses)) else []

    def _collect(self, row: Row, span: Span, drawn: list[tuple[int, float]]) -> None:
        row.prefix.extend(span.token_ids[: len(span.token_ids) - span.guessed])
        if row.unread:
            return
        for place, (token, logprob) in enumerate(drawn, 1):
            row.token_ids.append(token)
            if place < len(drawn):  # it was guessed, and so is computed already
                row.prefix.extend([token])
            reason = row.job.request.finish_reason(token, row.written)
            row.job.emit(Chunk(row.sample, (token,), (logprob,), reason))
            if reason:
                self._remove(row)
                return
