"""Every setting, with its default and its limits, and the presets."""

import json
import logging
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import pydantic
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from upturn.core.errors import InputError

log = logging.getLogger(__name__)

Count = Annotated[int, Field(ge=1)]
Instruction = Annotated[str, Field(pattern=r"\S")]
GateFeature = Literal["answer", "middle_end", "middle_mean", "logprob"]
Seed = Annotated[int, Field(ge=0, lt=2**63)]

SMOL_REASONER = "HuggingFaceTB/SmolLM2-1.7B-Instruct@31b70e2e869a7173562077fd711b654946d38674"
SMOL_ENCODER = "HuggingFaceTB/SmolLM2-360M-Instruct@a10cc1512eabd3dde888204e902eca88bddb4951"
THINKING_REASONER = "HuggingFaceTB/SmolLM3-3B@fcdab600285a1a9288ed2b08a38e2499bb9cca79"
QWEN2_REASONER = "Qwen/Qwen2.5-7B-Instruct@bb46c15ee4bb56c5b63245ef50fd7637234d6f75"
QWEN2_ENCODER = "Qwen/Qwen2.5-0.5B-Instruct@7ae557604adf67be50417f59c2c2f167def9a775"

_BOXED = {
    "extractor": "box",
    "prompt_suffix": "\n\nReason step by step, and put your final answer in \\boxed{}.",
}
PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    "paper": {
        **_BOXED,
        "model": "Qwen/Qwen3-4B",
        "max_tokens": 8192,
        "temperature": 0.6,
        "train_examples": 512,
        "group": 8,
        "cuts": 8,
        "suffixes": 8,
        "steps": 30,
        "evaluation_group": 16,
    },
    "thinking": {
        **_BOXED,
        "model": THINKING_REASONER,
        "encoder_int8": True,
        "max_tokens": 1280,
        "temperature": 0.6,
        "top_k": 0,
        "top_p": 0.95,
        "cut_unit": "paragraph",
        "allow_single_class": True,
    },
    "reproduction": {
        **_BOXED,
        "model": QWEN2_REASONER,
        "max_tokens": 512,
        "train_examples": 8,
        "eval_examples": 4,
        "group": 4,
        "cuts": 4,
        "suffixes": 2,
        "steps": 2,
        "evaluation_group": 2,
    },
}


STRATEGIES = (
    *("single", "force", "thinking_off", "confident_answer", "stable_answer"),
    *("vote", "adaptive_vote", "correct", "auto"),
)
# Controls that only choose among the base samples, and so generate nothing of their own.
SELECTIONS = ("majority", "best_by_logprob", "best_by_gate", "upturn_weighted_vote")
# Controls that see every question. They cost one sample, base's own samples, and a few tokens.
CHEAP_CONTROLS = ("greedy", "restart", "forced")
CONTROLS = (
    *SELECTIONS,
    "greedy",
    "instructed",
    "forced",
    "restart",
    "random_cut",
    "inline",
    "continue",
    "turn_after",
    "wait",
    "oracle_gate",
)
PLAIN_CONTROLS = ("majority", "best_by_logprob", "greedy", "instructed")  # no part of the paper


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Any) -> Self:
        """As the constructor, with one plain message for all that is wrong."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise InputError(f"Bad settings. {explain(error, 'settings')}.") from error


def explain(error: pydantic.ValidationError, whole: str, most: int | None = None) -> str:
    return "; ".join(
        f"{'.'.join(map(str, problem['loc'])) or whole}: "
        + (
            "no such setting"
            if problem["type"] == "extra_forbidden"
            else problem["msg"].removeprefix("Value error, ")
        )
        for problem in error.errors()[:most]
    )


def assignments(texts: Iterable[str]) -> dict[str, Any]:
    """Each is NAME=VALUE, where a value is JSON or else text."""
    parsed = {}
    for name, equals, value in (str(text).partition("=") for text in texts):
        if not equals:
            raise InputError(f"Write {name!r} as NAME=VALUE.")
        parsed[name := name.replace("-", "_")] = value
        with suppress(ValueError):
            parsed[name] = json.loads(value)
    return parsed


def own_settings(name: str) -> tuple[str, dict[str, Any]]:
    """`auto@effort=low` is `auto`, with a setting that the others in a comparison do not share."""
    plain, *given = re.split(r"@(?=[\w-]+=)", name)
    return plain, assignments(given)


def plain_name(name: str) -> str:
    return own_settings(name)[0]


class Correction(Settings):
    """How a response is judged and corrected. The defaults are the paper's method."""

    instruction: Instruction = "Resolve this concisely."
    threshold: float = Field(0.4, ge=0, le=1)
    fit_threshold: bool = False
    cut_unit: Literal["paragraph", "line"] = "paragraph"
    max_cuts: Annotated[int, Field(ge=2)] | None = None
    gate: Literal["paper", "linear"] = "paper"
    gate_features: tuple[GateFeature, ...] = Field(get_args(GateFeature), min_length=1)
    pairwise_weight: float = Field(0, ge=0)
    policy: Literal["cuts", "actions"] = "cuts"
    more_instructions: tuple[Instruction, ...] = ()
    token_price: float = Field(0, ge=0)
    keep_better: bool = False
    rounds: Count = 1

    def check_no_idle_setting(self) -> Self:
        for name, needed, value in (
            ("gate_features", "gate", "linear"),
            ("pairwise_weight", "gate", "linear"),
            ("more_instructions", "policy", "actions"),
            ("token_price", "policy", "actions"),
        ):
            changed = getattr(self, name) != Correction.model_fields[name].default
            if changed and getattr(self, needed) != value:
                raise InputError(f'The setting {name} needs {needed} = "{value}".')
        return self


