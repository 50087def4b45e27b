"""Times the `llama-server` that is on the path, one request at a time."""

import json
import logging
import math
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import filelock
import psutil
import torch

from upturn.core.errors import EngineError
from upturn.core.files import Json, cache_dir
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.protocol import Request
from upturn.lab.bench.gguf_file import MODEL_TYPES, write_gguf
from upturn.lab.bench.timing import WARM_UP, Row, watching_memory

log = logging.getLogger(__name__)

PEER = "llama.cpp"
PRECISIONS = ("Q4_0", "Q8_0")
# Which is faster depends on the processor.
FLASH_ATTENTION = ("on", "off")


def why_not_llamacpp(checkpoint: LocalCheckpoint) -> str | None:
    if not shutil.which("llama-server"):
        return "llama-server is not on the path"
    if (family := checkpoint.whole_config.model_type) not in MODEL_TYPES:
        return f"we write its files for {' and '.join(MODEL_TYPES)} models, and this is {family}"
    return None


def converted(model: str, precision: str) -> Path:
    checkpoint = LocalCheckpoint.open(model)
    file = cache_dir() / "gguf" / checkpoint.fingerprint[:32] / f"{precision}.gguf"
    file.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(file.with_suffix(".lock")):
        if not file.is_file():
            log.info("Converting %s to %s. This happens once.", checkpoint.name, precision)
            write_gguf(checkpoint.path, file.with_suffix(".partial"), precision).rename(file)
    return file


def time_llamacpp(
    file: Path,
    flash_attention: str,
    device: torch.device,
    requests: Sequence[Request],
    limit: float = math.inf,
) -> Row:
    """As `time_engine`. It is asked for no log-probabilities, which would slow it."""
    context = max(len(request.prompt_ids) + request.max_tokens for request in requests) + 1
    flags = ["-m", file, "-c", context, "-np", 1, "-fa", flash_attention]
    flags += ["-t", psutil.cpu_count(logical=False) or -1, "-ngl", 999 * (device.type != "cpu")]
    tokens, seconds = 0, 0.0
    with _serving(flags) as port:
        _complete(port, WARM_UP[0])
        with watching_memory(device) as memory:
            started, reused = time.perf_counter(), 0
            for request in requests:
                timings = _complete(port, request)["timings"]
                tokens += timings["predicted_n"]
                reused += len(request.prompt_ids) - timings["prompt_n"]
                if (seconds := time.perf_counter() - started) > limit:
                    break
    return {
        "engine": PEER,
        "precision": file.stem,
        "tuning": f"flash_attention={flash_attention}",
        "reused_prompt_tokens": reused,
        "tokens": tokens,
        "seconds": seconds,
        **memory,
    }


def _complete(port: int, request: Request) -> Json:
    body = {
        **asdict(request.sampling),
        "samplers": ["temperature", "top_k", "top_p"],
        "prompt": request.prompt_ids,
        "n_predict": request.max_tokens,
        "seed": request.seed_of(0),
        "ignore_eos": True,
    }
    status, content = _call(port, "POST", "/completion", json.dumps(body))
    if status != 200:
        raise EngineError(f"llama-server answered {status}: {content[:300]!r}")
    return dict(json.loads(content))


def _call(port: int, method: str, path: str, body: str | None = None) -> tuple[int, bytes]:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body)
        reply = connection.getresponse()
        return reply.status, reply.read()


@contextmanager
def _serving(flags: Sequence[Any]) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "--host", "127.0.0.1", *map(str, ["--port", port, *flags])]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(ConnectionError):
                    if _call(port, "GET", "/health")[0] == 200:
                        break
                time.sleep(0.1)
            else:
                output.seek(0)
                raise EngineError(f"llama-server did not start: {output.read()[-600:]}")
            yield port
        finally:
            server.kill()
