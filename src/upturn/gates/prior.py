"""What `auto` believes before it has seen a user's questions.

These are round figures from small trials on SmolLM3-3B and SmolLM2-1.7B. None is fitted.
"""

from collections.abc import Sequence
from statistics import fmean

from upturn.sampling.trace import Probe, Trace

# How often a finished answer is right.
AFTER_THINKING, WITH_THINKING_OFF, FLUENT_GREEDY, SAMPLED = 0.9, 0.75, 0.75, 0.45
FLUENT_LOGPROB = -0.2
GUESS_DISCOUNT = 0.9  # for an answer that is only the response's last number
# How often one more step turns a wrong answer into a right one.
SECOND_OPINION, THINKING, ANOTHER_SAMPLE = 0.15, 0.5, 0.25
# When a probe may stop it, thinking costs so many responses without it, or else so many tokens.
THINKING_COST, LEAST_THINKING_TOKENS = 3, 575


def of_finished(trace: Trace, model_thinks: bool, is_greedy: bool) -> float:
    if model_thinks:
        chance = AFTER_THINKING if trace.thinks else WITH_THINKING_OFF
    else:
        fluent = trace.mean_logprob is not None and trace.mean_logprob > FLUENT_LOGPROB
        chance = FLUENT_GREEDY if is_greedy and fluent else SAMPLED
    return chance * (GUESS_DISCOUNT if trace.rollout.generation.answer_source == "guessed" else 1)


def of_probe(probe: Probe) -> float:
    """Even a probe that is sure is no better than a finished trace of its kind."""
    most = AFTER_THINKING if probe.trace.thinks else SAMPLED
    return max(0.25, most * (0.8 if probe.confidence is None else probe.confidence))


def confident_enough(token_price: float) -> float:
    """The probe confidence at which thinking stops: 0.99 at a price of 0.05."""
    return max(0.9, 1 - token_price / 5)


def next_trace(model_thinks: bool, found: Sequence[Trace]) -> tuple[float, float]:
    """How often it would recover a wrong answer, and its expected tokens."""
    if not model_thinks:
        return ANOTHER_SAMPLE, fmean(trace.tokens for trace in found)
    if thought := [trace.tokens for trace in found if trace.thinks]:
        return THINKING, fmean(thought)
    quick = fmean(trace.tokens for trace in found)
    return THINKING, max(THINKING_COST * quick, LEAST_THINKING_TOKENS)
