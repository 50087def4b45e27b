"""What a report says, apart from how Markdown or HTML shows it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

Outcome = dict[str, Any]

CLOSE = 0.02


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = field(default_factory=list)


def points(delta: dict[str, float]) -> str:
    return f"{100 * delta['mean']:+.1f} [{100 * delta['low']:+.1f}, {100 * delta['high']:+.1f}]"


def counted(counts: Mapping[str, float]) -> str:
    return ", ".join(f"{count:,.0f} {name}" for name, count in counts.items() if count)


def title(outcome: Outcome) -> str:
    provenance = outcome["provenance"]
    data = provenance["data"].get("test") or provenance["data"]["train"]
    model, source = provenance["reasoner"]["name"], data["source"]
    return f"{PurePath(model).name} on {PurePath(source).name}"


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
        f"{_judgement(ours['delta'])}. On {ours['questions']} {outcome['split']} questions, {name} "
        f"is {points(ours['delta'])} points from base."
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
        mix = " and ".join(f"{share:.0%} {control}" for control, share in rival["control"].items())
        said.append(
            f"At its own {rival['tokens_per_answer']:.0f} tokens an answer, the best control is "
            f"{mix}. Against that: {_judgement(rival['delta']).lower()}, {points(rival['delta'])}."
        )
    return said + caveats


def _judgement(delta: dict[str, float]) -> str:
    return "Better" if delta["low"] > 0 else "Worse" if delta["high"] < 0 else "Cannot tell"


def sections(outcome: Outcome) -> list[Section]:
    strategies = outcome["strategies"]
    found = [
        _accuracy(strategies),
        _cost(strategies),
        _first_rollouts(strategies),
        _sources(strategies),
        _gates(strategies),
    ]
    found += [_seeds(outcome.get("seeds", {})), _training(outcome.get("training", {}))]
    return [section for section in [*found, _provenance(outcome["provenance"])] if section.rows]


def _label(name: str, figures: dict[str, Any]) -> str:
    return f"{name} (a ceiling: uses gold)" if figures["ceiling"] else name


def _accuracy(strategies: dict[str, Any]) -> Section:
    rows = [
        [
            _label(name, figures),
            figures["questions"],
            f"{figures['responses'] / figures['questions']:.0f}",
            *(f"{figures[rate]:.1%}" for rate in ("accuracy", "pass_rate", "vote_accuracy")),
            "" if name == "base" else points(figures["delta"]),
        ]
        for name, figures in strategies.items()
    ]
    return Section(
        "Accuracy",
        "Brackets hold a 95% interval, paired by question: a strategy that met fewer questions is "
        "compared with base on just those. Pass rate and vote favour the "
        "strategies with more answers to a question.",
        [
            "Strategy",
            "Questions",
            "Answers each",
            "Accuracy",
            "Pass rate",
            "Vote",
            "Points over base",
        ],
        rows,
    )


def _cost(strategies: dict[str, Any]) -> Section:
    tokens = {
        "Generated": "generated_tokens",
        "In probes": "probe_tokens",
        "Overshoot": "overshoot_tokens",
        "Allowance": "allowance_tokens",
        "Read by the encoder": "encoder_tokens",
    }
    shares = {"Corrected": "corrections", "Fixed": "fixed", "Broken": "broken"}
    columns = {
        title: (key, ".1%" if title in shares else ",.0f")
        for title, key in (tokens | shares).items()
        if any(figures.get(key) for figures in strategies.values())
    }
    rows = [
        [
            name,
            *(format(own.get(key, 0) / own["responses"], form) for key, form in columns.values()),
        ]
        for name, own in strategies.items()
    ]
    return Section(
        "Cost of one answer",
        "In tokens, and in shares of the answers. The allowance is the most that a strategy could "
        "generate. Stored tokens count in full.",
        ["Strategy", *columns],
        rows,
    )


def _first_rollouts(strategies: dict[str, Any]) -> Section:
    rows = [
        [
            name,
            *(
                f"{n['right']:.0f} of {n['responses']:.0f}"
                for n in figures["by_first_rollout"].values()
            ),
            points(figures["delta_from_first_rollouts"]),
        ]
        for name, figures in strategies.items()
        if figures["by_first_rollout"] and figures["corrections"]
    ]
    header = ["Strategy", "Was right", "Was wrong", "Was truncated", "Points over first rollouts"]
    note = (
        "How many responses ended up right. The last column counts only answers fixed and broken, "
        "so lucky first rollouts do not raise it."
    )
    return Section("By first rollout", note, header, rows)


def _sources(strategies: dict[str, Any]) -> Section:
    rows = [
        [name, counted(figures["answer_sources"]), f"{figures['undecided']:,.0f}"]
        for name, figures in strategies.items()
        if figures.get("answer_sources")
    ]
    note = "A guessed answer is the number that a response concludes on, with no box or label."
    return Section("How answers were found", note, ["Strategy", "Answers", "With no verdict"], rows)


def _gates(strategies: dict[str, Any]) -> Section:
    def interval(value: dict[str, float] | None) -> str:
        return f"{value['mean']:.2f} [{value['low']:.2f}, {value['high']:.2f}]" if value else ""

    rows = [
        [
            name,
            interval(gate["auroc"]),
            interval(gate["within_question_auroc"]),
            gate["mixed_questions"],
            f"{gate['calibration_error']:.3f}",
        ]
        for name, figures in strategies.items()
        if (gate := figures.get("gate"))
    ]
    return Section(
        "Gate",
        "On rollouts that have an answer. Within a question, only those with both right and "
        "wrong answers count.",
        ["Strategy", "AUROC", "Within a question", "Such questions", "Calibration error"],
        rows,
    )


def _seeds(seeds: dict[str, Any]) -> Section:
    rows = [
        [seed, run["status"], points(run["delta"]) if run["delta"] else "not evaluated"]
        for seed, run in seeds.items()
    ]
    return Section("Seeds", "", ["Seed", "Status", "Points over base"], rows)


def _training(training: dict[str, Any]) -> Section:
    rows = []
    for name, history in training.items():
        tried = sum(row["samples"] for row in history["rescues"])
        rescued = sum(row["samples"] * row["rescued"] for row in history["rescues"])
        gate = history["gate"]
        rows.append(
            [
                name,
                f"{gate['right']} of {gate['examples']}",
                f"{gate['temperature']:.2f}",
                f"{history['threshold']:.2f}",
                f"{rescued:.0f} of {tried}",
            ]
        )
    header = ["Strategy", "Gate examples right", "Temperature", "Threshold", "Rescues that worked"]
    return Section("Training", "", header, rows)


def _provenance(provenance: dict[str, Any]) -> Section:
    engine, work = provenance["engine"], provenance["work"]
    rows = [
        *(
            [p.title(), provenance[p]["name"], provenance[p]["revision"] or ""]
            for p in ("reasoner", "encoder")
            if provenance[p]
        ),
        *(
            [f"Data ({split})", data["source"], data["sha256"]]
            for split, data in provenance["data"].items()
        ),
        *(
            [
                f"Columns ({split})",
                ", ".join(data["columns"]),
                f"Not used: {', '.join(data['unused_columns'])}",
            ]
            for split, data in provenance["data"].items()
            if data.get("unused_columns")
        ),
        [
            "Engine",
            ", ".join(filter(None, map(engine.get, ("name", "precision", "tuning")))),
            engine["identity"],
        ],
        ["Hardware", provenance["hardware"], ""],
    ]
    note = (
        f"The command generated {work['new_tokens']:,} new tokens in {work['wall_seconds']:.0f} s. "
        "Anything else came from the store."
    )
    return Section("Provenance", note, ["Part", "Name", "Revision or SHA-256"], rows)
