"""From the `--engine` setting to an engine."""

import logging
from dataclasses import dataclass

from upturn.core.config import Runtime, is_url
from upturn.core.errors import InputError
from upturn.core.extras import require
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Engine

log = logging.getLogger(__name__)

EMBEDDED = ("openvino", "transformers", "vllm")


@dataclass(frozen=True)
class Demand:
    """What is known of the work before an engine starts."""

    context: int | None = None  # no sequence will be longer
    reserved_bytes: int = 0  # to be left free on its GPU
    precision: str | None = None  # that heads were fitted in, for an engine that has it


def check_engine(runtime: Runtime) -> None:
    """Refuse what cannot work, before anything is downloaded."""
    if runtime.engine_options and runtime.engine not in ("vllm", "ray:vllm"):
        raise InputError(f"Engine options are for vllm and ray:vllm, not for {runtime.engine}.")
    if runtime.precision and runtime.engine.removeprefix("ray:") not in ("auto", "ray", "openvino"):
        raise InputError(f"A precision is for the openvino engine, not for {runtime.engine}.")
    if is_url(runtime.engine):
        return
    names = ("auto", *EMBEDDED)
    if runtime.engine not in (*names, "ray", *(f"ray:{name}" for name in names)):
        raise InputError(
            f"Unknown engine {runtime.engine!r}. Use {', '.join(names)}, ray, ray:ENGINE, "
            "or the http(s) URL of a vLLM, SGLang, llama.cpp or Ollama server."
        )
    for extra in {"ray", "vllm"}.intersection(runtime.engine.split(":")):
        require(extra, f"The {extra} engine")
    if runtime.device != "auto":
        require("local", "Choosing a device")
        from upturn.engines.local.hardware import choose_device

        choose_device(runtime.device)


def require_engine(engine: str) -> None:
    if not is_url(engine):
        require("local", "Running a model here, with no --engine URL,")


def open_engine(checkpoint: Checkpoint, runtime: Runtime, demand: Demand | None = None) -> Engine:
    check_engine(runtime)
    engine: Engine
    if is_url(runtime.engine):
        from upturn.engines.servers.client import ServerEngine

        engine = ServerEngine(checkpoint, runtime)
    else:
        require_engine(runtime.engine)
        from upturn.engines.local.select import open_local

        engine = open_local(checkpoint, runtime, demand or Demand())
    info = engine.info
    log.info("Engine: %s.", ", ".join(filter(None, (info.name, info.precision, info.tuning))))
    return engine
