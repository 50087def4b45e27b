"""G cuts by M suffixes on shared prefixes, at lengths recorded from a real run."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from upturn.core.config import PRESETS, SMOL_REASONER, THINKING_REASONER
from upturn.core.episode import Sampling
from upturn.engines.protocol import Request

NEIGHBOURS = 24  # a cut's suffixes take their lengths from this many recorded at the nearest cuts


@dataclass(frozen=True)
class Workload:
    model: str
    lengths: str  # a file that benchmarks/lengths.py wrote
    sampling: Sampling
    shapes: dict[float, tuple[int, int, int]]  # by the least operations a second that each needs
    # The rest of a benchmark's time goes to converting and loading.
    engine_minutes: float
    baseline_minutes: float
    times_every_engine: bool

    def requests(
        self, vocabulary_size: int, rollouts: int, cuts: int, suffixes: int
    ) -> list[Request]:
        """A request for each suffix, with no stop token, so that every engine does the same work.

        Token IDs are arbitrary, since a dense model's cost does not depend on them.
        """
        recorded = json.loads(Path(__file__).with_name(self.lengths).read_text())
        rng = random.Random(0)

        def tokens(count: int) -> tuple[int, ...]:
            return tuple(rng.randrange(vocabulary_size) for _ in range(count))

        def spread(values: list, count: int) -> list:
            """Evenly spaced quantiles, so that a few values stand for them all."""
            return [values[int(i)] for i in (np.arange(count) + 0.5) * len(values) / count]

        system, turn = tokens(recorded["shared_prompt_tokens"]), tokens(recorded["turn_tokens"])
        failed = [
            rollout for rollout in recorded["failed_rollouts"] if len(rollout["cuts"]) >= cuts
        ]
        failed = sorted(
            failed or recorded["failed_rollouts"], key=lambda rollout: rollout["cuts"][-1]
        )
        requests = []
        for group, rollout in enumerate(spread(failed, rollouts)):
            prompt = system + tokens(rollout["prompt_tokens"] - len(system))
            response = tokens(rollout["cuts"][-1])
            for cut in spread(rollout["cuts"], min(cuts, len(rollout["cuts"]))):
                nearest = sorted(
                    recorded["cut_and_suffix_tokens"], key=lambda pair: abs(pair[0] - cut)
                )
                lengths = spread(sorted(length for _, length in nearest[:NEIGHBOURS]), suffixes)
                rng.shuffle(lengths)
                ids, budget = prompt + response[:cut] + turn, recorded["max_tokens"] - cut
                requests += [
                    Request(ids, min(length, budget), [sample], self.sampling, group=str(group))
                    for sample, length in enumerate(lengths)
                ]
        return requests


WORKLOADS = {
    "rescue": Workload(
        SMOL_REASONER,
        "rescue.json",
        Sampling(),
        shapes={1e13: (16, 8, 8), 1e12: (1, 4, 8), 0: (1, 3, 4)},
        engine_minutes=9,
        baseline_minutes=6,
        times_every_engine=True,
    ),
    "thinking": Workload(
        THINKING_REASONER,
        "thinking.json",
        Sampling(*(PRESETS["thinking"][name] for name in ("temperature", "top_k", "top_p"))),
        shapes={1e13: (16, 8, 8), 8e11: (2, 8, 6), 0: (1, 8, 8)},
        engine_minutes=14,
        baseline_minutes=2.5,
        times_every_engine=False,
    ),
}


def mean_context(requests: Sequence[Request]) -> float:
    """The tokens that a generated token attends to."""
    contexts = [len(request.prompt_ids) + (request.max_tokens - 1) / 2 for request in requests]
    return float(np.average(contexts, weights=[request.max_tokens for request in requests]))
