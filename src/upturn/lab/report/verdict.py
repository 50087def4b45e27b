"""The sentences that open a report: what to run, and how sure that is."""

from typing import Any

from upturn.core.markdown import counted
from upturn.lab.report.content import Outcome, mix_of, points

CLOSE = 0.02


def _what_to_run(strategies: dict[str, Any]) -> str:
    """Among those that are methods and met every question."""

    def with_figures(name: str) -> str:
        own = strategies[name]
        return f"{name}, with {own['accuracy']:.1%} on {own['tokens_per_answer']:,.0f} tokens"

    questions = strategies["base"]["questions"]
    rivals = {n: f for n, f in strategies.items() if f["questions"] == questions}
    accuracy = {n: f["accuracy"] for n, f in rivals.items() if not f["ceiling"] and n != "single"}
    by_cost = sorted(accuracy, key=lambda n: (rivals[n]["tokens_per_answer"], -accuracy[n]))
    best = max(by_cost, key=accuracy.__getitem__)
    cheap = next(name for name in by_cost if accuracy[name] >= accuracy[best] - CLOSE - 1e-9)
    said = f"The most accurate here is {with_figures(best)} an answer."
    if cheap != best:
        said += f" The cheapest within {100 * CLOSE:.0f} points of it is {with_figures(cheap)}."
    return (
        said if "base" in (best, cheap) else f"{said} One plain response is {with_figures('base')}."
    )


def verdict(outcome: Outcome) -> list[str]:
    """In plain sentences, the most important first."""
    said = []
    if outcome["status"] != "success":
        said.append(f"Failed ({outcome['status']}). {outcome['message']}")
    elif not outcome["strategies"]:
        said.append("The heads are trained, and have not been evaluated.")
    caveats = [
        f"The gate of {name} saw only one class of answers in training, so it passes every answer "
        "and corrects just the unanswered traces."
        for name in outcome.get("single_class_gates", ())
    ]
    if outcome.get("undecided"):
        caveats.append(
            "The grader gave no verdict on some distinct answers, which are not counted as right: "
            f"{counted(outcome['undecided'])}."
        )
    if outcome["provenance"]["engine"].get("as_text"):
        caveats.append("The engine has no token IDs, so prefixes were tokenized again.")
    if len(outcome.get("seeds", ())) > 1:
        caveats.append(f"Figures are means over the seeds {', '.join(outcome['seeds'])}.")
    if not outcome["strategies"]:
        return said + caveats
    said.append(_what_to_run(outcome["strategies"]))
    name = outcome["primary"]
    ours, rival = outcome["strategies"][name], outcome["equal_tokens"]
    said.append(
        f"On {ours['questions']} {outcome['split']} questions, {name} against base: "
        f"{_judgement(ours['delta'])}, {points(ours['delta'])} points."
    )
    base = outcome["strategies"]["base"]["tokens_per_answer"]
    said[-1] += (
        f" It takes {ours['tokens_per_answer']:,.0f} tokens an answer, and base {base:,.0f}."
    )
    if ours["corrections"]:
        change = points(ours["delta_from_first_rollouts"])
        said[-1] += f" Against its own first rollouts it is {change}."
    elif ours["by_first_rollout"] and name != "single":
        said.append("It corrected no answer, so that difference is sampling noise.")
    if ours["corrections"] and ours["delta"]["low"] <= 0 <= ours["delta"]["high"]:
        needed = ours["questions_to_tell"]
        said.append(
            f"About {needed:,} questions would tell, if the true difference is the one seen here."
            if needed
            else "These results give no estimate of how many questions would tell."
        )
    if outcome["config"]["controls"] or len(outcome["config"].get("strategies", ())) > 1:
        said.append(
            f"At its own {rival['tokens_per_answer']:.0f} tokens an answer, the best control is "
            f"{mix_of(rival)}. Against that: {_judgement(rival['delta'])}, "
            f"{points(rival['delta'])}."
        )
    return said + caveats


def _judgement(delta: dict[str, float]) -> str:
    return "better" if delta["low"] > 0 else "worse" if delta["high"] < 0 else "cannot tell"
