"""What `/metrics` reports."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary

from upturn.server.completion import Completion
from upturn.server.proof import MEASURES, Proof


class Metrics:
    def __init__(self, in_flight: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "upturn", "registry": self.registry}
        self.requests = Counter("requests", "Completions, by status.", ["status"], **own)
        self.passed = Counter("passed_through", "Requests for the upstream.", ["status"], **own)
        Gauge("choices_in_flight", "Choices running or queued.", **own).set_function(in_flight)
        self.proof = Proof()
        self._groups = {
            measure: Summary(f"group_{measure}", "Of judged requests.", ["group"], **own)
            for measure in MEASURES
        }
        self._unfinished = Counter("group_unfinished", "Left or failed.", ["group"], **own)
        self._corrections = Counter("corrections", "Corrections that stood.", ["action"], **own)
        self._tokens = Counter("tokens", "Tokens, by kind.", ["kind"], **own)
        tenths = [step / 10 for step in range(11)]
        self._scores = Histogram("gate_score", "Gate scores of drafts.", buckets=tenths, **own)
        seconds = [2**power for power in range(-3, 11)]
        self._latency = Histogram(
            "request_seconds", "Time to the end of a reply.", buckets=seconds, **own
        )

    def observe(self, completion: Completion, seconds: float) -> None:
        group = completion.treatment.group
        if completion.status != 200:
            if group:
                self._unfinished.labels(group).inc()
                self.proof.unfinished[group] += 1
            return
        self._latency.observe(seconds)
        usage = completion.usage()
        if group:
            tokens = usage["completion_tokens"] / completion.request.n
            for measure, value in zip(MEASURES, (tokens, seconds), strict=True):
                self._groups[measure].labels(group).observe(value)
                self.proof.moments[group, measure].add(value)
        self._tokens.labels("prompt").inc(usage["prompt_tokens"])
        self._tokens.labels("generated").inc(usage["completion_tokens"])
        for response in (done.response for done in completion.finished.values()):
            self._tokens.labels("dropped").inc(response.usage.dropped_tokens)
            self._tokens.labels("probe").inc(response.usage.probe_tokens)
            self._tokens.labels("encoder").inc(response.usage.encoder_tokens)
            if response.gate_score is not None and not completion.treatment.is_chat:
                self._scores.observe(response.gate_score)
            if response.corrected:
                self._corrections.labels(response.action).inc()
