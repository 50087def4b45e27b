"""Converts a checkpoint for OpenVINO, once, into the cache.

The usual exporter pins an old transformers and installs a CUDA torch. We trace the model with
the user's own transformers instead, in a child process that gives its memory back.
"""

import itertools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import filelock

from upturn.core.child import Child, serve
from upturn.core.errors import EngineError
from upturn.core.files import cache_dir
from upturn.engines.local.checkpoint import LocalCheckpoint, head_size

log = logging.getLogger(__name__)

EXPORT_VERSION = 1
# Those whose traced graph the tests compare with transformers.
MODEL_TYPES = (
    *("llama", "qwen2", "qwen3", "smollm3", "mistral", "granite"),
    *("olmo2", "gemma", "phi3", "cohere", "glm4", "seed_oss"),
)


def why_not_convertible(checkpoint: LocalCheckpoint) -> str | None:
    config = checkpoint.config
    if (family := checkpoint.whole_config.model_type) not in MODEL_TYPES:
        return f"it converts {', '.join(MODEL_TYPES)} models, and this is {family}"
    if checkpoint.trust_remote_code and getattr(config, "auto_map", None):
        return "the model brings its own code"
    if getattr(config, "quantization_config", None):
        return "the model is already quantized"
    # A model that lists no kinds of layers has its window in all of them.
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) or checkpoint.context
    if "sliding_attention" in kinds and window < checkpoint.context:
        return "the model has sliding-window attention"
    if config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        return "the model's position encoding changes with length"
    if head_size(config) % 16:
        return "the model's attention heads are not a multiple of 16 wide"
    return None


def has_place(checkpoint: LocalCheckpoint, form: str) -> bool:
    """Whether the converted model is in the cache, or could be written there."""
    try:
        return os.access(cache_dir(), os.W_OK) or _folder(checkpoint, form).is_dir()
    except OSError:
        return False


def _folder(checkpoint: LocalCheckpoint, form: str) -> Path:
    name = f"{checkpoint.fingerprint[:32]}-v{EXPORT_VERSION}"
    return cache_dir() / "openvino" / (name if form == "int8" else f"{name}-{form}")


