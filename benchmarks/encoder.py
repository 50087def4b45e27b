"""What the encoder's first layers cost, and whether gate scores hold in int8.

    python benchmarks/encoder.py memory --tokens 3000 30000
    python benchmarks/encoder.py int8 runs/thinking

`int8` reads a finished run's rollouts both ways. A thinking model's finished answers may all be
right, which leaves no gate to fit. So gates of the paper's shape are fitted, on the unrounded
features of a rollout's cuts, to whether that rollout ended right. Then they score the other
questions' features in both precisions.
"""

import argparse
import json
import threading
import time
from pathlib import Path

import psutil
import torch
from agreement import apart
from recorded import rollouts_of

from upturn.config import OWN_ENCODER_LAYERS, THINKING_REASONER, Config
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.encoder import Encoder
from upturn.evaluation.statistics import mean_interval
from upturn.method.heads import Heads
from upturn.training.gate import descend

CPU = torch.device("cpu")
FOLDS = 4


def memory(model, layers, tokens):
    encoder = Encoder(Checkpoint.open(model), CPU, layers, int8=True)
    encoder.read((1, 2), [((3,), [1])])
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.05):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    started = time.perf_counter()
    encoder.read((1, 2), [(tuple(range(tokens)), range(1, tokens, 75))])
    done.set()
    return {
        "tokens": tokens,
        "loaded_mb": round(seen[0] / 1e6),
        "further_mb": round((max(seen) - seen[0]) / 1e6),
        "seconds": round(time.perf_counter() - started),
    }


def features_of(rollouts, encoder):
    """(C, d) for each rollout, and the tokens read in a second."""
    encoder.read((1, 2), [((3,), [1])])
    started, found = time.perf_counter(), []
    for rollout in rollouts:
        cuts = [action.cut for action in rollout.actions]
        [rows] = encoder.read(rollout.prompt_ids, [(rollout.generation.token_ids, cuts)])
        found.append(torch.from_numpy(rows[: len(cuts)]))
    tokens = sum(len(each.prompt_ids + each.generation.token_ids) for each in rollouts)
    speed = tokens / (time.perf_counter() - started)
    encoder.close()
    return found, speed


def int8(run):
    reasoner, graded = rollouts_of(run)
    rollouts, labels = zip(*(p for p in graded if p[0].generation.sample == 0), strict=True)
    (exact, exact_speed), (rounded, rounded_speed) = (
        features_of(rollouts, Encoder(reasoner.checkpoint, CPU, reasoner.recipe.encoder_layers, i))
        for i in (False, True)
    )
    config, gaps, same = Config(), [], []
    for fold in range(FOLDS):
        train = [index for index in range(len(rollouts)) if index % FOLDS != fold]
        gate = Heads(exact[0].shape[1]).gate
        targets = torch.cat([torch.full((len(exact[i]),), float(labels[i])) for i in train])
        inputs = torch.cat([exact[i] for i in train])
        descend(gate, inputs, targets, config, torch.Generator().manual_seed(0))
        for index in range(fold, len(rollouts), FOLDS):
            one, other = (gate(each[index]).detach().sigmoid() for each in (exact, rounded))
            gaps.append(float((one - other).abs().mean()))
            same.append(
                float(((one < config.threshold) == (other < config.threshold)).float().mean())
            )
    return {
        "rollouts": len(rollouts),
        "right": sum(labels),
        "scores": sum(map(len, exact)),
        "mean_score_gap": mean_interval(gaps, (0, 1)),
        "same_decision": mean_interval(same, (0, 1)),
        "least_cosine": float(torch.cosine_similarity(torch.cat(exact), torch.cat(rounded)).min()),
        "tokens_per_second": {"float": exact_speed, "int8": rounded_speed},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("int8").add_argument("run", type=Path)
    sizes = commands.add_parser("memory")
    sizes.add_argument("--tokens", type=int, nargs="+", default=[3000, 30000])
    sizes.add_argument("--model", default=THINKING_REASONER)
    sizes.add_argument("--layers", type=int, default=OWN_ENCODER_LAYERS)
    args = parser.parse_args()
    if args.command == "int8":
        print(json.dumps(int8(args.run)))
    for tokens in getattr(args, "tokens", ()):
        print(json.dumps(apart(memory, args.model, args.layers, tokens)), flush=True)


if __name__ == "__main__":
    main()
