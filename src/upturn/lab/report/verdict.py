"""The sentences that open a report: what the data show, and no more."""

from typing import Any

from upturn.core.markdown import counted
from upturn.lab.report.content import Outcome, mix_of, points


def _figures(own: dict[str, Any]) -> str:
    return f"{own['accuracy']:.1%} on {own['tokens_per_answer']:,.0f} tokens"


def _among_the_others(outcome: Outcome) -> str:
    """Those that are methods and met every question, by their paired intervals."""
    strategies, name = outcome["strategies"], outcome["primary"]
    verdicts = {
        other: _judgement(each["delta"])
        for other, each in outcome.get("head_to_head", {}).items()
        if strategies[other]["questions"] == strategies[name]["questions"]
        if not (strategies[other]["ceiling"] or other in ("base", "single"))
    }
    ahead, level = (
        [n for n, v in verdicts.items() if v == kind] for kind in ("worse", "cannot tell")
    )
    said = []
    if ahead:
        listed = ", ".join(f"{other} ({_figures(strategies[other])})" for other in ahead)
        said.append(f"Clearly more accurate than {name}: {listed}.")
    if level:
        cheapest = min(level, key=lambda other: strategies[other]["tokens_per_answer"])
        which = "That is" if len(level) == 1 else "The cheapest is"
        said.append(
            f"Of the {len(verdicts)} others, {len(level)} cannot be told from it in accuracy. "
            f"{which} {cheapest}, with {_figures(strategies[cheapest])}."
        )
    elif verdicts and not ahead:
        said.append(f"It is clearly more accurate than {', '.join(verdicts)}.")
    return " ".join(said)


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
    name, strategies = outcome["primary"], outcome["strategies"]
    ours, rival = strategies[name], outcome["equal_tokens"]
    said.append(
        f"{name} scored {_figures(ours)} an answer, and one plain response "
        f"{_figures(strategies['base'])}."
    )
    if not any(own["accuracy"] for own in strategies.values()):
        nothing = "No answer was graded right. Read a few, and check the budget and the extractor."
        return [*said, nothing, *caveats]
    said.append(
        f"On {ours['questions']} {outcome['split']} questions, {name} against base: "
        f"{_judgement(ours['delta'])}, {points(ours['delta'])} points."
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
    said += filter(None, [_among_the_others(outcome)])
    if outcome["config"]["controls"] or len(outcome["config"].get("strategies", ())) > 1:
        said.append(
            f"At its own {rival['tokens_per_answer']:.0f} tokens an answer, the best rival is "
            f"{mix_of(rival)}. Against that: {_judgement(rival['delta'])}, "
            f"{points(rival['delta'])}."
        )
    return said + caveats


def _judgement(delta: dict[str, float]) -> str:
    return "better" if delta["low"] > 0 else "worse" if delta["high"] < 0 else "cannot tell"
