"""From records to the figures of `result.json`. It needs no model."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, get_args

from upturn.answers.extract import Source
from upturn.core.config import SELECTIONS, plain_name
from upturn.lab.runs import selection
from upturn.lab.runs.equal_tokens import Point, against_best_control, against_each_curve
from upturn.lab.runs.gate_quality import Scored, gate_quality
from upturn.lab.runs.selection import Records
from upturn.lab.statistics import mean_interval, questions_to_tell, ratio_interval

RATES = ("accuracy", "pass_rate", "vote_accuracy")
PARTS = ("probe_tokens", "overshoot_tokens")  # of the generated tokens; early records have none
COUNTS = ("responses", "allowance_tokens", "generated_tokens", "encoder_tokens", *PARTS)
CHANGES = ("corrections", "fixed", "broken")
CEILINGS = ("oracle_gate",)


class _Tally:
    """One strategy. Seeds are averaged within each question, which stays the unit."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.accuracies: dict[str, list[float]] = defaultdict(list)
        self.tokens: dict[str, list[float]] = defaultdict(list)  # for one answer
        self.changes: dict[str, list[float]] = defaultdict(list)
        self.first: dict[str, Counter[str]] = defaultdict(Counter)
        self.actions: Counter[str] = Counter()
        self.sources: Counter[str] = Counter()
        self.undecided = 0
        self.scores: dict[str, list[Scored]] = defaultdict(list)

    def add(self, question: str, figures: dict[str, Any]) -> None:
        self.totals.update(figures)
        self.accuracies[question].append(figures["accuracy"])
        self.tokens[question].append(figures["generated_tokens"] / figures["responses"])

    def add_details(self, question: str, records: Records) -> None:
        for record in records:
            # Records from before these two fields have neither.
            self.sources.update([record["answer_source"]] if "answer_source" in record else [])
            self.undecided += bool(record.get("undecided"))
        if not records[0].get("corrects", True):
            return
        change = records[0].get("change_over_orders")
        if change is None:
            change = fmean(r["correct"] - r["original_correct"] for r in records)
        self.changes[question].append(change)
        for record in records:
            kind = "right" if record["original_correct"] else "wrong"
            if record["original_finish_reason"] == "length":
                kind = "truncated"
            self.first[kind].update(
                responses=1, corrections=int(record["corrected"]), right=int(record["correct"])
            )
            self.actions.update([record["action"]] if record["action"] else [])
        answered = [
            r
            for r in records
            if r["gate_score"] is not None
            if r.get("had_answer") or r.get("original_answer") is not None  # the first is published
        ]
        self.scores[question].append(
            [(r["gate_score"], r["original_correct"], 1) for r in answered]
        )

    def point(self) -> Point:
        tokens = self.totals["generated_tokens"] / self.totals["responses"]
        return Point(tokens, {q: fmean(values) for q, values in self.accuracies.items()})


def uses_heads(strategy: str) -> bool:
    return strategy == "correct" or (strategy.startswith("upturn") and strategy not in SELECTIONS)


def summarize(
    runs: Sequence[Iterable[dict[str, Any]]], primary: str = "upturn", controls: Sequence[str] = ()
) -> dict[str, Any]:
    """Each run is one seed's records."""
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    pools: dict[str, _Tally] = defaultdict(_Tally)  # selections from fewer than all the samples
    for records in runs:
        for (question, strategy), group in itertools.groupby(
            records, key=lambda record: (record["question"], record["strategy"])
        ):
            own = list(group)
            tallies[strategy].add(question, _figures(strategy, own))
            tallies[strategy].add_details(question, own)
            for name in controls if strategy == "base" else ():
                for size, figures in _selections(name, own).items():
                    tally = tallies[name] if size == len(own) else pools[f"{name}@{size}"]
                    tally.add(question, figures)
    if not tallies:
        return {"strategies": {}}

    points = {name: tally.point() for name, tally in {**tallies, **pools}.items()}
    # One method under other settings is no rival of itself.
    ours = [name for name in tallies if uses_heads(name)]
    family = [name for name in tallies if plain_name(name) == plain_name(primary)]
    no_rivals = {*family, *CEILINGS, *(ours if primary in ours else ())}
    rivals = {name: point for name, point in points.items() if name not in no_rivals}
    strategies = {name: _strategy(name, tallies[name], points, len(runs)) for name in tallies}
    gates = {name: tallies[name] for name in ours}
    if primary in ours and any(seed for seeds in tallies["base"].scores.values() for seed in seeds):
        gates[primary] = tallies["base"]  # the same gate, on twice the rollouts
    for name, tally in gates.items():
        if tally.scores:
            strategies[name]["gate"] = gate_quality(list(tally.scores.values()))
    return {
        "strategies": strategies,
        "equal_tokens": against_best_control(points[primary], rivals),
        "equal_tokens_by_strategy": against_each_curve(points[primary], rivals),
        "head_to_head": {
            name: _head_to_head(tallies[primary], tally)
            for name, tally in tallies.items()
            if name != primary
        },
        "smaller_pools": {
            name: {"tokens_per_answer": points[name].tokens, "accuracy": points[name].accuracy}
            for name in pools
        },
    }


