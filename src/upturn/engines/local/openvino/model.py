"""A converted model with paged attention: from spans of tokens to their logits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops
from openvino._offline_transformations import paged_attention_transformation

from upturn.core.files import Json
from upturn.engines.local.openvino.steps import CHEAP_TOKENS, Span

SAMPLED = "sampled_tokens_indices"


def gather_sampled_tokens(graph: Any) -> None:
    """Only tokens that are sampled from need to go through the output layer."""
    head = [node for node in graph.get_ordered_ops() if node.get_type_name() == "MatMul"][-1]
    sampled = ops.parameter([-1], openvino.Type.i64, name=SAMPLED)
    sampled.output(0).get_tensor().set_names({SAMPLED})
    graph.add_parameters([sampled])
    head.input(0).replace_source_output(ops.gather(head.input_value(0), sampled, 0).output(0))


class PagedModel:
    def __init__(self, folder: Path, num_blocks: int, properties: Json) -> None:
        core = openvino.Core()
        graph = core.read_model(folder / "openvino_model.xml")
        paged_attention_transformation(graph)
        # With rotated products it is there already, since it must come before their rounding.
        if SAMPLED not in (port.any_name for port in graph.inputs):
            gather_sampled_tokens(graph)
            graph.validate_nodes_and_infer_types()
        compiled = core.compile_model(graph, "CPU", properties)
        self._request = compiled.create_infer_request()
        # OpenVINO plans each layer again when a step's size changes, so small steps are padded.
        self._padding = [Span([0], 0, [num_blocks + i]) for i in range(CHEAP_TOKENS - 1)]
        num_blocks += len(self._padding)
        self._types = {}
        self._caches = []  # keys and values by layer, each (blocks, H, tokens and scales, D)
        for port in compiled.inputs:
            if port.any_name.startswith(("key_cache.", "value_cache.")):
                _, *sizes = port.partial_shape
                cache = openvino.Tensor(
                    port.element_type, [num_blocks, *(size.get_length() for size in sizes)]
                )
                self._request.set_tensor(port, cache)
                self._caches.append(cache.data)
            else:
                self._types[port.any_name] = port.element_type.to_dtype()

    def copy_block(self, source: int, target: int) -> None:
        for cache in self._caches:
            cache[target] = cache[source]

    def logits(self, spans: Sequence[Span]) -> list[np.ndarray]:
        """For each span, (1 + guessed, V). The next call writes over them."""
        missing = max(0, CHEAP_TOKENS - sum(len(span.token_ids) for span in spans))
        return self._logits([*spans, *self._padding[:missing]])[: len(spans)]

    def _logits(self, spans: Sequence[Span]) -> list[np.ndarray]:
        begins = np.cumsum([0, *(len(span.token_ids) for span in spans)])
        counts = [1 + span.guessed for span in spans]
        inputs = {
            "input_ids": [token for span in spans for token in span.token_ids],
            "position_ids": [place for span in spans for place in range(span.start, span.end)],
            "past_lens": [span.start for span in spans],
            "subsequence_begins": begins,
            "block_indices": [block for span in spans for block in span.blocks],
            "block_indices_begins": np.cumsum([0, *(len(span.blocks) for span in spans)]),
            "max_context_len": max(span.end for span in spans),
            SAMPLED: [
                i
                for end, count in zip(begins[1:], counts, strict=True)
                for i in range(end - count, end)
            ],
        }
        for name, kind in self._types.items():
            self._request.set_tensor(name, openvino.Tensor(np.array(inputs[name], kind)))
        self._request.infer(share_outputs=True)
        return np.split(
            self._request.get_tensor("logits").data[:, 0], np.cumsum(counts[:-1], dtype=int)
        )
