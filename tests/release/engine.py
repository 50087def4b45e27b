"""A user's own engine, written against the release's protocol. It must never change."""

import random
import re

from support.tiny import EOS, decode, encode

from upturn.engines.protocol import Chunk, EngineInfo


def reply(prompt, rng):
    if "Hello" in prompt:
        return "Hi!\n\nHow are you?"
    right = int(re.findall(r"Add (\d+)", prompt)[-1]) + 7
    if "Resolve this" in prompt:
        rescued = "Look!\n\n<|im_end|>" in prompt
        return f"The answer is {right if rescued else 1000}."
    steps = ["Read.", "Think.", "Look!", "Count."]
    rng.shuffle(steps)
    return "\n\n".join([*steps, f"The answer is {right if rng.random() < 0.5 else 1000}."])


class OwnEngine:
    info = EngineInfo("own", "own-engine", "exact")

    def __init__(self):
        self.samples = 0

    def submit(self, request, listener):
        for sample in request.samples:
            self.samples += 1
            text = reply(decode(request.prompt_ids), random.Random(request.seed_of(sample)))
            ids = (*encode(text), EOS)[: request.max_tokens]
            reason = request.finish_reason(ids[-1], len(ids))
            listener(Chunk(sample, ids, tuple(-(i % 8) / 8 for i in ids), reason))
        return lambda: None

    def close(self):
        pass
