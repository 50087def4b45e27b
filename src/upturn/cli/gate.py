import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from upturn.cli import options
from upturn.core.config import Config
from upturn.core.extras import require


@options.taking(
    "encoder", "encoder_layers", "threshold", "device", "trust_remote_code", *options.GRADING
)
def gate(
    file: Annotated[
        Path, Argument(help="Rows with a question, a response, and a label or a gold answer.")
    ],
    output: Annotated[Path, Option(help="The folder to write.")],
    folds: Annotated[int, Option(min=2, help="Parts of the questions, each scored in turn.")] = 5,
    signal: Annotated[
        list[str] | None, Option(help="A column of other scores, to compare with. Repeatable.")
    ] = None,
    response_column: Annotated[str | None, Option(help="The column of responses.")] = None,
    label_column: Annotated[str | None, Option(help="The column that says true or false.")] = None,
    context: Annotated[
        int | None, Option(min=1, help="The most tokens that the encoder reads of a row.")
    ] = None,
    encoder_int8: Annotated[bool, Option("--encoder-int8", help="Read in int8, on x86.")] = False,
    archive: Annotated[Path | None, Option(help="Keep a text copy of the features here.")] = None,
    seed: Annotated[int, Option(help="Moves the gate's training.")] = 42,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **shared: Any,
) -> None:
    """Train and judge the paper's gate on responses that you have. Run it again after a stop."""
    own = {name: value for name, value in locals().items() if name in Config.model_fields}
    require("local", "upturn gate")
    from upturn.paper.gate_study.report import render
    from upturn.paper.gate_study.workflow import judge_gate

    config = Config.checked({**own, **shared, "seeds": [seed]})
    result = judge_gate(file, config, folds, context, response_column, label_column, signal or ())
    print("\n".join(map(json.dumps, result["gates"])) if as_json else render(result).rstrip())
