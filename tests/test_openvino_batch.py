"""The openvino engine's own scheduling, on a stand-in that keeps token IDs for keys and values."""

import queue
import random
from collections import Counter
from contextlib import closing
from dataclasses import astuple, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from upturn.engines.local import hardware
from upturn.engines.local.openvino import engine as openvino
from upturn.engines.local.openvino.blocks import BLOCK_TOKENS
from upturn.engines.local.openvino.guessing import guess
from upturn.engines.local.openvino.sampling import draw
from upturn.engines.local.openvino.steps import following
from upturn.engines.local.openvino.tuning import Tuning
from upturn.engines.local.transformers.engine import draw as draw_in_torch
from upturn.engines.protocol import Request, Sampling, generate, stream

SAMPLING = Sampling(1, 0, 0.9)


def logits_after(token_ids):
    """Any wrong token in the cache changes them. They favour a cycle, which can be guessed."""
    logits = np.random.default_rng(abs(hash(tuple(token_ids)))).normal(size=7).astype(np.float32)
    logits[(token_ids[-1] + 1) % 7] += 3
    return logits


class Model:
    def __init__(self, num_blocks):
        self.cache = [[None] * BLOCK_TOKENS for _ in range(num_blocks)]
        self.steps = self.computed = self.guessed = 0

    def step(self, copies, spans, draws):
        for source, target in copies:
            self.cache[target] = self.cache[source].copy()
        for span in spans:
            assert (len(span.blocks) - 1) * BLOCK_TOKENS < span.end
            for place, token in enumerate(span.token_ids, span.start):
                self.cache[span.blocks[place // BLOCK_TOKENS]][place % BLOCK_TOKENS] = token
            self.computed += len(span.token_ids) - span.guessed
            self.guessed += span.guessed
        self.steps += 1
        return [self._drawn(span, how) for span, how in zip(spans, draws, strict=True)]

    def _drawn(self, span, how):
        held = [token for block in span.blocks for token in self.cache[block]]
        logits = [logits_after(held[:end]) for end in range(span.end - span.guessed, span.end + 1)]
        return list(following(span, logits, astuple(how.sampling), how.seed, how.number))

    def close(self):
        pass


def alone(request, sample):
    """With no cache, no batch and no guess."""
    token_ids = list(request.prompt_ids)
    for number in range(request.max_tokens):
        uniform = np.random.default_rng([request.seed_of(sample), number]).random()
        token_ids.append(draw(logits_after(token_ids), uniform, *astuple(request.sampling))[0])
        if token_ids[-1] in request.stop_ids:
            break
    return tuple(token_ids[len(request.prompt_ids) :])


@pytest.fixture(scope="module")
def opened():
    checkpoint = SimpleNamespace(
        fingerprint="", unstated_context=None, context=4096, kv_values_per_token=lambda: 1
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(openvino, "converted", lambda *_: None)
        patch.setattr(openvino, "step_bytes", lambda *_: 100_000)

        def open_with(num_blocks, **constants):
            model = Model(num_blocks)
            patch.setattr(openvino, "Steps", lambda *_: model)
            patch.setattr(hardware, "kv_cache_bytes", lambda _: 2 * BLOCK_TOKENS * num_blocks)
            for name, value in {**usual, **constants}.items():
                patch.setattr(openvino, name, value)
            return closing(openvino.OpenVinoEngine(checkpoint, Tuning("int8", "f16"))), model

        usual = {name: getattr(openvino, name) for name in ("GROWTH_TOKENS", "STEP_TOKENS")}
        yield open_with


def text(length, seed=0):
    return tuple(random.Random(seed).choices(range(7), k=length))


REQUESTS = st.builds(
    Request,
    st.builds(
        lambda shared, own, seed: text(shared) + text(own, seed),
        *(st.integers(0, 100), st.integers(1, 40), st.integers(0, 2)),
    ),
    st.integers(1, 80),
    st.sampled_from([[0], [0, 1, 2]]),
    st.just(SAMPLING),
    stop_ids=st.sampled_from([(), (), (3,)]),
    urgent=st.booleans(),
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.lists(REQUESTS, min_size=1, max_size=4), max_size=3), st.integers(7, 24))
def test_no_sharing_guess_or_lack_of_room_changes_a_sample(opened, waves, num_blocks):
    opening, _ = opened(num_blocks, GROWTH_TOKENS=4, STEP_TOKENS=48)
    with opening as engine:
        for requests in waves:
            for request, samples in zip(requests, generate(engine, requests), strict=True):
                assert [s.token_ids for s in samples] == [alone(request, s.sample) for s in samples]
        assert not waves or engine._cache.room == num_blocks


def test_one_sequence_takes_fewer_steps_than_tokens_and_a_batch_guesses_nothing(opened):
    request = Request(text(20), 200, sampling=SAMPLING)
    opening, model = opened(200)
    with opening as engine:
        [[whole]] = generate(engine, [request])
        assert whole.token_ids == alone(request, 0) and model.steps < 130
    opening, model = opened(200)
    with opening as engine:
        generate(engine, [replace(request, samples=range(8), max_tokens=60)])
        assert model.guessed <= 3  # the first sample is a step ahead


def test_a_sample_that_goes_on_draws_what_it_would_have_with_no_break(opened):
    request = Request(text(20), 60, [4], SAMPLING)
    whole = alone(request, 4)
    rest = replace(request, prompt_ids=request.prompt_ids + whole[:25], max_tokens=35, begun=25)
    with opened(20)[0] as engine:
        assert generate(engine, [rest])[0][0].token_ids == whole[25:]


def test_probes_of_many_open_traces_in_a_full_cache_read_only_their_own_words(opened):
    traces = [Request((n, *text(39, n)), 150, sampling=SAMPLING) for n in range(7)]
    opening, model = opened(7 * 6 + 2)
    written, probes, ended = dict.fromkeys(range(7), ()), 0, queue.SimpleQueue()
    with opening as engine:
        for index, chunk in stream(engine, traces):
            written[index] += chunk.token_ids
            if len(written[index]) in (30, 75, 110):
                asked = (*traces[index].prompt_ids, *written[index], 9, 9, 9)
                engine.submit(Request(asked, 1, urgent=True), ended.put)
                probes += 1
        assert all(ended.get(timeout=60).finish_reason for _ in range(probes))
    assert model.computed <= 7 * (40 + 150) + probes * (1 + 3)


def test_a_probe_of_a_finished_trace_does_not_wait_until_its_prefix_is_lost(opened):
    trace, ended = Request(text(40), 100, sampling=SAMPLING), []
    with opened(30)[0] as engine:
        [[whole]] = generate(engine, [trace])
        probe = Request((*trace.prompt_ids, *whole.token_ids[:90], 9, 9), 3, urgent=True)

        def on_long(chunk):
            if not ended and not probed:
                probed.append(engine.submit(probe, ended.append))
            if chunk.finish_reason:
                done.put(len(ended))

        probed, done = [], queue.SimpleQueue()
        engine.submit(Request((8,), 900), on_long)  # it is promised all but one block
        assert done.get(timeout=60) == 3 and engine.read_tokens == 40 + 1 + 2


def test_a_short_request_ends_while_a_long_prompt_is_being_read(opened):
    requests = [Request(text(2000), 1), Request(text(5, 1), 3, urgent=True)]
    with opened(100, STEP_TOKENS=16)[0] as engine:
        assert [index for index, _ in stream(engine, requests)] == [1, 1, 1, 0]


def test_a_guess_is_what_followed_the_longest_and_then_the_latest_match():
    assert guess([1, 2, 3, 4, 9, 2, 5, 6, 1, 2], 2) == [3, 4]
    assert guess([2, 3, 4, 2, 0xD800, 200_000, 2], 3) == [0xD800, 200_000, 2]
    assert guess([2, 3, 4, 2], 3, least_match=2) == guess([1, 2, 3], 3) == guess([1], 3) == []


@pytest.mark.parametrize(
    "sampling",
    [Sampling(0.6, 0, 0.95), Sampling(1.5, 0, 1), Sampling(1, 20, 0.8), Sampling(2, 5, 1)],
)
def test_tokens_are_drawn_as_often_as_the_transformers_engine_draws_them(sampling):
    logits, count = 3 * np.random.default_rng(0).normal(size=300).astype(np.float32), 4000
    uniform, logprobs = (np.arange(count) + 0.5) / count, torch.tensor(logits).log_softmax(-1)
    drawn = [draw(logits, each, *astuple(sampling)) for each in uniform]
    expected = draw_in_torch(logprobs.expand(count, -1), sampling, torch.tensor(uniform))
    gaps = Counter(token for token, _ in drawn)
    gaps.subtract(expected.tolist())
    assert max(map(abs, gaps.values())) <= 1
    assert [p for _, p in drawn] == pytest.approx(
        logprobs[[t for t, _ in drawn]].tolist(), abs=1e-5
    )


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(ArithmeticError, match="not finite"):
        draw(np.array([0, np.nan], np.float32), 0.5, 0, 0, 1)