class Recipe(Correction):
    """How questions are asked, read and corrected. It is saved with the heads."""

    model: str = SMOL_REASONER
    encoder: str | None = None
    encoder_layers: Count | None = None
    encoder_int8: bool = False
    encoder_alignment: Literal["tokens", "characters"] = "tokens"
    thinking: bool | None = None
    template_options: dict[str, Any] = {}
    prompt_suffix: str = ""
    extractor: Literal["box", "final", "whole"] = "final"
    max_tokens: Count | None = 320  # None leaves a response all that the context has
    temperature: float = Field(0.7, ge=0)
    top_k: int = Field(20, ge=0)
    top_p: float = Field(0.95, gt=0, le=1)

    def but(self, changes: Mapping[str, Any]) -> "Recipe":
        values = self.model_dump(include=set(Recipe.model_fields))
        return Recipe.checked({**values, **changes}).check_no_idle_setting()


class Tactics(Settings):
    """The strategies' own settings. Where one is None, each strategy has its default."""

    effort: Literal["minimal", "low", "medium", "high"] | None = None
    tolerance: Annotated[float, Field(ge=0, lt=1)] | None = None
    thinking_budget: Annotated[int, Field(ge=0)] | None = None
    samples: Annotated[int, Field(ge=1, le=1024)] | None = None
    min_confidence: Annotated[float, Field(ge=0, le=1)] | None = None
    probe_every: Count | None = None
    probe_cue: Instruction | None = None
    agreeing_probes: Count | None = None
    short_answer: bool | None = None


def is_url(engine: str) -> bool:
    return engine.startswith(("http://", "https://"))


Precision = Literal["int8", "int4"]


class Runtime(Settings):
    """Where generation runs."""

    engine: str = "auto"
    served_model: str | None = None  # its name on a server that has several
    engine_tag: str | None = None  # tells a server's weights from those that it had before
    engine_options: dict[str, pydantic.JsonValue] = {}  # vLLM's own
    precision: Precision | None = None  # of the openvino engine
    device: str = "auto"
    workers: Count | None = None
    concurrency: Count = 64
    timeout: float = Field(600, gt=0)
    retries: int = Field(6, ge=0)
    sampling_seed: Seed = 0
    trust_remote_code: bool = False
    archive: Path | None = None

    @pydantic.field_validator("engine_options", mode="before")
    @classmethod
    def _accept_flags(cls, options: Any) -> Any:
        return assignments(options) if isinstance(options, list | tuple) else options

    @pydantic.field_validator("engine")
    @classmethod
    def _holds_no_secret(cls, engine: str) -> str:
        if "@" in engine or "?" in engine:  # settings are written to run folders
            raise ValueError("give a plain URL, and any key in UPTURN_ENGINE_API_KEY")
        return engine


