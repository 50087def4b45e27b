"""What `/metrics` reports, and what goes into the ledgers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from upturn.core.files import Json
from upturn.server.completion import Completion, Finished


class Metrics(Collector):
    def __init__(
        self, in_flight: Callable[[], int], summaries: Callable[[], dict[str, Json]]
    ) -> None:
        """`summaries` gives each model's `/holdout`."""
        self.registry, self._summaries = CollectorRegistry(), summaries
        own: dict[str, Any] = {"namespace": "upturn", "registry": self.registry}
        self.requests = Counter("requests", "Completions, by status.", ["status"], **own)
        self.passed = Counter("passed_through", "Requests for the upstream.", ["status"], **own)
        self.tokens = Counter("tokens", "Tokens, by kind.", ["kind"], **own)
        Gauge("choices_in_flight", "Choices running or queued.", **own).set_function(in_flight)
        self._group_tokens = Summary("group_tokens", "Of judged requests.", ["group"], **own)
        self._group_seconds = Summary("group_seconds", "Of judged requests.", ["group"], **own)
        self._unfinished = Counter("group_unfinished", "Left or failed.", ["group"], **own)
        self._corrections = Counter("corrections", "Corrections that stood.", ["action"], **own)
        self._empty = Counter("empty_replies", "Choices with no content and no call.", **own)
        tenths = [step / 10 for step in range(11)]
        self._scores = Histogram("gate_score", "Gate scores of drafts.", buckets=tenths, **own)
        seconds = [2**power for power in range(-3, 11)]
        self._latency = Histogram(
            "request_seconds", "Time to the end of a reply.", buckets=seconds, **own
        )
        self.registry.register(self)

    def observe(
        self, completion: Completion, finished: Sequence[Finished], usage: Json, seconds: float
    ) -> None:
        draw, ledger = completion.treatment.draw, completion.ledger
        self._latency.observe(seconds)
        self.tokens.labels("prompt").inc(usage.get("prompt_tokens") or 0)
        self.tokens.labels("generated").inc(usage.get("completion_tokens") or 0)
        for done in finished:
            response, used = done.response, done.response.usage
            is_rescued = response.reason == "budget" and response.corrected and not done.is_empty
            ledger.add(done.decision, is_rescued)
            if draw:
                ledger.add_drawn(
                    draw, done.decision, used.generated_tokens, seconds, used.overshoot_tokens
                )
                self._group_tokens.labels(draw.group).observe(used.generated_tokens)
                self._group_seconds.labels(draw.group).observe(seconds)
            self._empty.inc(done.is_empty)
            self.tokens.labels("dropped").inc(used.dropped_tokens)
            self.tokens.labels("probe").inc(used.probe_tokens)
            self.tokens.labels("encoder").inc(used.encoder_tokens)
            if response.gate_score is not None and not completion.treatment.is_chat:
                self._scores.observe(response.gate_score)
            if response.corrected:
                self._corrections.labels(response.action).inc()

    def observe_unfinished(self, completion: Completion) -> None:
        if draw := completion.treatment.draw:
            self._unfinished.labels(draw.group).inc()
            getattr(completion.ledger.counts, draw.group).unfinished += 1

    def collect(self) -> Iterator[GaugeMetricFamily]:
        summaries = self._summaries()
        for name, field, text in (
            ("threshold", "threshold", "The evidence at which auto stops."),
            ("holdout_share", "share", "The share of requests that is held out."),
            ("replies_rescued", "rescued", "Replies after thinking was ended at a budget."),
            ("loops_ended", "loops", "Loops that were ended."),
        ):
            family = GaugeMetricFamily(f"upturn_{name}", text, labels=["model"])
            for model, summary in summaries.items():
                family.add_metric(
                    [model], float("inf") if summary[field] is None else summary[field]
                )
            yield family
        for name in ("tokens_saved", "changed"):
            text = "As at /holdout, with its 95% interval."
            family = GaugeMetricFamily(f"upturn_{name}_share", text, labels=["model", "estimate"])
            for model, summary in summaries.items():
                for estimate, value in (summary[name] or {}).items():
                    family.add_metric([model, estimate], value)
            yield family
