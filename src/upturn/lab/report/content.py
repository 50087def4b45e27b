"""A report's tables, apart from how Markdown or HTML shows them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from upturn.core.markdown import counted, interval

Outcome = dict[str, Any]


@dataclass(frozen=True)
class Section:
    title: str
    note: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = field(default_factory=list)


def points(delta: dict[str, float]) -> str:
    return f"{100 * delta['mean']:+.1f} [{100 * delta['low']:+.1f}, {100 * delta['high']:+.1f}]"


def title(outcome: Outcome) -> str:
    provenance = outcome["provenance"]
    data = provenance["data"].get("test") or provenance["data"]["train"]
    model, source = provenance["reasoner"]["name"], data["source"]
    return f"{PurePath(model).name} on {PurePath(source).name}"


def mix_of(rival: dict[str, Any]) -> str:
    shares = rival["control"]
    if len(shares) == 1:
        return str(next(iter(shares)))
    return " and ".join(
        f"{name} for {100 * share:.0f} answers in 100" for name, share in shares.items()
    )


def sections(outcome: Outcome) -> list[Section]:
    strategies = outcome["strategies"]
    found = [
        _accuracy(strategies),
        _head_to_head(outcome),
        _equal_tokens(outcome),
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


def _head_to_head(outcome: Outcome) -> Section:
    rivals = outcome.get("head_to_head", {})
    rows = [
        [
            _label(name, outcome["strategies"][name]),
            points(each["delta"]),
            f"{each['better']} and {each['worse']}",
            interval(each["token_ratio"]),
        ]
        for name, each in rivals.items()
    ]
    return Section(
        f"{outcome['primary']} against each other strategy",
        "On the questions that both met. Tokens are a ratio, so 0.50 is half as many.",
        ["Against", "Points", "Questions won and lost", "Tokens"],
        rows if len(rows) > 1 else [],
    )


def _equal_tokens(outcome: Outcome) -> Section:
    rows = [
        [name, mix_of(each), f"{each['control_accuracy']:.1%}", points(each["delta"])]
        for name, each in outcome.get("equal_tokens_by_strategy", {}).items()
    ]
    return Section(
        f"{outcome['primary']} at equal tokens",
        "Each rival gets the best mix of its settings that spends no more.",
        ["Against", "Its mix", "Its accuracy", "Points"],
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
        "so lucky first rollouts do not raise it. For a strategy that can start again, it is a "
        "mean over orders of the samples, and the counts are of one order."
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