def converted(checkpoint: LocalCheckpoint, form: str = "int8") -> Path:
    """The folder of the model in a `Tuning`'s form. It appears whole or not at all."""
    if (folder := _folder(checkpoint, form)).is_dir():
        return folder
    folder.parent.mkdir(exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if folder.is_dir():
            return folder
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        log.info("Converting %s for OpenVINO. This happens once.", checkpoint.name)
        settings = {"source": str(checkpoint.path), "target": str(partial), "form": form}
        try:
            with closing(Child(__name__, settings, tethered=True, quiet=True)) as child:
                while step := child.ask(None):
                    log.info("Converting: %s", step)
        except (MemoryError, RuntimeError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise EngineError(
                f"Converting {checkpoint.name} for OpenVINO failed: {error}. "
                "--engine transformers needs no conversion."
            ) from error
        partial.rename(folder)
    return folder


def step_bytes(checkpoint: LocalCheckpoint, folder: Path) -> int:
    """The weights that every step reads: all but the embedding table, unless that is tied."""
    config, size = checkpoint.config, (folder / "openvino_model.bin").stat().st_size
    is_shared = config.tie_word_embeddings and folder == _folder(checkpoint, "int8")
    return size if is_shared else size - config.vocab_size * config.hidden_size


def _trace(checkpoint: LocalCheckpoint) -> Any:
    """A graph from (IDs, mask, positions, past keys and values) to (logits, present ones)."""
    import openvino
    import torch
    import transformers
    from openvino.frontend.pytorch import patch_model
    from transformers.integrations.sdpa_attention import repeat_kv

    states: list[torch.Tensor] = []  # keys and values by turns, each (B, H, T, D)

    # Concatenate, repeat, attend: the pattern that OpenVINO replaces with paged attention.
    def attend(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
        slots = slice(2 * module.layer_idx, 2 * module.layer_idx + 2)
        pairs = zip(states[slots], (key, value), strict=True)
        states[slots] = [torch.cat(pair, dim=2) for pair in pairs]
        key, value = (repeat_kv(state, module.num_key_value_groups) for state in states[slots])
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask=mask, scale=options["scaling"]
        )
        return output.transpose(1, 2), None

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = checkpoint.load(
                transformers.AutoModelForCausalLM, dtype="auto", attn_implementation="upturn"
            )

        def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
            states[:] = past
            # Paged attention brings its own causal mask, so this one is only a placeholder.
            logits = self.model(
                ids,
                attention_mask=mask[:, None, None, :].float(),
                position_ids=positions,
                use_cache=False,
            ).logits
            return logits, *states

    transformers.AttentionInterface.register("upturn", attend)
    step = Step()
    # Weights stay 16-bit while tracing, which halves the memory that conversion needs.
    getattr(patch_model, "__make_16bit_traceable")(step)
    config = checkpoint.config
    heads, size = config.num_key_value_heads, head_size(config)
    past = [torch.zeros(2, heads, 5, size) for _ in range(2 * config.num_hidden_layers)]
    example = (*(torch.ones(2, length, dtype=torch.long) for length in (3, 8, 3)), *past)
    with torch.no_grad():
        return openvino.convert_model(
            torch.jit.trace(step, example, check_trace=False),
            example_input=example,
            input=[([-1, -1], openvino.Type.i64)] * 3
            + [([-1, heads, -1, size], openvino.Type.f32)] * len(past),
        )


def _make_stateful(model: Any) -> None:
    """Turn the past into state inside the model, which paged attention can then replace."""
    import numpy as np
    import openvino
    from openvino import opset13 as ops
    from openvino._offline_transformations import apply_make_stateful_transformation

    pairs = {f"past.{index}": f"present.{index}" for index in range(len(model.outputs) - 1)}
    names = ["input_ids", "attention_mask", "position_ids", *pairs, "logits", *pairs.values()]
    for port, name in zip([*model.inputs, *model.outputs], names, strict=True):
        port.get_tensor().set_names({name})
        port.get_node().set_friendly_name(name)
    _, heads, _, size = model.input("past.0").get_partial_shape()

    beam = ops.parameter([-1], openvino.Type.i32, name="beam_idx")
    beam.output(0).get_tensor().set_names({"beam_idx"})
    model.add_parameters([beam])
    for name in pairs:
        consumers = model.input(name).get_target_inputs()
        reordered = ops.gather(model.input(name), beam, ops.constant(0))
        for consumer in consumers:
            consumer.replace_source_output(reordered.output(0))
    model.validate_nodes_and_infer_types()
    apply_make_stateful_transformation(model, pairs)

    batch = ops.gather(ops.shape_of(model.input("input_ids")), ops.constant([0]), ops.constant(0))
    rest = ops.constant(np.array([heads.get_length(), 0, size.get_length()], dtype=np.int64))
    for node in model.get_ops():
        if node.get_type_name() == "ReadValue":
            zero = ops.constant(0.0, openvino.Type.f32)
            node.set_arguments([ops.broadcast(zero, ops.concat([batch, rest], 0))])
    model.validate_nodes_and_infer_types()


def _export(_: object, source: str, target: str, form: str) -> Iterator[str | None]:
    """Names each step before it takes it."""
    import nncf
    import openvino

    from upturn.engines.local.openvino.products import (
        look_up_before_unpacking,
        use_rotated_products,
    )

    checkpoint = LocalCheckpoint.open(source)
    yield "step 1 of 3, tracing the model"
    model = _trace(checkpoint)
    _make_stateful(model)
    yield "step 2 of 3, quantizing its weights"
    done = None
    if form != "int8":
        shares = use_rotated_products(model, "convolutions" in form, "int4" in form)
        for tenths, _ in itertools.groupby(shares, lambda share: int(10 * share)):
            yield f"step 2 of 3, {tenths / 10:.0%} of its layers are done"
        # That leaves only the embedding table to compress.
        done = nncf.IgnoredScope(types=["MatMul", "Convolution"], validate=False)
    model = nncf.compress_weights(
        model, mode=nncf.CompressWeightsMode.INT8_ASYM, ignored_scope=done
    )
    if form != "int8":
        look_up_before_unpacking(model)
    yield "step 3 of 3, saving it"
    checkpoint.config.save_pretrained(target)
    openvino.save_model(model, Path(target, "openvino_model.xml"), compress_to_fp16=False)
    yield None


if __name__ == "__main__":
    serve(_export)
