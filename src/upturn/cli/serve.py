import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from upturn.cli import options
from upturn.cli.settings import settings_of
from upturn.core.config import is_url
from upturn.core.files import cache_path
from upturn.corrector.fitted import is_calibration
from upturn.strategies.choose import Choice

log = logging.getLogger(__name__)


@options.taking(*options.ANSWERING)
def serve(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    allow_anyone: Annotated[
        bool, Option("--allow-anyone", help="Listen beyond loopback with no key.")
    ] = False,
    holdout: Annotated[
        float | None,
        Option(min=0, max=1, help="The share that is never stopped early. It tapers to 0.05."),
    ] = None,
    log_questions: Annotated[
        Path | None, Option(help="Append questions to this file, for calibrate.")
    ] = None,
    max_in_flight: Annotated[
        int | None, Option(min=1, help="Choices running or queued; more get a 429.")
    ] = None,
    max_request_tokens: Annotated[
        int, Option(min=1, help="The most that one request may generate, in all.")
    ] = 2**18,
    **flags: Any,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. UPTURN_API_KEY, if set, guards them."""
    from upturn.server import listening
    from upturn.server.opening import OWN_IN_FLIGHT, Serving

    settings, api_key = settings_of(flags), listening.key_for(host, allow_anyone)
    counts = cache_path() / "holdout"
    serving = Serving(max_in_flight, holdout, max_request_tokens, log_questions, counts)
    if _is_relayed(settings):
        listening.run(serving.relaying(**settings), host, port, api_key)
        return
    from upturn.cli.answers import open_corrector

    # A waiting client is better served by a quick 502, and a stalled one must hold up no other.
    usual: dict[str, Any] = {"retries": 1, "concurrency": max_in_flight or OWN_IN_FLIGHT}
    with open_corrector(**usual | settings) as corrector:
        service = serving.answering(corrector, settings.get("max_tokens"))
        log.info("Loading the models.")
        corrector.backend.warm_up()
        listening.run(service, host, port, api_key)


def _is_relayed(settings: dict[str, Any]) -> bool:
    """Only trained heads need an upstream's token IDs."""
    heads, strategy = settings.get("heads"), Choice.of(settings.get("strategy", "auto"))
    needs_heads = "heads" in strategy.reads or (heads and not is_calibration(heads))
    return is_url(settings.get("engine", "")) and not needs_heads
