"""How often a candidate of each kind is right, before any other has been heard.

These are round figures from small trials on SmolLM3-3B and SmolLM2-1.7B. None is fitted.
"""

import math
from collections.abc import Sequence

from upturn.gates.votes import Same
from upturn.sampling.trace import Probe, Trace

AFTER_THINKING, WITH_THINKING_OFF, FLUENT_GREEDY, SAMPLED = 0.9, 0.75, 0.75, 0.45
FLUENT_LOGPROB = -0.2
GUESS_DISCOUNT = 0.9  # for an answer that is only the response's last number
# What stands in for a probe's confidence, where the engine gives none.
AGREED_PROBE, LONE_PROBE = 0.8, 0.5
# A wrong answer is taken to be any one of this many, which is why agreement counts for so much.
WRONG_ANSWERS = 4
# Probes of one trace are far from independent, so each counts this much of the one after it.
FADING = 0.5


def of_finished(trace: Trace, model_thinks: bool, is_quick: bool) -> float:
    if model_thinks:
        chance = WITH_THINKING_OFF if is_quick else AFTER_THINKING
    else:
        fluent = trace.mean_logprob is not None and trace.mean_logprob > FLUENT_LOGPROB
        chance = FLUENT_GREEDY if is_quick and fluent else SAMPLED
    return chance * (GUESS_DISCOUNT if trace.answer_source == "guessed" else 1)


def of_probe(probe: Probe, stand_in: float) -> float:
    """Even a probe that is sure is no better than a finished trace of its kind."""
    most = AFTER_THINKING if probe.trace.thinks else SAMPLED
    return max(0.25, most * (stand_in if probe.confidence is None else probe.confidence))


def doubt_of(probes: Sequence[Probe], same: Same) -> float:
    """The doubt that is left in the last probe's answer, after the run of probes that gave it."""
    doubt, weight = 1.0, 1.0
    for probe in reversed(probes):
        if not same(probe.answer, probes[-1].answer):
            break
        doubt *= max(0, 1 - (probe.confidence or 0)) ** weight
        weight *= FADING
    return doubt


def evidence(reliability: float) -> float:
    """The log-odds that one such witness adds to its answer."""
    return max(0.01, math.log(WRONG_ANSWERS * reliability / (1.0001 - reliability)))
