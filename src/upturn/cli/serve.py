import logging
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from upturn.cli import options
from upturn.cli.answers import open_corrector, settings_of

log = logging.getLogger(__name__)

API_KEY_VARIABLE = "UPTURN_API_KEY"
LOOPBACK = ("127.0.0.1", "localhost")


@options.taking(*options.ANSWERING)
def serve(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    max_in_flight: Annotated[
        int, Option(min=1, help="Choices running or queued; more get a 429.")
    ] = 128,
    holdout: Annotated[
        float, Option(min=0, max=1, help="Answer this share plainly, to measure the strategy.")
    ] = 0,
    log_questions: Annotated[
        Path | None, Option(help="Append judged questions to this file, for calibrate.")
    ] = None,
    max_request_tokens: Annotated[
        int, Option(min=1, help="The most that one request may generate, in all.")
    ] = 2**18,
    **flags: Any,
) -> None:
    """Serve a strategy's answers through the OpenAI API. UPTURN_API_KEY, if set, guards it."""
    # One retry: a waiting client is better served by a quick 502.
    settings = {"retries": 1, **settings_of(flags)}
    from upturn.server.app import create_app
    from upturn.server.transport import Server

    api_key = os.environ.get(API_KEY_VARIABLE)
    if host not in LOOPBACK and not api_key:
        log.warning("Anyone who can reach %s can use the model. Set %s.", host, API_KEY_VARIABLE)
    with open_corrector(store=False, **settings) as corrector:
        # On loopback, other host names can only come from a page that rebinds its DNS.
        hosts = LOOPBACK if host in LOOPBACK else ["*"]
        app = create_app(
            corrector, api_key, max_in_flight, hosts, holdout, max_request_tokens, log_questions
        )
        log.info("Loading the models.")
        corrector.backend.warm_up()
        Server(app, host=host, port=port).run()
