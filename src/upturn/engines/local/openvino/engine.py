"""The default on x86 processors: OpenVINO GenAI, int8 weights, continuous batching."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch

from upturn.core.errors import EngineError
from upturn.engines.local import hardware
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.local.openvino.export import converted
from upturn.engines.local.openvino.pipeline import Pipeline, Progress
from upturn.engines.local.openvino.prefix_plan import PrefixPlan
from upturn.engines.local.openvino.tuning import Tuning, tuning_for
from upturn.engines.local.stepped import Sample, SteppedEngine, is_urgent, outgrown
from upturn.engines.protocol import Chunk, EngineInfo, TokenIds

BLOCK_TOKENS = 32  # fixed by OpenVINO on CPUs
MAX_ROWS = 128
STEP_TOKENS = 512  # prompt and generated tokens in one step; more is no faster
LOOKAHEAD_PROMPTS = 256
# Most samples end far short of a long budget, so each is promised only this much more room. If
# too many outgrow that, OpenVINO sets the youngest aside and later reads them again.
GROWTH_TOKENS = 1024
PROBE_BLOCKS = 4  # an urgent prompt that lacks no more than these borrows its trace's room


@dataclass
class Row:
    """One sample or, if it has several, a one-token run that puts their prompt in the cache.

    That leaves even the prompt's last, partial block there, which a running sample would
    write over.
    """

    samples: list[Sample]
    request_id: int
    prefilling: list[int] | None  # its prompt's blocks, until its first token arrives
    borrows: bool = False
    token_ids: list[int] = field(default_factory=list)  # those generated


class OpenVinoEngine(SteppedEngine):
    """Each sample is a request of its own, with its own seed and stream.

    Forking with `num_return_sequences` would share a prompt too, but gives samples only when all
    have ended, and sorted by probability.
    """

    def __init__(self, checkpoint: LocalCheckpoint, tuning: Tuning | None = None) -> None:
        self._checkpoint = checkpoint
        self._tuning = tuning or tuning_for(checkpoint)
        self._request_ids = itertools.count()
        self._rows: list[Row] = []
        self._pipeline: Pipeline | None = None
        super().__init__(
            EngineInfo(
                "openvino",
                checkpoint.fingerprint,
                "int8",
                checkpoint.unstated_context,
                tuning=self._tuning.label,
            )
        )

    def _load(self) -> Pipeline:
        folder = converted(self._checkpoint, self._tuning.form)
        token_bytes = self._tuning.bytes_per_value * self._checkpoint.kv_values_per_token()
        block_bytes = int(token_bytes * BLOCK_TOKENS)
        self._capacity_blocks = min(
            hardware.kv_cache_bytes(torch.device("cpu")) // block_bytes,
            MAX_ROWS * _blocks(self._checkpoint.context),
        )
        scheduler = {
            "num_kv_blocks": self._capacity_blocks,
            "max_num_batched_tokens": STEP_TOKENS,
            "enable_prefix_caching": True,
        }
        self._plan = PrefixPlan(BLOCK_TOKENS, self._capacity_blocks)
        return Pipeline(folder, scheduler, self._tuning.properties())

    def _unload(self) -> None:
        if self._pipeline:
            self._pipeline.close()
        self._rows, self._pipeline = [], None

    def _idle(self) -> bool:
        return not self._rows

    def _step(self) -> None:
        self._pipeline = self._pipeline or self._load()
        self._admit()
        if self._rows:
            progress = self._pipeline.step()
            rows, self._rows = self._rows, []
            for row in rows:
                if self._collect(row, progress[row.request_id]):
                    self._rows.append(row)
                else:
                    self._pipeline.cancel(row.request_id)

    def _admit(self) -> None:
        owners = (row for row in self._rows if not row.borrows)
        running = [(sample, len(row.token_ids)) for row in owners for sample in row.samples]
        # Little is queued for prefill, so that a request looks in the cache as late as it can.
        backlog = sum(row.prefilling is not None for row in self._rows) * BLOCK_TOKENS
        for prompt_ids in list(itertools.islice(self._waiting, LOOKAHEAD_PROMPTS)):
            if _blocks(len(prompt_ids) + 1) > self._capacity_blocks:
                for job, _ in self._waiting.pop(prompt_ids):
                    job.fail(outgrown(job.request, self._capacity_blocks * BLOCK_TOKENS))
                continue
            joining = self._wanted(prompt_ids)[:MAX_ROWS]
            blocks = self._plan.blocks(prompt_ids)
            borrows = is_urgent(joining) and self._plan.num_missing(blocks) <= PROBE_BLOCKS
            if backlog >= STEP_TOKENS or not (
                borrows or not running or self._fits(joining, running)
            ):
                break
            while len(joining) > 1 and not self._fits(joining, []):
                joining.pop()
            if self._plan.must_wait(blocks) or not self._take(prompt_ids, len(joining)):
                continue
            cached = self._plan.start(blocks)
            self._add(joining, blocks, borrows)
            running += [(sample, 0) for sample in joining if not borrows]
            backlog += len(prompt_ids) - cached
            self.reused_tokens += cached + (len(joining) - 1) * (len(prompt_ids) - 1)

    def _fits(self, joining: list[Sample], running: list[tuple[Sample, int]]) -> bool:
        """`running` has the tokens that each has written. Whole blocks of a prompt are shared."""
        samples = running + [(sample, 0) for sample in joining]
        needed = 0
        prompts: set[TokenIds] = set()
        for (job, _), written in samples:
            prompts.add(job.request.prompt_ids)
            promised = min(job.request.max_tokens, written + GROWTH_TOKENS)
            needed += _blocks(len(job.request.prompt_ids) % BLOCK_TOKENS + promised)
        needed += sum(len(prompt_ids) // BLOCK_TOKENS for prompt_ids in prompts)
        return len(samples) <= MAX_ROWS and needed <= self._capacity_blocks

    def _add(self, samples: list[Sample], prefilling: list[int] | None, borrows: bool) -> None:
        job, sample = samples[0]
        request, sampling = job.request, job.request.sampling
        config: dict[str, Any] = {
            "max_new_tokens": request.max_tokens if len(samples) == 1 else 1,
            "stop_token_ids": list(request.stop_ids),
            "ignore_eos": not request.stop_ids,
            "logprobs": 1,  # without it they are those of the truncated distribution
        }
        if sampling.temperature > 0:
            config.update(
                do_sample=True,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k,
                rng_seed=request.seed_of(sample),
            )
        row = Row(samples, next(self._request_ids), prefilling, borrows)
        assert self._pipeline
        self._pipeline.add(row.request_id, request.prompt_ids, config)
        self._rows.append(row)

    def _collect(self, row: Row, progress: Progress) -> bool:
        """Pass on what a row has produced. Returns whether it is still running."""
        (job, sample), status = row.samples[0], progress.status
        if status == "IGNORED":  # OpenVINO ends such a request without raising
            job.fail(outgrown(job.request, self._capacity_blocks * BLOCK_TOKENS))
            self._plan.abandon(row.prefilling or [])
            return False
        if row.prefilling is not None and progress.token_ids:
            self._plan.finish(row.prefilling)
            row.prefilling = None
        if len(row.samples) > 1:
            for each in row.samples if status != "RUNNING" else ():
                self._add([each], None, row.borrows)
            return status == "RUNNING"
        if job.cancelled and row.prefilling is None:
            return False
        for token, logprob in zip(progress.token_ids, progress.logprobs, strict=True):
            if (len(job.request.prompt_ids) + len(row.token_ids)) % BLOCK_TOKENS == 0:
                # What a row has written is cached too, which its probes and endings will find.
                self._plan.finish(self._plan.blocks((*job.request.prompt_ids, *row.token_ids)))
            row.token_ids.append(token)
            reason = job.request.finish_reason(token, len(row.token_ids))
            job.emit(Chunk(sample, (token,), (logprob,), reason))
            if reason:
                return False
        if status != "RUNNING":
            job.fail(EngineError("OpenVINO ended a sample before its stop token or its budget."))
        return status == "RUNNING"


def _blocks(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)
