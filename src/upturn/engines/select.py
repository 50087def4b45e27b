"""From the `--engine` setting to an engine."""

import importlib.util
import logging
from functools import partial

from upturn.config import Runtime
from upturn.engines import hardware
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.hardware import Demand
from upturn.engines.openvino_export import has_place, why_not_convertible
from upturn.engines.openvino_tuning import tuning_for
from upturn.engines.protocol import Engine
from upturn.errors import InputError

log = logging.getLogger(__name__)

EMBEDDED = ("openvino", "transformers", "vllm")


def is_url(engine: str) -> bool:
    return engine.startswith(("http://", "https://"))


def check_engine(runtime: Runtime) -> None:
    """Refuse what cannot work, before anything is downloaded."""
    hardware.choose_device(runtime.device)
    if runtime.engine_options and runtime.engine not in ("vllm", "ray:vllm"):
        raise InputError(f"Engine options are for vllm and ray:vllm, not for {runtime.engine}.")
    if is_url(runtime.engine):
        return
    names = ("auto", *EMBEDDED)
    if runtime.engine not in (*names, "ray", *(f"ray:{name}" for name in names)):
        raise InputError(
            f"Unknown engine {runtime.engine!r}. Use {', '.join(names)}, ray, ray:ENGINE, "
            "or the http(s) URL of a vLLM, SGLang, llama.cpp or Ollama server."
        )
    for extra in {"ray", "vllm"}.intersection(runtime.engine.split(":")):
        if not importlib.util.find_spec(extra):
            raise InputError(
                f"The {extra} engine needs an extra. In upturn's folder: pip install '.[{extra}]'"
            )


def why_not_openvino(checkpoint: Checkpoint, device: str) -> str | None:
    if hardware.choose_device(device).type != "cpu":
        return "it runs on the CPU, and the device is a GPU"
    if not all(map(importlib.util.find_spec, ("openvino_genai", "nncf"))):
        return "openvino-genai and nncf are not installed; they come with upturn on x86-64"
    if not has_place(checkpoint, tuning_for(checkpoint).form):
        return "it needs a cache that can be written; set UPTURN_CACHE"
    return why_not_convertible(checkpoint)


def open_engine(checkpoint: Checkpoint, runtime: Runtime, demand: Demand | None = None) -> Engine:
    check_engine(runtime)
    engine = _open(checkpoint, runtime, demand or Demand())
    info = engine.info
    log.info("Engine: %s.", ", ".join(filter(None, (info.name, info.precision, info.tuning))))
    return engine


def _open(checkpoint: Checkpoint, runtime: Runtime, demand: Demand) -> Engine:
    name = runtime.engine
    if is_url(name):
        from upturn.engines.servers.client import ServerEngine

        return ServerEngine(checkpoint, runtime)
    if name.startswith("ray"):
        from upturn.engines.ray import RayEngine

        on_worker = runtime.model_copy(update={"engine": name.partition(":")[2] or "auto"})
        return RayEngine(partial(_open_by_name, checkpoint.pinned, on_worker, demand), runtime)
    device = hardware.choose_device(runtime.device)
    if name == "vllm":
        from upturn.engines.vllm import VllmEngine

        return VllmEngine(checkpoint, device, runtime.engine_options, demand)
    if name in ("auto", "openvino"):
        obstacle = why_not_openvino(checkpoint, "cpu" if name == "openvino" else runtime.device)
        if not obstacle:
            from upturn.engines.openvino import OpenVinoEngine

            return OpenVinoEngine(checkpoint)
        if name == "openvino":
            raise InputError(f"The openvino engine cannot run: {obstacle}.")
        log.info("Not using the int8 openvino engine: %s.", obstacle)
    from upturn.engines.transformers import TransformersEngine

    return TransformersEngine(checkpoint, device, demand.encoder_bytes)


def _open_by_name(model: str, runtime: Runtime, demand: Demand) -> Engine:
    return open_engine(Checkpoint.open(model, runtime.trust_remote_code), runtime, demand)
