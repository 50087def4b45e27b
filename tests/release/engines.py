"""A user's own engines, written against the releases' protocol. They must never change."""

import random
import re

from support.tiny import CHATML, EOS, decode, encode, make_tokenizer

from upturn.engines.protocol import Chunk, EngineInfo

SKIPPED = "<think>\n\n</think>\n"
THINKING = make_tokenizer(
    CHATML + "{% if enable_thinking is false %}" + SKIPPED + "{% endif %}",
    markers=["<think>", "</think>"],
)


def sums(count):
    return [
        {"question": f"Add {n} and 7.", "answer": f"{n} + 7\n#### {n + 7}"} for n in range(count)
    ]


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


class ThinkingEngine(OwnEngine):
    """It goes on from any place in its thinking, and knows the answer after four steps."""

    info = EngineInfo("own", "thinking-engine", "exact", in_segments=True)

    def submit(self, request, listener):
        tokenizer = THINKING.backend_tokenizer
        prompt = tokenizer.decode(list(request.prompt_ids), skip_special_tokens=False)
        question, _, written = prompt.rpartition("assistant\n")
        number = int(re.findall(r"Add (\d+)", question)[-1])
        steps = "".join(f"Step {n}: count on, and go over it all again.\n\n" for n in range(12))
        is_sure = written.count("Step") >= 4
        answer = number + 7 if is_sure or number % 3 else number
        text = f"<think>\n{steps}</think>\n\nThe answer is {number + 7}."[len(written) :]
        if "correct?" in question:
            text = "Yes"
        elif written.endswith("boxed{"):
            text = f"{answer}}}$."
        elif "</think>" in written or "Resolve" in question:
            text = f"\nThe answer is {answer}."
        ids = (*tokenizer.encode(text).ids, EOS)[: request.max_tokens]
        logprobs = (-0.001 if is_sure else -0.5,) * len(ids)
        for sample in request.samples:
            self.samples += 1
            listener(Chunk(sample, ids, logprobs, request.finish_reason(ids[-1], len(ids))))
        return lambda: None