class Config(Recipe, Tactics, Runtime):
    """A training run, an evaluation, or both."""

    preset: str = "small"
    data: str | None = None
    test_data: str | None = None
    question_column: str | None = None
    answer_column: str | None = None
    answer_index: Literal["0", "1", "text"] | None = None
    verifier: str | None = None
    heads: str = Field("default", validation_alias=AliasChoices("heads", "calibration"))
    strategies: tuple[str, ...] = ()
    output: Path | None = None
    overwrite: bool = False
    seeds: tuple[Seed, ...] = Field((42,), min_length=1)
    train_examples: Count = 64
    calibration_examples: Count | None = None
    eval_examples: Count | None = None
    group: Count = 4
    cuts: int = Field(4, ge=2)
    suffixes: Count = 2
    steps: Count = 8
    batch_size: Count = 8
    ppo_epochs: Count = 4
    gate_epochs: Count = 20
    allow_single_class: bool = False
    learning_rate: float = Field(1e-3, gt=0)
    rescue_rollouts: int = Field(64, ge=0)
    evaluation_group: Count = 2
    base_samples: Count | None = None
    base_max_tokens: Count | None = None
    variants: dict[Annotated[str, Field(pattern=r"^upturn_\w+$")], dict[str, Any]] = {}
    primary: str = "upturn"
    controls: tuple[str, ...] = ()
    control_examples: Count | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _start_from_preset(cls, values: Any) -> Any:
        preset = values.get("preset", "small")
        if not isinstance(preset, str) or preset not in PRESETS:
            raise ValueError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
        return {**PRESETS[preset], **values}

    @pydantic.field_validator("data", "test_data", "heads", "model", "encoder", mode="before")
    @classmethod
    def _accept_paths(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @pydantic.field_validator("answer_index", mode="before")
    @classmethod
    def _accept_numbers(cls, value: Any) -> Any:
        return str(value) if isinstance(value, int) else value

    @pydantic.field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is given twice")
        return seeds

    @pydantic.field_validator("controls")
    @classmethod
    def _known_controls(cls, controls: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := set(controls) - {"all", *CONTROLS}:
            raise ValueError(
                f"unknown {', '.join(unknown)}; choose from all, {', '.join(CONTROLS)}"
            )
        return tuple(name for name in CONTROLS if name in controls or "all" in controls)

    @pydantic.model_validator(mode="after")
    def _comparable_variants(self) -> Self:
        if self.primary not in ("upturn", *self.variants, *self.strategies):
            raise ValueError(f"the primary strategy {self.primary!r} is not upturn or a variant")
        for name, changes in self.variants.items():
            if name in CONTROLS:
                raise ValueError(f"{name} is the name of a control")
            if fixed := set(changes) - {"heads", *Correction.model_fields}:
                raise ValueError(
                    f"{name} cannot set {', '.join(sorted(fixed))}: a variant changes only how "
                    "the same first rollouts are corrected"
                )
        return self

    @property
    def columns(self) -> tuple[str | None, ...]:
        return self.question_column, self.answer_column, self.answer_index

    @property
    def num_calibration(self) -> int:
        return self.calibration_examples or max(4, self.train_examples // 4)

    @property
    def num_base(self) -> int:
        return self.base_samples or 2 * self.evaluation_group

    @property
    def recipe_changes(self) -> dict[str, Any]:
        """What was set here on purpose."""
        return self.model_dump(include=self.model_fields_set & set(Recipe.model_fields))

    def recipe(self, start: Recipe | None = None) -> Recipe:
        return (start or Recipe()).but(self.recipe_changes)


def warn_of_unread(
    given: Iterable[str], strategy: str, read: Iterable[str], has_heads: bool
) -> None:
    """For answering and evaluating, where nothing is trained."""
    unread = {"fit_threshold", "pairwise_weight", "threshold", "rounds", "keep_better"} - {*read}
    if not has_heads:
        unread |= {name for name in Recipe.model_fields if name.startswith("encoder")}
        # A user's own strategy may insert a turn.
        unread |= set(Correction.model_fields) - {"instruction" if ":" in strategy else ""}
    if names := sorted(unread.intersection(given)):
        log.warning("Not read by %s, and so ignored: %s.", strategy, ", ".join(names))


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as TOML settings: {error}") from error
