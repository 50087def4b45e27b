"""`train`, `eval` and `run`, which take the same flags."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from upturn.cli import options
from upturn.config import CONTROLS, PRESETS, Config, read_settings
from upturn.errors import InputError, RunFailed
from upturn.report import markdown


def command(name: Literal["train", "eval", "run"]) -> Callable[..., None]:
    def invoke(
        config: Annotated[Path | None, Option(help="A TOML file of settings. Flags win.")] = None,
        preset: Annotated[str | None, Option(help=f"{', '.join(PRESETS)}.")] = None,
        data: Annotated[
            str | None, Option(help="Training questions: a file, an hf:// address, or gsm8k.")
        ] = None,
        test_data: Annotated[
            str | None, Option(help="Evaluate on these, not on validation.", hidden=name == "train")
        ] = None,
        heads: Annotated[
            str | None,
            Option(help="A folder, a built-in name, or a Hub ID.", hidden=name != "eval"),
        ] = None,
        model: options.Model = None,
        encoder: Annotated[
            str | None,
            Option(rich_help_panel=options.TRAINING, help="The model that the heads read."),
        ] = None,
        encoder_layers: Annotated[
            int | None,
            Option(
                rich_help_panel=options.TRAINING, help="Load only this many of its first layers."
            ),
        ] = None,
        engine: options.Engine = None,
        served_model: options.ServedModel = None,
        engine_tag: options.EngineTag = None,
        engine_options: options.EngineOptions = None,
        device: options.Device = None,
        trust_remote_code: options.TrustRemoteCode = None,
        workers: Annotated[
            int | None,
            Option(rich_help_panel=options.ENGINE, help="Ray actors; one a GPU or node if unset."),
        ] = None,
        seeds: Annotated[
            list[int] | None,
            Option(
                "--seed",
                rich_help_panel=options.TRAINING,
                help="Moves the heads and their draws. Repeatable.",
            ),
        ] = None,
        sampling_seed: options.SamplingSeed = None,
        train_examples: Annotated[
            int | None, Option(rich_help_panel=options.TRAINING, help="Questions to train on.")
        ] = None,
        calibration_examples: Annotated[
            int | None,
            Option(
                rich_help_panel=options.TRAINING,
                help="Further questions, for the gate's temperature.",
            ),
        ] = None,
        eval_examples: Annotated[
            int | None, Option(rich_help_panel=options.EVALUATION, help="Questions to evaluate on.")
        ] = None,
        group: Annotated[
            int | None,
            Option(rich_help_panel=options.TRAINING, help="Rollouts of a training question, N."),
        ] = None,
        cuts: Annotated[
            int | None,
            Option(rich_help_panel=options.TRAINING, help="Cuts drawn from a failed rollout, G."),
        ] = None,
        suffixes: Annotated[
            int | None,
            Option(rich_help_panel=options.TRAINING, help="Endings tried at each cut, M."),
        ] = None,
        steps: Annotated[
            int | None, Option(rich_help_panel=options.TRAINING, help="Steps of the cut policy.")
        ] = None,
        max_tokens: options.MaxTokens = None,
        threshold: options.Threshold = None,
        thinking: options.Thinking = None,
        strategies: options.Strategies = None,
        tolerance: options.Tolerance = None,
        thinking_budget: options.ThinkingBudget = None,
        effort: options.Effort = None,
        token_price: options.TokenPrice = None,
        samples: options.Samples = None,
        min_confidence: options.MinConfidence = None,
        probe_every: options.ProbeEvery = None,
        probe_cue: options.ProbeCue = None,
        agreeing_probes: options.AgreeingProbes = None,
        evaluation_group: Annotated[
            int | None,
            Option(rich_help_panel=options.EVALUATION, help="The N of Base@2N against UPTURN@N."),
        ] = None,
        controls: Annotated[
            list[str] | None,
            Option(
                "--control",
                rich_help_panel=options.EVALUATION,
                help=f"Also evaluate: all, {', '.join(CONTROLS)}. Repeatable.",
                hidden=name == "train",
            ),
        ] = None,
        question_column: options.QuestionColumn = None,
        answer_column: options.AnswerColumn = None,
        answer_index: options.AnswerIndex = None,
        extractor: options.Extractor = None,
        verifier: options.Verifier = None,
        archive: options.Archive = None,
        output: Annotated[Path | None, Option(help="The run's folder.")] = None,
        overwrite: options.Overwrite = False,
        dry_run: options.DryRun = False,
    ) -> None:
        flags = options.given({k: v for k, v in locals().items() if k in Config.model_fields})
        if heads and name != "eval":
            raise InputError(f"{name} trains new heads. Only eval takes --heads.")
        settings = Config.checked({**(read_settings(config) if config else {}), **flags})
        if dry_run:
            print(_needs_table(name, settings))
            return
        from upturn.experiment.workflow import execute

        _, outcome = execute(name, settings)
        print(markdown.render(outcome), end="")
        if outcome["status"] != "success":
            raise RunFailed(outcome["status"], outcome["message"])

    return invoke


def _needs_table(name: Literal["train", "eval", "run"], settings: Config) -> str:
    from upturn.experiment.dry_run import Need, needs
    from upturn.experiment.plan import make_plan

    stages = needs(make_plan(name, settings))
    total = Need(
        "Total",
        sum(need.generations for need in stages),
        False,
        sum(need.allowance_tokens for need in stages),
        sum(need.stored for need in stages),
    )
    rows = [
        [
            need.stage,
            f"{'' if need.exact else 'at most '}{need.generations:,}",
            f"{need.allowance_tokens:,}",
            f"{need.stored:,}",
        ]
        for need in [*stages, total]
    ]
    return markdown.table(["Stage", "Generations", "Token allowance", "Already stored"], rows)
