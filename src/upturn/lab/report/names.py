"""What each name in a report means, in a line."""

from typing import Any

from upturn.core.config import plain_name
from upturn.lab.runs.summary import uses_heads

_MEANINGS = {
    "base": "one plain response",
    "single": "one plain response, from the first half of base's samples",
    "force": "one response, which is asked for its answer if the budget cuts it off",
    "thinking_off": "one response with thinking off",
    "confident_answer": "stops thinking once a trial answer is probable enough",
    "stable_answer": "stops thinking once several trial answers in a row agree",
    "vote": "the commonest answer of several samples",
    "adaptive_vote": "samples until one answer is safely ahead",
    "auto": "thinks until it is sure of its answer, and then writes its reply",
    "majority": "the commonest answer of base's samples",
    "best_by_logprob": "the most probable of base's samples",
    "best_by_gate": "the one of base's samples that the gate trusts most",
    "upturn_weighted_vote": "a vote of base's samples, weighted by the gate",
    "greedy": "one response that always takes the likeliest token",
    "instructed": "one response, with the correcting words in the question itself",
    "forced": "a truncated response is asked for its answer",
    "restart": "a doubted response is replaced by a new one",
    "random_cut": "the correction, at a cut chosen by chance",
    "inline": "the correcting words inside the response, with no new turn",
    "continue": "the same cut, with nothing inserted",
    "turn_after": "the new turn after the whole response, with no cut",
    "wait": "“Wait,” after the whole response",
    "oracle_gate": "the correction with a gate that knows the gold answer: a ceiling, not a method",
}
_HEADS = "trained heads spot a doubtful response, and cut it or start again"
_DRAFTING_AUTO = "an earlier release's default, which began with quick drafts"


def meanings(outcome: dict[str, Any]) -> dict[str, str]:
    strategies, is_earlier = outcome["strategies"], "tolerance" not in outcome["config"]
    known = _MEANINGS | ({"auto": _DRAFTING_AUTO} if is_earlier else {})

    def of(name: str) -> str:
        if uses_heads(name):
            return _HEADS if name in ("upturn", "correct") else "the heads, under other settings"
        if (plain := plain_name(name)) != name and plain in known:
            return f"{plain}, with that setting" if plain in strategies else known[plain]
        return known.get(name, "a strategy of your own")

    return {name: of(name) for name in strategies}
