import json
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from upturn.cli import options
from upturn.errors import InputError
from upturn.tasks import columns
from upturn.tasks.extract import extract
from upturn.tasks.tables import read_rows
from upturn.tasks.verify import Verifier

RESPONSE_COLUMNS = ("response", "completion", "output", "model_output")


def grade(
    file: Annotated[Path, Argument(help="Rows with a response and a gold answer.")],
    response_column: Annotated[str | None, Option(help="The column of responses.")] = None,
    answer_column: options.AnswerColumn = None,
    box_only: Annotated[bool, Option("--box-only", help="Read only boxed answers.")] = False,
    as_json: options.Json = False,
) -> None:
    """Grade responses, as training and evaluation do."""
    response_names = columns.names_for(response_column, RESPONSE_COLUMNS)
    answer_names = columns.names_for(answer_column, columns.ANSWER_COLUMNS)
    cases = []
    for row in read_rows(file, response_names):
        response = columns.text_of(row.cells[columns.find_column(row, response_names)], row)
        gold = columns.gold_of(row, columns.find_column(row, answer_names))
        if not gold:
            raise InputError(f"{row.place}: the gold answer is empty.")
        reason, answer = row.cells.get("finish_reason"), None
        if reason != "length":
            answer = extract(response, "box" if box_only else "final", stopped=reason == "stop")
        cases.append((answer.text if answer else None, gold))
    num_correct = 0
    with closing(Verifier()) as verify:
        for extracted, gold in cases:
            num_correct += (correct := verify(extracted, gold))
            if as_json:
                print(json.dumps({"extracted": extracted, "correct": correct}))
    if not as_json:
        unanswered = sum(extracted is None for extracted, _ in cases)
        print(f"{num_correct} of {len(cases)} correct. {unanswered} gave no answer.")
