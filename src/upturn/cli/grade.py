import json
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from upturn.answers.custom import grader_for
from upturn.answers.extract import Extractor
from upturn.cli import options
from upturn.core.errors import InputError
from upturn.core.markdown import counted
from upturn.lab.questions.columns import Columns
from upturn.lab.questions.responses import answer_of, read_responses


@options.taking(*options.GRADING[1:])
def grade(
    file: Annotated[Path, Argument(help="Rows with a response and a gold answer.")],
    response_column: Annotated[str | None, Option(help="The column of responses.")] = None,
    box_only: Annotated[bool, Option("--box-only", help="As --extractor box.")] = False,
    as_json: options.AsJson = False,
    **flags: Any,
) -> None:
    """Grade responses, as training and evaluation do."""
    rule: Any = flags.get("extractor") or ("box" if box_only else "final")
    if rule not in get_args(Extractor) or (box_only and rule != "box"):
        raise InputError(
            f"Give --box-only, or one --extractor of {', '.join(get_args(Extractor))}."
        )
    table, responses = read_responses(
        file, response_column, Columns(*map(flags.get, options.COLUMNS))
    )
    golds = table.golds(whole=rule == "whole", never=list(table.used))
    if "" in golds:
        raise InputError(f"{table.rows[golds.index('')].place}: the gold answer is empty.")
    verdicts: list[dict[str, Any]] = []
    with closing(grader_for(flags.get("verifier"))) as verify:
        for row, response, gold in zip(table.rows, responses, golds, strict=True):
            answer = answer_of(row, response, rule)
            text = answer.text if answer else None
            verdicts.append(
                {
                    "extracted": text,
                    "correct": verify(text, gold),
                    "answer_source": answer.source if answer else "none",
                    "undecided": verify.undecided.get((text, gold)),
                }
            )
            if as_json:
                print(json.dumps(verdicts[-1]))
    if not as_json:
        sources = Counter(verdict["answer_source"] for verdict in verdicts)
        num_correct, unanswered = sum(v["correct"] for v in verdicts), sources.pop("none", 0)
        print(f"{num_correct} of {len(verdicts)} correct. {unanswered} gave no answer.")
        if sources:
            print(f"Answers were found so: {counted(sources)}.")
        if undecided := Counter(v["undecided"] for v in verdicts if v["undecided"]):
            print(f"No verdict, and not counted as right: {counted(undecided)}.")
