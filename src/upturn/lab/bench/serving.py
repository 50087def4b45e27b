"""Starts a server's program on loopback, to measure or test it."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

from upturn.core.errors import EngineError


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def comes_up(server: subprocess.Popen, port: int, path: str = "/health") -> bool:
    """Waits until it answers, or has ended."""
    while server.poll() is None:
        with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", path)
            if connection.getresponse().status == 200:
                return True
        time.sleep(0.02)
    return False


@contextmanager
def serving(command: Sequence[object]) -> Iterator[int]:
    """Its port, once it answers."""
    port = free_port()
    arguments = list(map(str, [*command, "--host", "127.0.0.1", "--port", port]))
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        subprocess.Popen(arguments, stdout=output, stderr=output) as server,
    ):
        try:
            if not comes_up(server, port):
                output.seek(0)
                raise EngineError(f"{command[0]} did not start: {output.read()[-600:]}")
            yield port
        finally:
            server.kill()
