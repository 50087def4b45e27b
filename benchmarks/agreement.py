"""How often each setting of the OpenVINO engine picks the unquantized model's next token.

    python benchmarks/agreement.py runs/thinking --traces 4 rotated,u8 rotated,f16 int8,u8

Each setting reads a finished run's own rollouts through the engine's graph and paged keys and
values. The reference is transformers in float32. A setting is `products,keys_and_values`.
"""

import argparse
import json
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import transformers
from recorded import rollouts_of

from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.local.openvino.blocks import blocks_for
from upturn.engines.local.openvino.engine import STEP_TOKENS
from upturn.engines.local.openvino.export import converted
from upturn.engines.local.openvino.model import PagedModel
from upturn.engines.local.openvino.steps import Span
from upturn.engines.local.openvino.tuning import Tuning
from upturn.lab.statistics import mean_interval


def scores(logits, token_ids):
    """Logits (T, V) to the likeliest tokens (T,) and the log-probabilities of those written."""
    logprobs = logits.log_softmax(-1)
    return logprobs.argmax(-1).numpy(), logprobs[range(len(token_ids)), token_ids].numpy()


@torch.inference_mode()
def reference(model_name, traces):
    model = LocalCheckpoint.open(model_name).load(
        transformers.AutoModelForCausalLM, dtype=torch.float32
    )
    return [
        scores(model(torch.tensor([prompt + ids[:-1]]), logits_to_keep=len(ids)).logits[0], ids)
        for prompt, ids in traces
    ]


def quantized(model_name, traces, tuning):
    folder = converted(LocalCheckpoint.open(model_name), tuning.form)
    most_blocks = blocks_for(max(len(prompt + ids) for prompt, ids in traces))
    model = PagedModel(folder, most_blocks, tuning.properties())

    def step(token_ids, start):
        blocks = range(blocks_for(start + len(token_ids)))
        [logits] = model.logits([Span(token_ids, start, blocks, len(token_ids) - 1)])
        return torch.tensor(logits)

    found, started = [], time.perf_counter()
    for prompt, ids in traces:
        read = prompt + ids[:-1]
        steps = [step(read[i : i + STEP_TOKENS], i) for i in range(0, len(read), STEP_TOKENS)]
        found.append(scores(torch.cat(steps)[-len(ids) :], ids))
    return found, sum(len(p + ids) for p, ids in traces) / (time.perf_counter() - started)


def apart(function, *arguments):
    """So that only one model is in memory at a time."""
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        return child.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--traces", type=int, default=4)
    parser.add_argument("--tokens", type=int, help="of each trace; all of it by default")
    args = parser.parse_args()

    reasoner, rollouts = rollouts_of(args.run)
    firsts = [rollout.trace for rollout, _ in rollouts if rollout.trace.sample == 0][: args.traces]
    traces = [(each.prompt_ids, each.token_ids[: args.tokens]) for each in firsts]
    expected = apart(reference, reasoner.checkpoint.pinned, traces)
    for setting in args.settings:
        tuning = Tuning(*setting.split(","))
        found, speed = apart(quantized, reasoner.checkpoint.pinned, traces, tuning)
        pairs = list(zip(found, expected, strict=True))
        same = [ours[0] == theirs[0] for ours, theirs in pairs]
        gaps = np.concatenate([np.abs(ours[1] - theirs[1]) for ours, theirs in pairs])
        summary = {
            "setting": setting,
            "places": len(gaps),
            "same_next_token": float(np.concatenate(same).mean()),
            "by_trace": mean_interval([each.mean() for each in same], (0, 1)),
            "mean_absolute_logprob_gap": float(gaps.mean()),
            "tokens_read_per_second": speed,
        }
        print(json.dumps(summary), flush=True)


if __name__ == "__main__":
    main()
