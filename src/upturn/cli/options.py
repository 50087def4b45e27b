"""Flags that several commands share. None means "not given", so that saved settings can apply."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from upturn.config import STRATEGIES, Tactics

ENGINE, ASKING, DATA = "Where it runs", "How questions are asked", "Question files and grading"
TRAINING, EVALUATION = "Training", "Evaluation"

Model = Annotated[str | None, Option(help="The model: a Hub ID, ID@revision, or a folder.")]
Engine = Annotated[
    str | None,
    Option(help="auto, openvino, transformers, vllm, ray, ray:ENGINE, or a server's URL."),
]
ServedModel = Annotated[
    str | None, Option(rich_help_panel=ENGINE, help="Its name on a server that has several.")
]
EngineTag = Annotated[
    str | None,
    Option(
        rich_help_panel=ENGINE,
        help="Any new word, when a server's weights changed under the same name.",
    ),
]
EngineOptions = Annotated[
    list[str] | None,
    Option(
        "--engine-option",
        metavar="NAME=VALUE",
        rich_help_panel=ENGINE,
        help="For --engine vllm, such as tensor_parallel_size=2. Repeatable.",
    ),
]
Device = Annotated[
    str | None, Option(rich_help_panel=ENGINE, help="auto, cpu, cuda, cuda:N or mps.")
]
Heads = Annotated[
    str | None, Option(help="A folder from calibrate or train, a built-in name, or a Hub ID.")
]
MaxTokens = Annotated[
    int | None,
    Option(rich_help_panel=ASKING, help="The most tokens of a response, thinking included."),
]
Threshold = Annotated[
    float | None,
    Option(rich_help_panel=ASKING, help="Correct an answer whose gate score is lower."),
]
SamplingSeed = Annotated[
    int | None, Option(rich_help_panel=ASKING, help="Moves the reasoner's samples.")
]
QuestionColumn = Annotated[
    str | None,
    Option(rich_help_panel=DATA, help="The column of questions, if it has an unusual name."),
]
AnswerColumn = Annotated[
    str | None, Option(rich_help_panel=DATA, help="The column of gold answers, likewise.")
]
AnswerIndex = Annotated[
    str | None,
    Option(
        rich_help_panel=DATA,
        help="Whether a number as gold counts the options from 0 or 1, or is an option's text.",
    ),
]
Extractor = Annotated[
    str | None,
    Option(rich_help_panel=DATA, help="final, box, or whole: all the text after any thinking."),
]
Verifier = Annotated[
    str | None,
    Option(
        rich_help_panel=DATA,
        help="Your own verifier(answer, gold), as module:function or file.py:function.",
    ),
]
TrustRemoteCode = Annotated[
    bool | None,
    Option(
        "--trust-remote-code",
        rich_help_panel=ENGINE,
        help="Let a model run the Python code that it comes with.",
    ),
]
Thinking = Annotated[
    bool | None,
    Option(
        "--thinking/--no-thinking",
        rich_help_panel=ASKING,
        help="Turn the model's thinking on or off. Unless given, its template decides.",
        show_default=False,
    ),
]
_STRATEGIES = f"{', '.join(STRATEGIES)}, or module:object."
Strategy = Annotated[str | None, Option(help=_STRATEGIES)]
Strategies = Annotated[list[str] | None, Option("--strategy", help=f"{_STRATEGIES} Repeatable.")]


def _tactic(text: str, *flags: str) -> Any:
    return Option(*flags, help=text, rich_help_panel="Strategies' settings", show_default=False)


Tolerance = Annotated[
    float | None,
    Option(help="The share of answers that stopping early may change: 0.02. 0 never stops early."),
]
ThinkingBudget = Annotated[
    int | None, Option(help="The most tokens of thinking. The reply comes after them.")
]
Effort = Annotated[
    str | None,
    Option(help="minimal, low or medium: 512, 2,048 or 8,192 of thinking. high: no early stop."),
]
TokenPrice = Annotated[
    float | None, _tactic("auto: vote while 1,000 tokens buy this chance of a right answer.")
]
Samples = Annotated[int | None, _tactic("vote, adaptive_vote: how many, at most.")]
MinConfidence = Annotated[
    float | None, _tactic("confident_answer, adaptive_vote: stop at this confidence.")
]
ProbeEvery = Annotated[
    int | None, _tactic("confident_answer, stable_answer: tokens between probes.")
]
ProbeCue = Annotated[str | None, _tactic("confident_answer: probe before this word instead.")]
AgreeingProbes = Annotated[int | None, _tactic("stable_answer: stop at so many equal probes.")]
ShortAnswer = Annotated[
    bool | None,
    _tactic("Say whether questions have an answer to judge.", "--short-answer/--no-short-answer"),
]
PromptSuffix = Annotated[
    str | None, Option(rich_help_panel=ASKING, help="Text to put after every question.")
]
Archive = Annotated[
    Path | None, Option(rich_help_panel=ENGINE, help="Keep a text copy of the generations here.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Count what would be generated, and stop.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output that holds other work.")]
Json = Annotated[bool, Option("--json", help="Print JSON, an object a line.")]

MODEL_FLAGS = (
    "heads",
    "model",
    "engine",
    "served_model",
    "engine_tag",
    "engine_options",
    "device",
    "max_tokens",
    "threshold",
    "thinking",
    "seed",
    "trust_remote_code",
    "strategy",
    "token_price",
    *Tactics.model_fields,
)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
