"""`train`, `eval` and `run`, which take the same flags."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from upturn.cli import options
from upturn.config import CONTROLS, PRESETS, Config, read_settings
from upturn.errors import InputError, RunFailed
from upturn.report import markdown


def command(name: Literal["train", "eval", "run"]) -> Callable[..., None]:
    @options.taking(**options.TACTICS, **options.SAMPLING, **options.RUNNING, **options.GRADING)
    def invoke(
        config: options.ConfigFile = None,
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
        encoder: Annotated[
            str | None,
            Option(rich_help_panel=options.PAPER, help="The model that the heads read."),
        ] = None,
        encoder_layers: Annotated[
            int | None,
            Option(rich_help_panel=options.PAPER, help="Load only this many of its first layers."),
        ] = None,
        workers: Annotated[
            int | None,
            Option(rich_help_panel=options.ENGINE, help="Ray actors; one a GPU or node if unset."),
        ] = None,
        seeds: Annotated[
            list[int] | None,
            Option(
                "--seed",
                rich_help_panel=options.PAPER,
                help="Moves the heads and their draws. Repeatable.",
            ),
        ] = None,
        sampling_seed: options.SamplingSeed = None,
        train_examples: Annotated[
            int | None, Option(rich_help_panel=options.PAPER, help="Questions to train on.")
        ] = None,
        calibration_examples: Annotated[
            int | None,
            Option(
                rich_help_panel=options.PAPER,
                help="Further questions, for the gate's temperature.",
            ),
        ] = None,
        eval_examples: Annotated[
            int | None, Option(rich_help_panel=options.EVALUATION, help="Questions to evaluate on.")
        ] = None,
        group: Annotated[
            int | None,
            Option(rich_help_panel=options.PAPER, help="Rollouts of a training question, N."),
        ] = None,
        cuts: Annotated[
            int | None,
            Option(rich_help_panel=options.PAPER, help="Cuts drawn from a failed rollout, G."),
        ] = None,
        suffixes: Annotated[
            int | None,
            Option(rich_help_panel=options.PAPER, help="Endings tried at each cut, M."),
        ] = None,
        steps: Annotated[
            int | None, Option(rich_help_panel=options.PAPER, help="Steps of the cut policy.")
        ] = None,
        strategies: options.Strategies = None,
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
        archive: options.Archive = None,
        output: Annotated[Path | None, Option(help="The run's folder.")] = None,
        overwrite: options.Overwrite = False,
        dry_run: options.DryRun = False,
        threshold: options.Threshold = None,
        **shared: Any,
    ) -> None:
        own = {k: v for k, v in locals().items() if k in Config.model_fields}
        flags = options.given(own | shared)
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