def _head_to_head(ours: _Tally, theirs: _Tally) -> dict[str, Any]:
    """On the questions that both met."""
    questions = [question for question in ours.accuracies if question in theirs.accuracies]
    gains = [fmean(ours.accuracies[q]) - fmean(theirs.accuracies[q]) for q in questions]
    tokens = ([fmean(tally.tokens[q]) for q in questions] for tally in (ours, theirs))
    return {
        "delta": mean_interval(gains, (-1, 1)),
        "better": sum(gain > 1e-9 for gain in gains),
        "worse": sum(gain < -1e-9 for gain in gains),
        "token_ratio": ratio_interval(*tokens),
    }


def _strategy(name: str, tally: _Tally, points: dict[str, Point], seeds: int) -> dict[str, Any]:
    def per_seed(counts: Counter[str], keys: Iterable[str]) -> dict[str, float]:
        return {key: counts[key] if seeds == 1 else counts[key] / seeds for key in keys}

    own, base = points[name].accuracies, points["base"].accuracies
    gains = [value - base[question] for question, value in own.items()]
    # `delta` also holds the luck of the first N rollouts against the other N. This does not:
    # where a correction may be another of base's samples, it is a mean over their orders.
    changes = [fmean(seeds) for seeds in tally.changes.values()]
    no_gain = dict.fromkeys(("mean", "low", "high"), 0.0)
    return {
        **{rate: tally.totals[rate] / (seeds * len(own)) for rate in RATES},
        "questions": len(own),
        **per_seed(tally.totals, COUNTS + CHANGES),
        "tokens_per_answer": points[name].tokens,
        "accuracy_interval": mean_interval(list(own.values()), (0, 1)),
        "delta": no_gain if name == "base" else mean_interval(gains, (-1, 1)),
        "delta_from_first_rollouts": (
            mean_interval(changes, (-1, 1)) if tally.totals["corrections"] else None
        ),
        "questions_to_tell": questions_to_tell(gains),
        "ceiling": name in CEILINGS,
        "by_first_rollout": {
            kind: per_seed(tally.first[kind], ("responses", "corrections", "right"))
            for kind in ("right", "wrong", "truncated")
            if tally.first
        },
        "actions": per_seed(tally.actions, sorted(tally.actions)),
        "answer_sources": per_seed(tally.sources, get_args(Source) if tally.sources else ()),
        **per_seed(Counter(undecided=tally.undecided), ["undecided"]),
    }


def _figures(strategy: str, records: Records) -> dict[str, Any]:
    """One strategy on one question."""
    corrected = records if records[0].get("corrects", True) else []
    return {
        "accuracy": fmean(record["correct"] for record in records),
        "pass_rate": any(record["correct"] for record in records),
        "vote_accuracy": selection.majority(records),
        "responses": len(records),
        "allowance_tokens": sum(record["allowance_tokens"] for record in records),
        "generated_tokens": sum(record["usage"]["generated_tokens"] for record in records),
        # Base samples are read only for the strategies that choose among them.
        "encoder_tokens": sum(r["usage"]["encoder_tokens"] for r in records if strategy != "base"),
        **{part: sum(record["usage"].get(part, 0) for record in records) for part in PARTS},
        "corrections": sum(record["corrected"] for record in corrected),
        "fixed": sum(record["correct"] and not record["original_correct"] for record in corrected),
        "broken": sum(r["original_correct"] and not r["correct"] for r in corrected),
    }


def _selections(name: str, base: Records) -> dict[int, dict[str, Any]]:
    """By pool size. Nothing, if `name` is no selection or the engine gave nothing to select by."""
    if name not in selection.SELECTORS:
        return {}
    field = selection.SELECTORS[name][1]
    if field and any(record[field] is None for record in base):
        return {}
    whole = _figures(name, base)
    whole["encoder_tokens"] *= field == "gate_score"
    return {
        size: {
            **dict.fromkeys(RATES, selection.accuracy_of(name, base, size)),
            **{
                key: whole[key] * size / len(base) if size < len(base) else whole[key]
                for key in COUNTS
            },
            "responses": 1,
        }
        for size in selection.pool_sizes(len(base))
    }
