"""Writes down a model's numbered samples, with their probes, as the rows of a trace table."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from upturn.answers.groups import Groups
from upturn.answers.verify import Grader
from upturn.core.episode import GREEDY, Decision, Probe
from upturn.core.parallel import parallel_map
from upturn.core.progress import stage
from upturn.engines.protocol import Request
from upturn.engines.tokens.backend import Backend
from upturn.engines.tokens.episode import TokenEpisode
from upturn.engines.tokens.trace import TokenTrace
from upturn.engines.tokens.writing import TokenWriting
from upturn.lab.questions.reading import Question
from upturn.lab.replay.table import Row, Sample
from upturn.strategies.until_sure import UntilSure

NEVER_GIVEN = "(the gold answer, which no sample gave)"


@dataclass(frozen=True)
class Recording:
    """Every strategy draws on these very samples, so the store serves them both ways."""

    backend: Backend
    questions: Sequence[Question]
    samples: int
    quick: int = 0  # of a model that thinks; any other has one at most, which is greedy
    forced_every: int | None = None  # without it, the table serves only `auto`
    thinking_budget: int | None = None

    def cost(self) -> str:
        traces = [(q, is_quick, n) for q in self.questions for is_quick, n in self._wanted(q)]
        new = [
            r for r in itertools.starmap(self._request, traces) if not self.backend.source.stored(r)
        ]
        return (
            f"{len(self.questions)} questions need {len(traces):,} traces, and {len(new):,} of "
            f"them are not stored whole. Those take at most {sum(r.max_tokens for r in new):,} "
            "tokens, and as a rule far fewer. Probes come on top."
        )

    def rows(self, verify: Grader) -> list[Row]:
        wanted = [(q, *each) for q in self.questions for each in self._wanted(q)]
        with stage("Sampling", len(wanted), self.backend.meter):
            samples = iter([*parallel_map(lambda w: self._sample(*w), wanted)])
        return [
            self._row(question, [*itertools.islice(samples, len(self._wanted(question)))], verify)
            for question in self.questions
        ]

    def _thinks(self, question: Question) -> bool:
        prompt = self.backend.reasoner.prompt(question.text)
        return prompt.ids != prompt.ids_without_thinking

    def _wanted(self, question: Question) -> list[tuple[bool, int]]:
        """Whether each is quick, and its number."""
        varies, thinks = self.backend.recipe.temperature > 0, self._thinks(question)
        quick = self.quick if thinks and varies else min(self.quick, thinks or varies)
        return [(False, n) for n in range(self.samples if varies else 1)] + [
            (True, n) for n in range(quick)
        ]

    def _request(self, question: Question, is_quick: bool, number: int) -> Request:
        episode = self._episode(question, number)
        return self._draft(episode, is_quick).stream.request

    def _episode(self, question: Question, number: int) -> TokenEpisode:
        prompt = self.backend.reasoner.prompt(question.text)
        return TokenEpisode(self.backend, prompt, str.__eq__, lambda _: number)

    @staticmethod
    def _draft(episode: TokenEpisode, is_quick: bool) -> TokenWriting:
        return episode.draft(not is_quick, GREEDY if is_quick and not episode.thinks else None)

    def _sample(self, question: Question, is_quick: bool, number: int) -> Sample:
        plain = self._plain(question, is_quick, number) if self.forced_every or is_quick else {}
        return Sample(**({} if is_quick else self._watched(question, number)) | plain)

    def _watched(self, question: Question, number: int) -> dict[str, Any]:
        """The fields of a trace that `auto` probes, and never stops early."""
        episode = self._episode(question, number)
        budget = math.inf if self.thinking_budget is None else self.thinking_budget
        trace = episode.run(UntilSure(math.inf, budget)).trace
        probes = [*episode.probes.values()]
        fields = _of_whole(trace)
        if trace.parent:  # its thinking was wound up
            reply = {"forced": [trace.answer], "forced_tokens": [episode.writings[-1].tokens]}
            fields = _of_whole(trace.parent) | {"cut_off": True, **reply}
        return fields | {
            "probe_at": [probe.trace.parent.tokens for probe in probes if probe.trace.parent],
            "probes": [probe.answer for probe in probes],
            "probe_closes": [probe.closes for probe in probes],
            "probe_after_logprobs": [_rounded(probe.after_logprobs) for probe in probes],
            **_details("probe", probes),
        }

    def _plain(self, question: Question, is_quick: bool, number: int) -> dict[str, Any]:
        """The fields of a plain response, with its closed probes."""
        probes: list[Probe] = []
        check = None

        def record(episode: Any) -> Decision:
            nonlocal check
            writing, every = self._draft(episode, is_quick), self.forced_every
            for trace in writing.checkpoints(every) if every and not is_quick else ():
                probes.append(episode.probe(trace))
            if (whole := writing.finish()).answer is None:
                probes.append(episode.probe(whole))
            else:
                probes.append(Probe(whole, None))
                check = episode.check(whole) if is_quick else None
            return Decision(whole)

        trace = self._episode(question, number).run(record).trace
        return _of_whole(trace) | {
            "check": check and round(check, 7),
            "forced": [probe.answer for probe in probes],
            **_details("forced", probes),
        }

    def _row(self, question: Question, samples: list[Sample], verify: Grader) -> Row:
        """Equal answers get one spelling, and the gold one is spelled as the model did."""
        given = [each for s in samples for each in (s.answer, *s.forced, *s.probes) if each]
        rights = [
            each for each in dict.fromkeys(given) if question.gold and verify(each, question.gold)
        ]
        wrongs = Groups(verify.same)
        for answer in given:
            if answer not in rights:
                wrongs.add(answer)
        spellings: dict[str | None, str] = {each: g[0] for g in (rights, *wrongs.all) for each in g}
        for sample in samples:
            sample.answer = spellings.get(sample.answer)
            sample.forced = list(map(spellings.get, sample.forced))
            sample.probes = list(map(spellings.get, sample.probes))
        full = sum(not is_quick for is_quick, _ in self._wanted(question))
        gold = next(iter(rights), NEVER_GIVEN)
        return Row(
            id=question.id,
            model=self.backend.reasoner.checkpoint.name,
            answer=gold if question.gold else None,
            forced_every=self.forced_every,
            samples=samples[:full],
            quick=samples[full:],
            thinks=self._thinks(question),
            budget=self.backend.recipe.max_tokens,
        )


def _of_whole(trace: TokenTrace) -> dict[str, Any]:
    return {
        "answer": trace.answer,
        "tokens": max(1, trace.tokens),
        "thinking_tokens": trace.transcript.thinking_tokens,
        "cut_off": trace.ending == "cut_off",
        "guessed": trace.answer_source == "guessed",
        "mean_logprob": trace.mean_logprob,
    }


def _details(kind: str, probes: Sequence[Probe]) -> dict[str, Any]:
    return {
        f"{kind}_tokens": [probe.tokens for probe in probes],
        f"{kind}_logprobs": [_rounded(probe.logprobs) for probe in probes],
        f"{kind}_texts": [probe.said for probe in probes],
    }


def _rounded(logprobs: Sequence[float] | None) -> list[float] | None:
    return None if logprobs is None else [round(each, 7) for each in logprobs]
