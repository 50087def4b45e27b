"""Runs the server on a socket until it is told to stop."""

import asyncio
import ipaddress
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from upturn.core.errors import InputError
from upturn.server.app import create_app
from upturn.server.service import Service

log = logging.getLogger(__name__)

API_KEY_VARIABLE = "UPTURN_API_KEY"
SHUTDOWN_SECONDS = 600


def key_for(host: str, allow_anyone: bool) -> str | None:
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (api_key or allow_anyone or _is_loopback(host)):
        raise InputError(
            f"Anyone who can reach {host} could use the model, and any key of the upstream's. "
            f"Set {API_KEY_VARIABLE}, or pass --allow-anyone."
        )
    return api_key or None


@asynccontextmanager
async def listening(
    service: Service, host: str, port: int, api_key: str | None
) -> AsyncIterator[int]:
    """Gives its port. At the end, requests in flight may finish."""
    # On loopback, other host names can only come from a page that rebinds its DNS.
    hosts = {host, "127.0.0.1", "::1", "localhost"} if _is_loopback(host) else None
    # Its messages quote what a client has sent.
    logging.getLogger("aiohttp.server").disabled = True
    runner = web.AppRunner(
        create_app(service, api_key, hosts),
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=SHUTDOWN_SECONDS,
    )
    try:
        await service.start()
        await runner.setup()
        await web.TCPSite(runner, host, port, backlog=4096).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
        await service.close()


def run(service: Service, host: str, port: int, api_key: str | None) -> None:
    async def until_stopped() -> None:
        stopped, loop = asyncio.Event(), asyncio.get_running_loop()
        async with listening(service, host, port, api_key) as bound:
            log.info("Serving on http://%s:%d/v1, with a dashboard at /.", host, bound)
            signals = (signal.SIGINT, signal.SIGTERM) if sys.platform != "win32" else ()
            for each in signals:
                loop.add_signal_handler(each, stopped.set)
            await stopped.wait()
            for each in signals:  # so that a second one need not wait
                loop.remove_signal_handler(each)
                signal.signal(each, signal.SIG_DFL)

    with suppress(ImportError, ValueError):
        import resource

        # Each stream takes two sockets, and the usual limit is 1,024.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(until_stopped())


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
