"""From an episode and its decision to the response: what stands, what was tried, what it cost."""

from typing import Any

from upturn.core.episode import Decision, Probe
from upturn.core.response import Candidate, Response, Round, Usage
from upturn.engines.tokens.actions import restart_action
from upturn.engines.tokens.episode import TokenEpisode
from upturn.engines.tokens.trace import TokenTrace


def response_of(episode: TokenEpisode, decision: Decision[TokenTrace], strategy: str) -> Response:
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
    places = {trace.number: place for place, trace in enumerate(traces)}
    rounds = {trace: _round(episode, decision, first, trace) for trace in later}
    standing = rounds.get(chosen)
    generated = sum(writing.tokens + writing.overshoot for writing in ended.values())
    blind = any(probe.logprobs is None for probe in probes.values())
    response = Response(
        text=chosen.text,
        answer=chosen.answer,
        answer_source=chosen.answer_source,
        finish_reason=chosen.finish_reason,
        prompt_ids=list(first.prompt_ids),
        original_ids=list(first.token_ids),
        original_answer=first.answer,
        original_finish_reason=first.finish_reason,
        mean_logprob=first.mean_logprob,
        gate_score=decision.confidence,
        corrected=standing is not None,
        reason=decision.reason,
        action=standing.action if standing else None,
        cut=standing.cut if standing else None,
        turn_ids=standing.turn_ids if standing else [],
        suffix_ids=standing.suffix_ids if standing else [],
        rounds=list(rounds.values()),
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
            {**probe_record(probe), "candidate": places.get(trace.parent.number)}
            for trace, probe in probes.items()
            if trace.parent
        ],
        lacks=["logprobs"] * (blind or first.mean_logprob is None)
        + ["token_ids"] * episode.backend.source.info.as_text,
        usage=Usage(
            prompt_tokens=sum(map(len, {trace.prompt_ids for trace in ended}))
            + sum(len(trace.action.inserted_ids) for trace in ended if trace.action),
            generated_tokens=generated,
            dropped_tokens=generated - chosen.sampled_before(chosen.tokens),
            probe_tokens=sum(writing.tokens for writing in (*episode.probes, *episode.checks)),
            overshoot_tokens=sum(writing.overshoot for writing in ended.values()),
        ),
    )
    return decision.annotated(response)


def probe_record(probe: Probe[TokenTrace]) -> dict[str, Any]:
    assert probe.trace.parent and probe.trace.action
    at = probe.trace.action.cut
    place = {"at": at, "character": len(_own_text(probe.trace.parent, at))}
    return {**place, "answer": probe.answer, "confidence": probe.confidence}


def _own_text(trace: TokenTrace, end: int) -> str:
    return "".join(trace.transcript.pieces[trace.start : end])


def _round(
    episode: TokenEpisode, decision: Decision[TokenTrace], first: TokenTrace, trace: TokenTrace
) -> Round:
    """A further draft is told as starting the first one again."""
    action = trace.action or restart_action(episode.budget)
    before = (trace.parent or first).transcript
    return Round(
        action=action.name,
        cut=action.cut,
        turn_ids=list(action.inserted_ids),
        suffix_ids=list(trace.token_ids[action.start :]),
        kept_text=before.text_before(action.cut),
        dropped_text=before.text_from(action.cut),
        turn_text=episode.reasoner.chat.decode(action.inserted_ids),
        suffix_text=trace.transcript.text_from(action.start),
        answer=trace.answer,
        gate_score=None,
        accepted=trace is decision.trace,
    )
