"""Does int8 cost accuracy? Greedy answers to the same validation questions on both engines.

    python benchmarks/precision.py gsm8k --questions 64

Generations go through the store, so an interrupted run goes on where it stopped.
"""

import argparse
import json

import numpy as np
import torch

from upturn.engines import hardware
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.openvino import OpenVinoEngine
from upturn.engines.protocol import Request, Sampling, shared_length
from upturn.engines.transformers import TransformersEngine
from upturn.evaluation.statistics import mean_interval
from upturn.sampling.stream import Source
from upturn.storage.samples import Samples
from upturn.storage.store import Store
from upturn.tasks.extract import extract
from upturn.tasks.questions import in_fixed_order, read_questions
from upturn.tasks.verify import Verifier
from upturn.text.chat import Chat


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--questions", type=int, default=64)
    args = parser.parse_args()

    checkpoint, cpu = Checkpoint.open(args.model), torch.device("cpu")
    chat, verify = Chat(checkpoint.tokenizer), Verifier()
    questions = in_fixed_order(read_questions(args.data).questions)[::-1][: args.questions]
    requests = [
        Request(
            chat.prompt_ids([{"role": "user", "content": question.text}]),
            max_tokens=320,
            sampling=Sampling(0, 0, 1),
            stop_ids=checkpoint.stop_ids,
        )
        for question in questions
    ]

    def is_right(whole, question):
        answer = whole.finish_reason == "stop" and extract(chat.decode(whole.token_ids[:-1]))
        return bool(answer) and verify(answer.text, question.gold)

    samples, right = {}, {}
    for engine in (OpenVinoEngine(checkpoint), TransformersEngine(checkpoint, cpu)):
        name, source = engine.info.precision, Source(engine, Samples(engine.info, Store()))
        samples[name] = [whole for (whole,) in source.wholes(requests)]
        right[name] = np.array(list(map(is_right, samples[name], questions)), dtype=float)
        engine.close()

    # Until two greedy answers part, both engines have scored the very same tokens.
    gaps, partings = [], 0
    for int8, reference in zip(*samples.values(), strict=True):
        shared = shared_length(int8.token_ids, reference.token_ids)
        gaps += np.subtract(int8.logprobs[:shared], reference.logprobs[:shared]).tolist()
        partings += int8.token_ids != reference.token_ids

    difference = np.subtract(*right.values())
    summary = {
        "hardware": hardware.describe(cpu),
        "questions": len(questions),
        "accuracy": {name: values.mean() for name, values in right.items()},
        "difference": mean_interval(difference, bounds=(-1, 1)),
        "only_int8_right": int((difference > 0).sum()),
        "only_reference_right": int((difference < 0).sum()),
        "identical_answers": len(questions) - partings,
        "tokens_compared": len(gaps) + partings,
        "same_next_token": len(gaps) / (len(gaps) + partings),
        "mean_absolute_logprob_gap": float(np.abs(gaps).mean()),
    }
    print(json.dumps(summary, indent=2))


if __name__ == "__main__":
    main()
