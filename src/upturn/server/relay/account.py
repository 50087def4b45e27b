"""From a chat episode and its decision to the response and the usage."""

from upturn.core.episode import Decision, Probe
from upturn.core.files import Json
from upturn.core.response import Candidate, Response, Usage
from upturn.server.relay.episode import ChatEpisode
from upturn.server.relay.trace import ChatTrace


def response_of(episode: ChatEpisode, decision: Decision[ChatTrace], strategy: str) -> Response:
    chosen, writings = decision.trace, episode.writings
    costs = {w.trace: w.tokens + w.overshoot for w in writings if w.trace}
    costs |= {probe.trace: probe.tokens for probe in episode.probes if probe.trace is chosen}
    first, overshoot = next(iter(costs)), sum(writing.overshoot for writing in writings)
    generated = episode.spent + overshoot
    is_stop = chosen.ending == "finished" or (chosen.ending == "forced" and chosen.answer)
    response = Response(
        text=chosen.text,
        answer=chosen.answer,
        answer_source=chosen.answer_source,
        finish_reason="stop" if is_stop else "length",
        prompt_ids=[],
        original_ids=[],
        original_answer=first.answer,
        original_finish_reason="stop" if first.ending == "finished" else "length",
        gate_score=decision.confidence,
        corrected=chosen.number > 0 or chosen.parent is not None,
        reason=decision.reason,
        action=chosen.action if chosen.number or chosen.parent else None,
        cut=chosen.parent.tokens if chosen.parent else None,
        strategy=strategy,
        confidence=decision.confidence,
        candidates=[
            Candidate(
                answer=trace.answer,
                tokens=tokens,
                ending=trace.ending,
                action=trace.action,
                thinking=bool(trace.thought),
                chosen=trace is chosen,
                text=trace.own_text,
                check=episode.checks.get(trace),
            )
            for trace, tokens in costs.items()
        ],
        probes=[probe_record(episode, probe) for probe in episode.probes],
        lacks=["logprobs"] * (not episode.model.probes) + ["token_ids"],
        usage=Usage(
            prompt_tokens=_prompt_tokens(episode),
            generated_tokens=generated,
            dropped_tokens=max(0, generated - chosen.tokens),
            probe_tokens=sum(probe.tokens for probe in episode.probes) + len(episode.checks),
            overshoot_tokens=overshoot,
        ),
    )
    return decision.annotated(response)


def probe_record(episode: ChatEpisode, probe: Probe[ChatTrace]) -> Json:
    asked = probe.trace.parent
    assert asked
    place = {"at": asked.tokens, "character": len(asked.own_text), "candidate": asked.number}
    return {**place, "answer": probe.answer, "confidence": probe.confidence}


def usage_of(episode: ChatEpisode, chosen: ChatTrace, response: Response) -> Json:
    """The upstream's own, with what it could not know."""
    legs = [leg for writing in episode.writings for leg in writing.legs]
    theirs, used = legs[0].usage, response.usage
    details = dict(theirs.get("completion_tokens_details") or {})
    is_untouched = len(legs) == 1 and not used.probe_tokens and legs[0].ending
    if is_untouched and not episode.model.streams(chosen.fields):
        return theirs  # nothing was counted here
    # What the upstream wrote before it heard of a stop is never billed past the client's limit.
    limit = max(episode.recipe.max_tokens or used.generated_tokens, episode.spent)
    generated = min(used.generated_tokens, limit)
    reply = chosen.tokens - chosen.thought_tokens
    if not (is_untouched and details.get("reasoning_tokens")):
        details["reasoning_tokens"] = generated - reply if chosen.thought else 0
    if not is_untouched:
        details["rejected_prediction_tokens"] = max(0, generated - chosen.tokens)
    counts = {"prompt_tokens": used.prompt_tokens, "completion_tokens": generated}
    return {**theirs, **counts, "completion_tokens_details": details}


def _prompt_tokens(episode: ChatEpisode) -> int:
    """Ollama counts only a request that ends, whose prompt may hold what earlier ones wrote."""
    for writing in episode.writings:
        written = writing.start.tokens
        for leg in writing.legs:
            if counted := leg.usage.get("prompt_tokens"):
                return int(max(0, counted - written))
            written += leg.tokens
    return 0
