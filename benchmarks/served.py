"""Starts `upturn serve` on loopback, for the benchmarks that load it."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress


@contextmanager
def served(flags):
    """Its URL and its process, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "upturn", "serve", "--port", str(port), *flags]
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            assert server.poll() is None, "The server did not start."
            yield url, server
        finally:
            server.terminate()
