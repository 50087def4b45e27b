"""The requests that a benchmark times."""

import json
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from upturn.core.config import PRESETS, SMOL_REASONER, THINKING_REASONER
from upturn.core.episode import Sampling
from upturn.core.errors import InputError
from upturn.engines.chat import Chat
from upturn.engines.protocol import Request
from upturn.engines.tokenizer import Tokenizer

NEIGHBOURS = 24  # a cut's suffixes take their lengths from this many recorded at the nearest cuts


LONE_CONTEXT = 1024
# Each keeps a small model thinking for longer than that context.
LONE_QUESTIONS = (
    "How many whole numbers from 1 to 5,000 are divisible by exactly two of 4, 6 and 15?",
    "A fair die is rolled until the total passes 10. What is the likeliest final total, and why?",
    "A triangle has sides 13, 20 and 21. How far apart are its incentre and its circumcentre?",
    "In how many ways can a strip of 3 by 8 squares be covered with dominoes?",
)


@dataclass(frozen=True)
class Workload(ABC):
    model: str
    sampling: Sampling
    shapes: dict[float, tuple[int, int, int]]  # by the least operations a second that each needs
    # The rest of a benchmark's time goes to converting and loading.
    engine_minutes: float
    baseline_minutes: float
    peer_minutes: float  # of generating, for each setting of llama.cpp
    times_every_engine: bool
    in_turn: ClassVar[bool] = False

    @abstractmethod
    def requests(
        self, tokenizer: Tokenizer, rollouts: int, cuts: int, suffixes: int
    ) -> list[Request]:
        """They have no stop token, so that every engine does the same work."""


class Lone(Workload):
    """Real questions, one at a time, with thinking. `rollouts` says how many."""

    in_turn = True

    def requests(
        self, tokenizer: Tokenizer, rollouts: int, cuts: int, suffixes: int
    ) -> list[Request]:
        if (cuts, suffixes) != (1, 1) or rollouts > len(LONE_QUESTIONS):
            raise InputError(
                f"The lone workload has no cuts or suffixes, and {len(LONE_QUESTIONS)} questions."
            )
        chat = Chat(tokenizer, think=True)
        prompts = (chat.prompt_ids([{"role": "user", "content": q}]) for q in LONE_QUESTIONS)
        return [Request(ids, LONE_CONTEXT - len(ids), [0], self.sampling) for ids in prompts][
            :rollouts
        ]


@dataclass(frozen=True)
class Rescues(Workload):
    """G cuts by M suffixes on shared prefixes, at lengths recorded from a real run."""

    lengths: str  # a file that benchmarks/lengths.py wrote

    def requests(
        self, tokenizer: Tokenizer, rollouts: int, cuts: int, suffixes: int
    ) -> list[Request]:
        """Token IDs are arbitrary, since a dense model's cost does not depend on them."""
        recorded = json.loads(Path(__file__).with_name(self.lengths).read_text())
        rng, vocabulary_size = random.Random(0), len(tokenizer)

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


_THINKING = Sampling(*(PRESETS["thinking"][name] for name in ("temperature", "top_k", "top_p")))
WORKLOADS: dict[str, Workload] = {
    "rescue": Rescues(
        SMOL_REASONER,
        Sampling(),
        lengths="rescue.json",
        shapes={1e13: (16, 8, 8), 1e12: (1, 4, 8), 0: (1, 3, 4)},
        engine_minutes=9,
        baseline_minutes=6,
        peer_minutes=0,
        times_every_engine=True,
    ),
    "thinking": Rescues(
        THINKING_REASONER,
        _THINKING,
        lengths="thinking.json",
        shapes={1e13: (16, 8, 8), 8e11: (2, 8, 6), 0: (1, 8, 8)},
        engine_minutes=14,
        baseline_minutes=2.5,
        peer_minutes=2,
        times_every_engine=False,
    ),
    "lone": Lone(
        THINKING_REASONER,
        _THINKING,
        shapes={1e12: (4, 1, 1), 0: (1, 1, 1)},
        engine_minutes=8,
        baseline_minutes=1,
        peer_minutes=8,
        times_every_engine=False,
    ),
}


def mean_context(requests: Sequence[Request]) -> float:
    """The tokens that a generated token attends to."""
    contexts = [len(request.prompt_ids) + (request.max_tokens - 1) / 2 for request in requests]
    return float(np.average(contexts, weights=[request.max_tokens for request in requests]))
