"""Our own server on a free loopback port, and an engine that takes its time."""

import asyncio
import gc
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager

import openai
from aiohttp import web

from support.scripted import ScriptedEngine
from upturn.engines.protocol import Chunk
from upturn.server.listening import listening
from upturn.server.opening import Serving


class TricklingEngine(ScriptedEngine):
    """Gives a token at a time from its own thread, and waits while `paused(prompt IDs)` holds."""

    def __init__(self, script):
        super().__init__(script)
        self.paused = lambda prompt_ids, num_sent: False
        self.cancelled = threading.Semaphore(0)

    def submit(self, request, listener):
        events, stop = [], threading.Event()
        super().submit(request, events.append)

        def trickle():
            if isinstance(events[0], Exception):
                return listener(events[0])
            ids = events[0].token_ids + events[1].token_ids
            for count, token in enumerate(ids, 1):
                while self.paused(request.prompt_ids, count - 1) and not stop.wait(0.005):
                    pass
                if stop.is_set():
                    return self.cancelled.release()
                reason = events[1].finish_reason if count == len(ids) else None
                listener(Chunk(request.samples[0], (token,), None, reason))

        threading.Thread(target=trickle, daemon=True).start()
        return stop.set


@contextmanager
def running(make_service, api_key=None):
    """Gives the official client, with the server's `url`, its `service` and a way to `stop` it."""
    ready, loop = Future(), asyncio.new_event_loop()
    stopped = asyncio.Event()

    async def serve():
        try:
            async with listening(service := make_service(), "127.0.0.1", 0, api_key) as port:
                ready.set_result((service, f"http://127.0.0.1:{port}"))
                await stopped.wait()
        except Exception as error:
            ready.set_exception(error)

    thread = threading.Thread(target=loop.run_until_complete, args=[serve()], daemon=True)
    thread.start()
    service, url = ready.result(60)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, timeout=60)
    client.url, client.service, client.thread = url, service, thread
    client.stop = lambda: loop.call_soon_threadsafe(stopped.set)
    client.drop_connections = lambda: loop.call_soon_threadsafe(drop_connections, loop)
    try:
        yield client
    finally:
        client.stop()
        thread.join(30)


@contextmanager
def serving(corrector, api_key=None, holdout=0, **options):
    with (
        corrector,
        running(
            lambda: Serving(holdout=holdout, **options).answering(corrector), api_key
        ) as client,
    ):
        yield client


def drop_connections(loop):
    for handler in gc.get_objects():
        if type(handler) is web.RequestHandler and handler._loop is loop and handler.transport:
            handler.transport.abort()


def relaying(upstream, settings=(), api_key=None, holdout=0, **options):
    url, serving = getattr(upstream, "url", upstream), Serving(holdout=holdout, **options)
    return running(lambda: serving.relaying(engine=url, **dict(settings)), api_key)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
