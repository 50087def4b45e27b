import json
import logging
import textwrap
from typing import Annotated, Any

from typer import Argument

from upturn.cli import options

SHOWN_ROWS = 3


@options.taking(*options.COLUMNS)
def data(
    file: Annotated[str, Argument(help="A file, hf://datasets/OWNER/NAME/FILE, or gsm8k.")],
    as_json: options.AsJson = False,
    **flags: Any,
) -> None:
    """Show how a file of questions is read."""
    from upturn.lab.questions.reading import describe_columns, read_questions

    read = read_questions(file, named=[*map(flags.get, options.COLUMNS)], gold="optional")
    if as_json:
        logging.getLogger(__name__).info("%s", describe_columns(read.provenance))
        for question in read.questions:
            print(json.dumps({"question": question.text, "answer": question.gold}))
        return
    print(describe_columns(read.provenance))
    for question in read.questions[:SHOWN_ROWS]:
        gold = question.gold or "(none)"
        print(f"\nQuestion:\n{textwrap.indent(question.text, '  ')}\nAnswer: {gold}")
