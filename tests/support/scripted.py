"""A deterministic engine, and a task on which one known cut rescues."""

import random
import re

from support.tiny import TOKENIZER
from upturn.core.errors import EngineError
from upturn.engines.protocol import Chunk, EngineInfo


def sums(count):
    return [
        {"question": f"Add {n} and 7.", "answer": f"{n} + 7\n#### {n + 7}"} for n in range(count)
    ]


def one_cut_rescues(prompt, rng):
    """Half the solutions are wrong, and end in 0. Only a cut after "Look!" rescues one."""
    right = int(re.search(r"Add (\d+)", prompt)[1]) + 7
    if "Resolve this" in prompt:
        rescued = "Look!\n\n<|im_end|>" in prompt
        return f"The answer is {right if rescued else 1000}."
    steps = ["Read.", "Think.", "Look!", "Count."]
    rng.shuffle(steps)
    return "\n\n".join([*steps, f"The answer is {right if rng.random() < 0.5 else 1000}."])


def no_cut_rescues(prompt, rng):
    return "The answer is 1000." if "Resolve this" in prompt else one_cut_rescues(prompt, rng)


class ScriptedEngine:
    """`script` maps a prompt's text and a seeded generator to text, or to token IDs."""

    def __init__(
        self, script=one_cut_rescues, fail_after=None, identity="scripted", tokenizer=TOKENIZER
    ):
        self.info = EngineInfo("scripted", identity, "exact")
        self.script = script
        self.tokenizer = tokenizer.backend_tokenizer
        self.eos = tokenizer.eos_token_id
        self.fail_after = fail_after
        self.requests = []
        self.generated = []  # (prompt IDs, sample)

    def submit(self, request, listener):
        self.requests.append(request)
        for sample in request.samples:
            if self.fail_after is not None and len(self.generated) >= self.fail_after:
                prompt = self.tokenizer.decode(list(request.prompt_ids))
                listener(EngineError(f"The scripted engine died: {prompt}"))
                break
            self.generated.append((request.prompt_ids, sample))
            prompt = self.tokenizer.decode(list(request.prompt_ids), skip_special_tokens=False)
            reply = self.script(prompt, random.Random(request.seed_of(sample)))
            if isinstance(reply, str):
                reply = self.tokenizer.encode(reply, add_special_tokens=False).ids
            ids = (*reply, self.eos)[: request.max_tokens]
            listener(Chunk(sample, ids[:1]))
            listener(Chunk(sample, ids[1:], None, "stop" if ids[-1] == self.eos else "length"))
        return lambda: None

    def close(self):
        pass
