"""Our own server on a free loopback port, and an engine that takes its time."""

import socket
import threading
import time
from contextlib import contextmanager

import openai

from support.scripted import ScriptedEngine
from upturn.engines.protocol import Chunk
from upturn.server.app import create_app
from upturn.server.transport import Server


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
def serving(corrector, **options):
    """Gives the official client, with the uvicorn server as its `server`."""
    server = Server(create_app(corrector, **options), log_level="warning")
    with socket.create_server(("127.0.0.1", 0)) as listening, corrector:
        url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listening]], daemon=True)
        thread.start()
        eventually(lambda: server.started)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, timeout=60)
        client.server, client.url = server, url
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join(30)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
