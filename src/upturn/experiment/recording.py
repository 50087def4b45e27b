"""Writes down a model's numbered samples, with their probes, as the rows of a trace table."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from upturn.common.parallel import IN_FLIGHT, parallel_map
from upturn.common.progress import stage
from upturn.engines.protocol import GREEDY, Request
from upturn.method.actions import PROBE_TOKENS
from upturn.sampling.episode import Episode
from upturn.sampling.models import Models
from upturn.sampling.trace import Decision, Probe, Trace
from upturn.sampling.writing import CHECKPOINT_TOKENS, Writing
from upturn.storage.table import Row, Sample
from upturn.tasks.questions import Question
from upturn.tasks.verify import Grader

NEVER_GIVEN = "(the gold answer, which no sample gave)"


@dataclass(frozen=True)
class Recording:
    """Every strategy draws on these very samples, so the store serves them both ways."""

    models: Models
    questions: Sequence[Question]
    samples: int
    quick: int = 2  # of a model that thinks; any other has one, which is greedy
    probe_every: int | None = CHECKPOINT_TOKENS
    at_once: int = IN_FLIGHT  # traces

    def cost(self) -> str:
        traces = [(q, is_quick, n) for q in self.questions for is_quick, n in self._wanted(q)]
        new = [each for each in traces if not self.models.source.stored(self._request(*each))]
        budget = self.models.recipe.max_tokens
        probes = budget // (self.probe_every or budget + 1) + 1
        return (
            f"{len(self.questions)} questions need {len(traces):,} traces, and {len(new):,} of "
            f"them are not stored yet. Those take at most {len(new) * budget:,} tokens, and as a "
            f"rule far fewer. A trace also gets up to {probes} probes of {PROBE_TOKENS} tokens."
        )

    def rows(self, verify: Grader, goes_on: Callable[[], bool] = lambda: True) -> list[Row]:
        """Once `goes_on` says no, traces stop at their next probe, and the store keeps them.

        The rows then end before the first question that lacks a sample.
        """
        wanted = [(q, *each) for q in self.questions for each in self._wanted(q)]

        def sample(each: tuple[Question, bool, int]) -> Sample | None:
            return self._sample(*each, goes_on) if goes_on() else None

        with stage("Sampling", len(wanted), self.models.meter):
            # Samples are small, and a long trace would otherwise leave the batch nearly empty.
            samples = iter(list(parallel_map(sample, wanted, self.at_once, held=len(wanted))))
        rows = []
        for question in self.questions:
            own = list(itertools.islice(samples, len(self._wanted(question))))
            if None in own:
                break
            rows.append(self._row(question, list(filter(None, own)), verify))
        return rows

    def _thinks(self, question: Question) -> bool:
        prompt = self.models.reasoner.prompt(question.text)
        return prompt.ids != prompt.ids_without_thinking

    def _wanted(self, question: Question) -> list[tuple[bool, int]]:
        """Whether each is quick, and its number."""
        varies, thinks = self.models.recipe.temperature > 0, self._thinks(question)
        quick = self.quick if thinks and varies else min(self.quick, thinks or varies)
        return [(False, n) for n in range(self.samples if varies else 1)] + [
            (True, n) for n in range(quick)
        ]

    def _request(self, question: Question, is_quick: bool, number: int) -> Request:
        episode = self._episode(question, number)
        return self._draft(episode, is_quick).stream.request

    def _episode(self, question: Question, number: int) -> Episode:
        prompt = self.models.reasoner.prompt(question.text)
        return Episode(self.models, prompt, str.__eq__, lambda _: number)

    @staticmethod
    def _draft(episode: Episode, is_quick: bool) -> Writing:
        return episode.draft(not is_quick, GREEDY if is_quick and not episode.thinks else None)

    def _sample(
        self, question: Question, is_quick: bool, number: int, goes_on: Callable[[], bool]
    ) -> Sample | None:
        probes: list[tuple[Probe, int]] = []  # with their tokens
        check = None

        def record(episode: Episode) -> Decision:
            nonlocal check

            def probe(trace: Trace) -> None:
                before = episode.spent
                probes.append((episode.probe(trace), episode.spent - before))

            writing, every = self._draft(episode, is_quick), self.probe_every
            for trace in writing.checkpoints(every) if every and not is_quick else ():
                probe(trace)
                if not goes_on():
                    return Decision(writing.stop())
            if (whole := writing.finish()).answer is None:
                probe(whole)
            else:
                probes.append((Probe(whole, None), 0))
                check = episode.check(whole) if is_quick else None
            return Decision(whole)

        trace = self._episode(question, number).run(record).trace
        if trace.ending == "stopped":
            return None
        return Sample(
            answer=trace.answer,
            tokens=trace.tokens,
            cut_off=trace.ending == "cut_off",
            guessed=trace.answer_source == "guessed",
            mean_logprob=trace.mean_logprob,
            check=check and round(check, 7),
            probes=[probe.answer for probe, _ in probes],
            probe_tokens=[tokens for _, tokens in probes],
            probe_logprobs=[p.logprobs and [round(x, 7) for x in p.logprobs] for p, _ in probes],
            probe_texts=[probe.said for probe, _ in probes],
        )

    def _row(self, question: Question, samples: list[Sample], verify: Grader) -> Row:
        """Equal answers get one spelling, and the gold one is spelled as the model did."""
        spellings: dict[str | None, str | None] = {None: None}
        distinct: dict[str, bool] = {}  # whether each is right
        for answer in (each for s in samples for each in (s.answer, *s.probes)):
            if answer is not None and answer not in spellings:
                right = bool(question.gold) and verify(answer, question.gold)
                equals = (
                    other
                    for other, also in distinct.items()
                    if also == right and (right or verify.same(answer, other))
                )
                spellings[answer] = spelling = next(equals, answer)
                distinct[spelling] = right
        for sample in samples:
            sample.answer = spellings[sample.answer]
            sample.probes = [spellings[answer] for answer in sample.probes]
        full = sum(not is_quick for is_quick, _ in self._wanted(question))
        gold = next(filter(distinct.get, distinct), NEVER_GIVEN)
        return Row(
            id=question.id,
            model=self.models.reasoner.checkpoint.name,
            answer=gold if question.gold else None,
            probe_every=self.probe_every,
            samples=samples[:full],
            quick=samples[full:],
            thinks=self._thinks(question),
            budget=self.models.recipe.max_tokens,
        )
