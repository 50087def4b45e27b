"""Times the `llama-server` that is on the path."""

import json
import logging
import math
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

import filelock
import psutil
import torch

from upturn.core.errors import EngineError
from upturn.core.files import Json, cache_dir
from upturn.core.parallel import parallel_map
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.protocol import Request
from upturn.lab.bench.gguf_file import MODEL_TYPES, write_gguf
from upturn.lab.bench.serving import serving
from upturn.lab.bench.timing import WARM_UP, Row, watching_memory

log = logging.getLogger(__name__)

PEER = "llama.cpp"
PRECISIONS = ("Q4_0", "Q8_0")
# Which is faster depends on the processor.
FLASH_ATTENTION = ("on", "off")
SLOTS = 32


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
    in_turn: bool = False,
) -> Row:
    """As `time_engine`. It is asked for no log-probabilities, which would slow it.

    Its slots share no prefix, so in a batch each prompt is read once, saved, and restored into the
    slots that need it. If time runs out, that reading counts by the share of the work that is done.
    """
    slots = 1 if in_turn else min(SLOTS, len(requests))
    context = max(len(request.prompt_ids) + request.max_tokens for request in requests) + 1
    flags = ["-m", file, "-c", slots * context, "-np", slots, "-fa", flash_attention]
    flags += ["-t", psutil.cpu_count(logical=False) or -1, "-ngl", 999 * (device.type != "cpu")]
    prompts = [] if in_turn else sorted({request.prompt_ids for request in requests})
    waiting = deque(enumerate(requests))
    progress: dict[int, Json] = {}  # each request's last event

    def work(slot: int) -> None:
        while time.perf_counter() < deadline or not progress:
            try:
                number, request = waiting.popleft()
            except IndexError:
                return
            if prompts:
                _move(port, slot, "restore", prompts.index(request.prompt_ids))
            for progress[number] in _events(port, slot, request):
                if time.perf_counter() > deadline:
                    return

    with (
        tempfile.TemporaryDirectory() as saved,
        serving(["llama-server", *flags, "--slot-save-path", saved, "--cache-ram", 0]) as port,
    ):
        list(_events(port, 0, WARM_UP[0]))
        with watching_memory(device) as memory:
            started = time.perf_counter()
            for number, prompt_ids in enumerate(prompts):  # sorted, so neighbours share the most
                list(_events(port, 0, Request(prompt_ids, 1)))
                _move(port, 0, "save", number)
            deadline = (read := time.perf_counter()) + limit
            list(parallel_map(work, range(slots), slots))
            writing = time.perf_counter() - read
    tokens = sum(event["tokens_predicted"] for event in progress.values())
    share = tokens / sum(request.max_tokens for request in requests)
    return {
        "engine": PEER,
        "precision": file.stem,
        "tuning": f"flash_attention={flash_attention} slots={slots}",
        "reused_prompt_tokens": None,
        "weight_bytes_read": tokens * file.stat().st_size if in_turn else None,
        "tokens": tokens,
        "seconds": share * (read - started) + writing,
        **memory,
    }


def _events(port: int, slot: int, request: Request) -> Iterator[Json]:
    body = {
        **asdict(request.sampling),
        "samplers": ["temperature", "top_k", "top_p"],
        "prompt": request.prompt_ids,
        "n_predict": request.max_tokens,
        "seed": request.seed_of(request.samples[0]),
        "ignore_eos": True,
        "id_slot": slot,
        "stream": True,
    }
    with _posted(port, "/completion", body) as reply:
        for line in filter(bytes.strip, reply):
            if b'"tokens_predicted"' not in line:
                raise EngineError(f"llama-server sent {line[:300]!r}")
            yield json.loads(line.removeprefix(b"data:"))


def _move(port: int, slot: int, action: str, number: int) -> None:
    with _posted(port, f"/slots/{slot}?action={action}", {"filename": f"{number}.bin"}) as reply:
        reply.read()


@contextmanager
def _posted(port: int, path: str, body: Json) -> Iterator[HTTPResponse]:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, json.dumps(body))
        if (reply := connection.getresponse()).status != 200:
            raise EngineError(f"llama-server answered {reply.status}: {reply.read(300)!r}")
        yield reply
