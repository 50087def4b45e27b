"""Flags that several commands share. Only those that are given override a file of settings."""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from upturn.core.config import CONTROLS, PRESETS, STRATEGIES
from upturn.core.errors import InputError

_NAMES = f"{', '.join(STRATEGIES)}, or module:object."

# By panel of the help, and by the name of the setting: its type, its help, and any other spelling.
_PANELS: dict[str, dict[str, tuple[Any, ...]]] = {
    "Options": {
        "config": (Path, "A TOML file of settings. Flags win."),
        "model": (str, "The model: a Hub ID, ID@revision, or a folder."),
        "engine": (str, "auto, openvino, transformers, vllm, ray, ray:ENGINE, or a server's URL."),
        "strategy": (str, _NAMES),
        "strategies": (list[str], f"{_NAMES} Repeatable.", "--strategy"),
        "preset": (str, f"{', '.join(PRESETS)}."),
    },
    "When thinking ends (auto)": {
        "tolerance": (float, "The share of answers that stopping early may change: 0.02."),
        "thinking_budget": (int, "The most tokens of thinking. The reply comes after them."),
        "effort": (str, "minimal, low, medium: 512, 2,048, 8,192 tokens. high: no early stop."),
        "token_price": (float, "Vote while 1,000 tokens buy this chance of a right answer."),
        "calibration": (str, "A folder from upturn calibrate."),
    },
    "How questions are asked": {
        "max_tokens": (int, "The most tokens of a response, thinking included."),
        "thinking": (bool, "Unless given, the chat template decides.", "--thinking/--no-thinking"),
        "prompt_suffix": (str, "Text to put after every question."),
        "temperature": (float, "Of sampling. 0 is greedy."),
        "top_k": (int, "Sample from so many tokens. 0 is all."),
        "top_p": (float, "Sample from this share of the probability."),
        "seed": (int, "Moves the model's samples."),
        "sampling_seed": (int, "Moves the model's samples."),
        "short_answer": (bool, "Whether questions have one.", "--short-answer/--no-short-answer"),
    },
    "Where it runs": {
        "served_model": (str, "Its name on a server that has several."),
        "engine_tag": (str, "Your name for a server's weights, so that runs share their samples."),
        "engine_options": (
            list[str],
            "NAME=VALUE for --engine vllm. Repeatable.",
            "--engine-option",
        ),
        "precision": (str, "Of the openvino engine: int8, or int4, which is faster for one user."),
        "device": (str, "auto, cpu, cuda, cuda:N or mps."),
        "trust_remote_code": (bool, "Let a model run its own Python code.", "--trust-remote-code"),
        "concurrency": (int, "The most requests to a server at once: 64."),
        "timeout": (float, "Seconds that a server may stay silent: 600."),
        "retries": (int, "Of a request that a server failed."),
        "workers": (int, "Ray actors; one a GPU or node if unset."),
        "archive": (Path, "Keep a text copy of the generations here."),
    },
    "Question files and grading": {
        "data": (str, "Training and validation questions: a file, an hf:// address, or gsm8k."),
        "test_data": (str, "Evaluate on these, and not on validation questions."),
        "question_column": (str, "The column of questions, if it has an unusual name."),
        "answer_column": (str, "The column of gold answers, likewise."),
        "answer_index": (str, "Whether a number as gold counts options from 0 or 1, or is text."),
        "extractor": (str, "final, box, or whole: all the text after any thinking."),
        "verifier": (str, "Your own verifier(answer, gold), as module:name or file.py:name."),
    },
    "Evaluation": {
        "eval_examples": (int, "Questions to evaluate on."),
        "evaluation_group": (int, "Answers to each, N. The plain model gives 2N."),
        "controls": (list[str], f"all, {', '.join(CONTROLS)}. Repeatable.", "--control"),
    },
    "Other strategies": {
        "samples": (int, "vote, adaptive_vote: how many, at most."),
        "min_confidence": (float, "confident_answer, adaptive_vote: stop at this confidence."),
        "probe_every": (int, "confident_answer, stable_answer: tokens between probes."),
        "probe_cue": (str, "confident_answer: probe before this word instead."),
        "agreeing_probes": (int, "stable_answer: stop at so many equal probes."),
    },
    "The paper's method": {
        "heads": (str, "Trained heads: a folder, a built-in name, or a Hub ID."),
        "threshold": (float, "Correct an answer whose gate score is lower."),
        "encoder": (str, "The model that the heads read."),
        "encoder_layers": (int, "Load only this many of its first layers."),
        "seeds": (list[int], "Moves the heads and their draws. Repeatable.", "--seed"),
        "train_examples": (int, "Questions to train on."),
        "calibration_examples": (int, "Further questions, for the gate's temperature."),
        "group": (int, "Rollouts of a training question, N."),
        "cuts": (int, "Cuts drawn from a failed rollout, G."),
        "suffixes": (int, "Endings tried at each cut, M."),
        "steps": (int, "Steps of the cut policy."),
    },
}

COLUMNS = ("question_column", "answer_column", "answer_index")
GRADING = (*COLUMNS, "extractor", "verifier")
SAMPLING = ("max_tokens", "thinking", "prompt_suffix", "temperature", "top_k", "top_p")
RUNNING = (
    *("engine", "served_model", "engine_tag", "engine_options", "device", "trust_remote_code"),
    *("precision", "concurrency", "timeout", "retries"),
)
TACTICS = (
    *("tolerance", "thinking_budget", "effort", "token_price", "calibration", "heads"),
    *_PANELS["Other strategies"],
)
ANSWERING = (
    "config",
    "model",
    "strategy",
    "short_answer",
    "threshold",
    *TACTICS,
    *SAMPLING,
    *RUNNING,
)
STUDYING = (
    *("config", "model", "preset", "strategies", "data", "test_data", "workers", "archive"),
    *("sampling_seed", *_PANELS["Evaluation"], *_PANELS["The paper's method"]),
    *(*TACTICS, *SAMPLING, *RUNNING, *GRADING),
)

DryRun = Annotated[bool, Option("--dry-run", help="Count what would be generated, and stop.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output that holds other work.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, an object a line.")]

Command = Callable[..., None]


def taking(*names: str) -> Callable[[Command], Command]:
    """Gives a command these flags after its own. It receives those that were given, by keyword."""

    def add(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()

        @wraps(command)
        def invoke(**flags: Any) -> None:
            given = {name: value for name, value in flags.items() if value is not None}
            if "calibration" in given:  # one setting holds what was fitted, of either kind
                if "heads" in given:
                    raise InputError("Give --calibration or --heads, not both.")
                given["heads"] = given.pop("calibration")
            command(**given)

        vars(invoke)["__signature__"] = inspect.Signature([*own, *_parameters(names)])
        return invoke

    return add


def _parameters(names: Collection[str]) -> Iterator[inspect.Parameter]:
    for panel, flags in _PANELS.items():
        for name in filter(names.__contains__, flags):
            kind, text, *spellings = flags[name]
            option = Option(*spellings, help=text, rich_help_panel=panel, show_default=False)
            annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
            yield inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
            )
