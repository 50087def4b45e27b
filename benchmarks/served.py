"""Starts `upturn serve` on loopback, for the benchmarks that load it."""

import subprocess
import sys
from contextlib import contextmanager

from upturn.lab.bench.serving import comes_up, free_port


@contextmanager
def served(flags):
    """Its URL and its process, once it answers."""
    port = free_port()
    command = [sys.executable, "-m", "upturn", "serve", "--port", str(port), *flags]
    with subprocess.Popen(command) as server:
        try:
            assert comes_up(server, port), "The server did not start."
            yield f"http://127.0.0.1:{port}", server
        finally:
            server.terminate()
