import json
import logging
import textwrap
from typing import Annotated

from typer import Argument

from upturn.cli import options

SHOWN_ROWS = 3


def data(
    file: Annotated[str, Argument(help="A file, hf://datasets/OWNER/NAME/FILE, or gsm8k.")],
    question_column: options.QuestionColumn = None,
    answer_column: options.AnswerColumn = None,
    answer_index: options.AnswerIndex = None,
    as_json: options.Json = False,
) -> None:
    """Show how a file of questions is read."""
    from upturn.tasks.questions import describe_columns, read_questions

    read = read_questions(
        file, named=(question_column, answer_column, answer_index), gold="optional"
    )
    if as_json:
        logging.getLogger(__name__).info("%s", describe_columns(read.provenance))
        for question in read.questions:
            print(json.dumps({"question": question.text, "answer": question.gold}))
        return
    print(describe_columns(read.provenance))
    for question in read.questions[:SHOWN_ROWS]:
        gold = question.gold or "(none)"
        print(f"\nQuestion:\n{textwrap.indent(question.text, '  ')}\nAnswer: {gold}")
