"""A scripted thinking model. Unlike `ScriptedEngine`, it can go on from any place in a reply."""

import math
import random
import re
import threading
import time

from support import tiny
from upturn.core.errors import EngineError
from upturn.engines.protocol import Chunk, EngineInfo

TEMPLATE = tiny.CHATML + "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}"
TOKENIZER = tiny.make_tokenizer(TEMPLATE, markers=["<think>", "</think>"])
STEP = "Let me go over that once more, with care.\n\n"  # 41 tokens
OPENING = "assistant\n"
SKIPPED = "<think>\n\n</think>\n"


def encode(text):
    return tuple(TOKENIZER.backend_tokenizer.encode(text).ids)


def decode(ids):
    return TOKENIZER.backend_tokenizer.decode(list(ids), skip_special_tokens=False)


class Thinker:
    """It adds 7 to the question's number, in `steps` paragraphs, and is sure after `sure_after`.

    `wrong` is how often a response errs, and `wrong_at_once` the same with thinking off. With a
    `chunk` size, tokens come from a thread, so many at a time. Its paragraphs are all the same,
    unless they are `varied`. `ending` is its reply, with {} for the answer.
    """

    def __init__(
        self,
        steps=20,
        sure_after=6,
        wrong=0.0,
        wrong_at_once=0.0,
        logprobs=True,
        in_segments=False,
        chunk=None,
        fail_after=None,
        varied=False,
        ending="So the answer is {}.",
    ):
        self.info = EngineInfo("thinker", "thinker", "exact", in_segments=in_segments)
        self.steps, self.sure_after = steps, sure_after
        self.wrong, self.wrong_at_once = wrong, wrong_at_once
        self.varied, self.ending = varied, ending
        self.logprobs, self.chunk, self.fail_after = logprobs, chunk, fail_after
        self.requests, self.produced, self.cancelled = [], 0, 0
        self._lock = threading.Lock()

    def reply(self, request, sample):
        """The tokens that follow the prompt, and the log-probability of each."""
        prompt = decode(request.prompt_ids)
        question, _, written = prompt.rpartition(OPENING)
        right = int(re.search(r"\d+|$", question)[0] or 0) + 7
        rng = random.Random(f"{question} {request.seed} {sample} {SKIPPED in written}")
        errs = rng.random() < (self.wrong_at_once if SKIPPED in written else self.wrong)
        answer = rng.randrange(1000, 9999) if errs else right
        if "Is your final answer correct?" in question:
            return encode("Yes"), math.log(0.99)
        steps = written.count("with care.\n\n")
        sure = steps >= self.sure_after
        if written.endswith("**\n\\boxed"):
            said = f"{{{right}}}\n</think>" if sure else f"{{{900 + steps}}}\n\nWait, {STEP}"
            return encode(said), -0.0001 if sure else -0.1
        if written.endswith("$\\boxed{"):
            return encode(f"{right if sure else 900 + steps}}}$."), -0.001 if sure else -1.0
        ending = self.ending.format(right if "\\boxed" in written else answer)
        if SKIPPED in written or ("Resolve this" in question and "<think>" not in written):
            whole = SKIPPED * (SKIPPED in written) + ending
        elif "</think>" in written:
            thought, _, begun = written.partition("</think>")
            gap = "\n\n" if begun.strip() or "\n\n".startswith(begun) else begun
            whole = f"{thought}</think>{gap}{ending}"
        else:
            whole = f"<think>\n{self.thinking()}Wait, yes.</think>\n\n{ending}"
        return encode(whole[len(written) :]), -0.125

    def thinking(self, steps=None):
        numbers = range(self.steps if steps is None else steps)
        return "".join(STEP.replace("once", f"{n:04}") if self.varied else STEP for n in numbers)

    def submit(self, request, listener):
        self.requests.append(request)
        if self.fail_after is not None and len(self.requests) > self.fail_after:
            listener(EngineError("The scripted engine died."))
            return lambda: None
        unfinished = set(request.samples)

        def write(sample):
            ids, logprob = self.reply(request, sample)
            ids = (*ids, TOKENIZER.eos_token_id)[: request.max_tokens]
            size = self.chunk or len(ids)
            for start in range(0, len(ids), size):
                part = ids[start : start + size]
                reason = request.finish_reason(part[-1], start + len(part))
                with self._lock:
                    if sample not in unfinished:
                        return
                    self.produced += len(part)
                    unfinished.difference_update([sample] if reason else [])
                    logprobs = (logprob,) * len(part) if self.logprobs else None
                    listener(Chunk(sample, part, logprobs, reason))
                time.sleep(0)

        def cancel():
            with self._lock:
                self.cancelled += len(unfinished)
                unfinished.clear()

        for sample in request.samples:
            threading.Thread(target=write, args=[sample]).start() if self.chunk else write(sample)
        return cancel

    def close(self):
        pass
