"""How often each precision picks the unquantized model's next token, on real traces.

    python benchmarks/agreement.py math100.jsonl calibration.jsonl int8 int4 SmolLM3-3B-Q4_0.gguf

The traces are those of the `thinking` calibration, from its archive. The reference is transformers
in float32. `int8` and `int4` go through the openvino engine. A GGUF file's weights take the place
of the reference's, which spares them llama.cpp's rounding of activations.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from torch.nn.utils.parametrize import register_parametrization

from upturn import Corrector
from upturn.engines.local.checkpoint import LocalCheckpoint, head_size
from upturn.engines.local.openvino.blocks import blocks_for
from upturn.engines.local.openvino.engine import STEP_TOKENS
from upturn.engines.local.openvino.export import converted
from upturn.engines.local.openvino.model import PagedModel
from upturn.engines.local.openvino.steps import Span
from upturn.engines.local.openvino.tuning import tuning_for
from upturn.lab.questions.reading import read_questions
from upturn.lab.statistics import mean_interval


class AsFloat32(torch.nn.Module):
    """A weight is converted when it is used, so the model is never in memory in float32."""

    def __init__(self, stored=None, head_size=None):
        super().__init__()
        self.stored, self.head_size = stored, head_size

    def forward(self, weight):
        if self.stored is None:
            return weight.float()
        rounded = torch.tensor(gguf.dequantize(self.stored.data, self.stored.tensor_type))
        if self.stored.name.endswith(("attn_q.weight", "attn_k.weight")):
            # llama.cpp interleaves the rotary halves.
            rounded = rounded.reshape(-1, self.head_size // 2, 2, weight.shape[1]).swapaxes(1, 2)
        return rounded.reshape(weight.shape)


@torch.inference_mode()
def in_torch(model_name, traces, file=None):
    """For each trace, its log-probabilities (T, V)."""
    model = LocalCheckpoint.open(model_name).load(transformers.AutoModelForCausalLM, dtype="auto")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors} if file else {}
    if tensors:  # a model with tied weights stores them once
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    for name, module in [each for each in model.named_modules() if hasattr(each[1], "weight")]:
        stored = tensors[f"{names[name]}.weight"] if file else None
        converting = AsFloat32(stored, head_size(model.config))
        register_parametrization(module, "weight", converting, unsafe=True)
    rows = [torch.tensor(prompt + ids[:-1]) for prompt, ids in traces]
    # Padding on the right needs no mask.
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    logits = model(padded, use_cache=False).logits
    return [
        own[len(prompt) - 1 :][: len(ids)].log_softmax(-1).numpy()
        for own, (prompt, ids) in zip(logits, traces, strict=True)
    ]


def in_openvino(model_name, traces, precision):
    tuning = tuning_for(checkpoint := LocalCheckpoint.open(model_name), precision)
    most_blocks = blocks_for(max(len(prompt + ids) for prompt, ids in traces))
    model = PagedModel(converted(checkpoint, tuning.form), most_blocks, tuning.properties())

    def step(token_ids, start):
        blocks = range(blocks_for(start + len(token_ids)))
        [logits] = model.logits([Span(token_ids, start, blocks, len(token_ids) - 1)])
        return torch.tensor(logits)

    found = []
    for prompt, ids in traces:
        read = prompt + ids[:-1]
        steps = [step(read[i : i + STEP_TOKENS], i) for i in range(0, len(read), STEP_TOKENS)]
        found.append(torch.cat(steps)[-len(ids) :].log_softmax(-1).numpy())
    return found


def apart(function, *arguments):
    """So that only one model is in memory at a time."""
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        return child.submit(function, *arguments).result()


def stored_traces(args):
    with Corrector.from_pretrained("thinking", archive=args.archive) as corrector:
        reasoner, traces = corrector.backend.reasoner, []
        for question in read_questions(args.data).questions[: args.traces]:
            prompt = reasoner.prompt_ids(question.text)
            [known] = corrector.backend.source.samples.known(reasoner.request(prompt, [0]))
            traces.append((prompt, known.token_ids[: args.tokens]))
        return reasoner.checkpoint.pinned, traces


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("archive", type=Path)
    parser.add_argument("precisions", nargs="+", help="int8, int4 or a GGUF file")
    parser.add_argument("--traces", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=400, help="of each trace")
    args = parser.parse_args()

    model, traces = stored_traces(args)
    expected = apart(in_torch, model, traces)
    for precision in args.precisions:
        read = in_torch if precision.endswith(".gguf") else in_openvino
        pairs = list(zip(apart(read, model, traces, precision), expected, strict=True))
        same = [(ours.argmax(1) == theirs.argmax(1)).mean() for ours, theirs in pairs]
        apart_by = [(np.exp(theirs) * (theirs - ours)).sum(1).mean() for ours, theirs in pairs]
        summary = {
            "precision": precision,
            "places": sum(len(ids) for _, ids in traces),
            "same_next_token": mean_interval(same, (0, 1)),
            "kl_divergence": mean_interval(apart_by, (0, np.inf)),
            "kl_by_trace": list(map(float, apart_by)),
        }
        print(json.dumps(summary), flush=True)


if __name__ == "__main__":
    main()
