"""Which of our own engines runs a model."""

import importlib.util
import logging
from functools import partial

from upturn.core.config import Runtime
from upturn.core.errors import InputError
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.local import hardware
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.local.openvino.engine import OpenVinoEngine
from upturn.engines.local.openvino.export import has_place, why_not_convertible
from upturn.engines.local.openvino.tuning import tuning_for
from upturn.engines.local.vllm.engine import VllmEngine
from upturn.engines.protocol import Engine
from upturn.engines.select import Demand

log = logging.getLogger(__name__)


def why_not_openvino(
    checkpoint: LocalCheckpoint, device: str, precision: str | None = None
) -> str | None:
    if hardware.choose_device(device).type != "cpu":
        return "it runs on the CPU, and the device is a GPU"
    if not all(map(importlib.util.find_spec, ("openvino", "nncf"))):
        return "openvino and nncf are not installed; they come with upturn[local] on x86-64"
    if not has_place(checkpoint, tuning_for(checkpoint, precision).form):
        return "it needs a cache that can be written; set UPTURN_CACHE"
    return why_not_convertible(checkpoint)


def open_local(files: Checkpoint, runtime: Runtime, demand: Demand) -> Engine:
    name, checkpoint = runtime.engine, LocalCheckpoint.of(files)
    if name.startswith("ray"):
        from upturn.engines.local.ray import RayEngine

        on_worker = runtime.model_copy(update={"engine": name.partition(":")[2] or "auto"})
        return RayEngine(partial(_open_by_name, checkpoint.pinned, on_worker, demand), runtime)
    device = hardware.choose_device(runtime.device)
    if name == "vllm":
        return VllmEngine(checkpoint, device, runtime.engine_options, demand)
    if name in ("auto", "openvino"):
        precision = runtime.precision or demand.precision
        place = "cpu" if name == "openvino" else runtime.device
        if not (obstacle := why_not_openvino(checkpoint, place, precision)):
            return OpenVinoEngine(checkpoint, tuning_for(checkpoint, precision))
        if name == "openvino" or runtime.precision:
            raise InputError(f"The openvino engine cannot run: {obstacle}.")
        log.info("Not using the int8 openvino engine: %s.", obstacle)
    from upturn.engines.local.transformers.engine import TransformersEngine

    return TransformersEngine(checkpoint, device, demand.reserved_bytes)


def _open_by_name(model: str, runtime: Runtime, demand: Demand) -> Engine:
    return open_local(Checkpoint.open(model, runtime.trust_remote_code), runtime, demand)
