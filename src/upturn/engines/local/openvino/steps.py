"""Runs the model one step at a time, in a child process.

There its weights can have huge pages, and its death for lack of memory is not ours.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from upturn.core.child import Child, serve
from upturn.core.files import Json
from upturn.engines.local.openvino.sampling import draw
from upturn.engines.protocol import Sampling

# Up to here a step's time goes on reading the weights, so guesses that fill it cost little.
CHEAP_TOKENS = 4


class Span(NamedTuple):
    """The tokens of one sequence that a step computes."""

    token_ids: Sequence[int]
    start: int  # the tokens before them are in the cache
    blocks: Sequence[int]  # of the whole sequence, to its end and no further
    guessed: int = 0  # how many of the last tokens are only guesses

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Draw(NamedTuple):
    """How to sample after a span."""

    sampling: Sampling
    seed: int
    number: int  # of the token in its sample


class Steps(Child):
    def __init__(self, folder: Path, num_blocks: int, properties: Json) -> None:
        settings = {"folder": str(folder), "num_blocks": num_blocks, "properties": properties}
        # Every step streams all the weights, which is quicker from huge pages.
        super().__init__(__name__, settings, {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})

    def step(
        self, copies: Sequence[tuple[int, int]], spans: Sequence[Span], draws: Sequence[Draw]
    ) -> list[list[tuple[int, float]]]:
        """For each span, the tokens that follow and their log-probabilities.

        There is one, and one more for each guess that proves right.
        """
        plain = [(astuple(sampling), seed, number) for sampling, seed, number in draws]
        return list(self.ask([copies, spans, plain]))


def following(
    span: Span, logits: np.ndarray, sampling: Sequence[Any], seed: int, number: int
) -> Iterator[tuple[int, float]]:
    """A token is drawn as if nothing had been guessed, so guessing cannot change a sample.

    Only if it equals the guess are the next logits those that follow it.
    """
    guesses = span.token_ids[len(span.token_ids) - span.guessed :]
    for place, guessed in enumerate([*guesses, None]):
        uniform = np.random.default_rng([seed, number + place]).random()
        token, logprob = draw(logits[place], uniform, *sampling)
        yield token, logprob
        if token != guessed:
            return


def _steps(orders: Iterator[Any], folder: str, num_blocks: int, properties: Json) -> Iterator[Any]:
    from upturn.engines.local.openvino.model import PagedModel

    model = PagedModel(Path(folder), num_blocks, properties)
    for copies, fields, draws in orders:
        for source, target in copies:
            model.copy_block(source, target)
        spans = [Span(*each) for each in fields]
        yield [
            list(following(span, logits, *how))
            for span, logits, how in zip(spans, model.logits(spans), draws, strict=True)
        ]


if __name__ == "__main__":
    serve(_steps)
