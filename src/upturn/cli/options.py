"""Flags that several commands share. None means "not given", so that saved settings can apply."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from upturn.config import STRATEGIES

ENGINE, ASKING, DATA = "Where it runs", "How questions are asked", "Question files and grading"
THINKING, OTHERS = "When thinking ends (auto)", "Other strategies"
EVALUATION, PAPER = "Evaluation", "The paper's method"

ConfigFile = Annotated[Path | None, Option(help="A TOML file of settings. Flags win.")]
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
    Option(rich_help_panel=PAPER, help="Correct an answer whose gate score is lower."),
]
SamplingSeed = Annotated[
    int | None, Option(rich_help_panel=ASKING, help="Moves the model's samples.")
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


def _in(panel: str, text: str, *flags: str) -> Any:
    return Option(*flags, help=text, rich_help_panel=panel, show_default=False)


Tolerance = Annotated[
    float | None,
    _in(THINKING, "The share of answers that stopping early may change: 0.02. 0 never stops."),
]
ThinkingBudget = Annotated[
    int | None, _in(THINKING, "The most tokens of thinking. The reply comes after them.")
]
Effort = Annotated[
    str | None,
    _in(THINKING, "minimal, low, medium: 512, 2,048, 8,192 of thinking. high: no early stop."),
]
TokenPrice = Annotated[
    float | None, _in(THINKING, "Vote while 1,000 tokens buy this chance of a right answer.")
]
Samples = Annotated[int | None, _in(OTHERS, "vote, adaptive_vote: how many, at most.")]
MinConfidence = Annotated[
    float | None, _in(OTHERS, "confident_answer, adaptive_vote: stop at this confidence.")
]
ProbeEvery = Annotated[
    int | None, _in(OTHERS, "confident_answer, stable_answer: tokens between probes.")
]
ProbeCue = Annotated[str | None, _in(OTHERS, "confident_answer: probe before this word instead.")]
AgreeingProbes = Annotated[int | None, _in(OTHERS, "stable_answer: stop at so many equal probes.")]
ShortAnswer = Annotated[
    bool | None,
    _in(
        ASKING, "Say whether questions have an answer to judge.", "--short-answer/--no-short-answer"
    ),
]
Temperature = Annotated[float | None, _in(ASKING, "Of sampling. 0 is greedy.")]
TopK = Annotated[int | None, _in(ASKING, "Sample from so many tokens. 0 is all.")]
TopP = Annotated[float | None, _in(ASKING, "Sample from this share of the probability.")]
Concurrency = Annotated[int | None, _in(ENGINE, "The most requests to a server at once: 64.")]
Timeout = Annotated[float | None, _in(ENGINE, "Seconds that a server may stay silent: 600.")]
Retries = Annotated[int | None, _in(ENGINE, "Of a request that a server failed.")]
PromptSuffix = Annotated[
    str | None, Option(rich_help_panel=ASKING, help="Text to put after every question.")
]
Archive = Annotated[
    Path | None, Option(rich_help_panel=ENGINE, help="Keep a text copy of the generations here.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Count what would be generated, and stop.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output that holds other work.")]
Json = Annotated[bool, Option("--json", help="Print JSON, an object a line.")]

# Groups of flags, by the names of their settings.
RUNNING = {
    "model": Model,
    "engine": Engine,
    "served_model": ServedModel,
    "engine_tag": EngineTag,
    "engine_options": EngineOptions,
    "device": Device,
    "trust_remote_code": TrustRemoteCode,
    "concurrency": Concurrency,
    "timeout": Timeout,
    "retries": Retries,
}
SAMPLING = {
    "max_tokens": MaxTokens,
    "thinking": Thinking,
    "prompt_suffix": PromptSuffix,
    "temperature": Temperature,
    "top_k": TopK,
    "top_p": TopP,
}
TACTICS = {
    "tolerance": Tolerance,
    "thinking_budget": ThinkingBudget,
    "effort": Effort,
    "token_price": TokenPrice,
    "samples": Samples,
    "min_confidence": MinConfidence,
    "probe_every": ProbeEvery,
    "probe_cue": ProbeCue,
    "agreeing_probes": AgreeingProbes,
}
GRADING = {
    "question_column": QuestionColumn,
    "answer_column": AnswerColumn,
    "answer_index": AnswerIndex,
    "extractor": Extractor,
    "verifier": Verifier,
}
ANSWERING = {
    "config": ConfigFile,
    "strategy": Strategy,
    "heads": Heads,
    **TACTICS,
    **SAMPLING,
    "short_answer": ShortAnswer,
    **RUNNING,
    "threshold": Threshold,
}

Command = Callable[..., None]


def taking(**flags: Any) -> Callable[[Command], Command]:
    """Gives a command these flags after its own. It receives them as keyword arguments."""

    def add(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        kind = inspect.Parameter.KEYWORD_ONLY
        more = [inspect.Parameter(n, kind, default=None, annotation=a) for n, a in flags.items()]
        vars(command)["__signature__"] = inspect.Signature([*own, *more])
        return command

    return add


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
