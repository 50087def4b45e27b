"""From an episode and its decision to the response: what stands, what was tried, what it cost."""

from typing import Any

from upturn.method.actions import restart_action
from upturn.response import Candidate, Response, Round, Usage
from upturn.sampling.episode import Episode
from upturn.sampling.trace import Decision, Probe, Trace


def response_of(episode: Episode, decision: Decision, strategy: str) -> Response:
    chosen = decision.trace
    ended = {writing.trace: writing for writing in episode.writings if writing.trace}
    probes = {probe.trace: probe for probe in episode.probes.values()}
    checks = {w.trace.parent: chance for w, chance in episode.checks.items() if w.trace}
    # A probe is a candidate where it was returned, or was the only answer that its trace gave.
    traces = [
        trace
        for trace, writing in ended.items()
        if writing not in episode.checks
        if trace not in probes or trace is chosen or (trace.answer and trace.parent in ended)
    ]
    first, *later = traces
    places = {episode.number_of(trace): place for place, trace in enumerate(traces)}
    rounds = {trace: _round(episode, decision, first, trace) for trace in later}
    standing = rounds.get(chosen)
    generated = sum(writing.tokens + writing.overshoot for writing in ended.values())
    blind = any(probe.logprobs is None for probe in probes.values())
    return Response(
        text=chosen.text,
        answer=chosen.answer,
        answer_source=chosen.rollout.generation.answer_source,
        finish_reason=chosen.rollout.generation.finish_reason,
        prompt_ids=list(first.rollout.prompt_ids),
        original_ids=list(first.token_ids),
        original_answer=first.answer,
        original_finish_reason=first.rollout.generation.finish_reason,
        mean_logprob=first.mean_logprob,
        gate_score=decision.scores.get(first, decision.confidence),
        corrected=standing is not None,
        reason=decision.reason,
        action=standing.action if standing else None,
        cut=standing.cut if standing else None,
        turn_ids=standing.turn_ids if standing else [],
        suffix_ids=standing.suffix_ids if standing else [],
        rounds=list(rounds.values()),
        options=_options(decision, first),
        strategy=strategy,
        confidence=decision.confidence,
        candidates=[
            Candidate(
                answer=trace.answer,
                tokens=ended[trace].tokens + ended[trace].overshoot,
                ending=trace.ending,
                action=trace.action.name if trace.action else "draft",
                thinking=trace.thinks,
                chosen=trace is chosen,
                text=_own_text(trace, trace.tokens),
                check=checks.get(trace),
            )
            for trace in traces
        ],
        probes=[
            {**probe_record(probe), "candidate": places.get(episode.number_of(trace.parent))}
            for trace, probe in probes.items()
            if trace.parent
        ],
        lacks=["logprobs"] * (blind or first.mean_logprob is None)
        + ["token_ids"] * episode.models.source.info.as_text,
        usage=Usage(
            prompt_tokens=sum(map(len, {trace.rollout.prompt_ids for trace in ended}))
            + sum(len(trace.action.inserted_ids) for trace in ended if trace.action),
            generated_tokens=generated,
            dropped_tokens=generated - chosen.sampled_before(chosen.tokens),
            encoder_tokens=sum(features.encoder_tokens for features in episode.features.values()),
            probe_tokens=sum(writing.tokens for writing in (*episode.probes, *episode.checks)),
            overshoot_tokens=sum(writing.overshoot for writing in ended.values()),
        ),
    )


def probe_record(probe: Probe) -> dict[str, Any]:
    assert probe.trace.parent and probe.trace.action
    at = probe.trace.action.cut
    place = {"at": at, "character": len(_own_text(probe.trace.parent, at))}
    return {**place, "answer": probe.answer, "confidence": probe.confidence}


def _own_text(trace: Trace, end: int) -> str:
    start = trace.action.start if trace.action else 0
    return "".join(trace.rollout.generation.transcript.pieces[start:end])


def _round(episode: Episode, decision: Decision, first: Trace, trace: Trace) -> Round:
    """A further draft is told as starting the first one again."""
    action = trace.action or restart_action(episode.budget)
    before = (trace.parent or first).rollout.generation.transcript
    return Round(
        action=action.name,
        cut=action.cut,
        turn_ids=list(action.inserted_ids),
        suffix_ids=list(trace.token_ids[action.start :]),
        kept_text=before.text_before(action.cut),
        dropped_text=before.text_from(action.cut),
        turn_text=episode.models.reasoner.chat.decode(action.inserted_ids),
        suffix_text=trace.rollout.generation.transcript.text_from(action.start),
        answer=trace.answer,
        gate_score=decision.scores.get(trace),
        accepted=trace is decision.trace or trace in decision.superseded,
    )


def _options(decision: Decision, first: Trace) -> list[dict[str, Any]]:
    transcript = first.rollout.generation.transcript
    return [
        {
            "action": action.name,
            "cut": action.cut,
            "character": len(transcript.text_before(action.cut)),
            "value": value,
        }
        for action, value in decision.options.items()
    ]
