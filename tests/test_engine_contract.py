"""One suite for every engine, on a tiny random model whose true distribution we can compute."""

import importlib.util
import queue
import shutil
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import servers, tiny, vllm_double

from upturn import Corrector, Decision
from upturn.core.config import Runtime
from upturn.core.errors import EngineError
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.local.stepped import SteppedEngine
from upturn.engines.protocol import Request, Sampling, generate, stream
from upturn.engines.select import open_engine
from upturn.lab.bench.gguf_file import write_gguf

PROMPT = tiny.encode(
    "<|im_start|>user\nA question long enough to fill more than two cache blocks, " * 2
)
GREEDY = Sampling(0, 0, 1)
TOLERANCE = 0.2  # in log-probability, for int8 and bfloat16


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


def needs_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"needs {name} on the path")


class Watched:
    """Behind a server's double. It drags a request of `SLOW` tokens out, and says how it ended."""

    SLOW = 349

    def __init__(self, engine):
        self._engine, self.close = engine, engine.close
        self.written_when_ended = queue.SimpleQueue()

    def submit(self, request, listener):
        if request.max_tokens != self.SLOW:
            return self._engine.submit(request, listener)
        chunks = []

        def slowly(chunk):
            time.sleep(0.05)
            chunks.append(chunk)
            listener(chunk)

        cancel = self._engine.submit(request, slowly)
        return lambda: (cancel(), self.written_when_ended.put(len(chunks)))


@pytest.fixture(
    scope="module",
    params=[
        "transformers",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
        ),
        pytest.param("openvino", marks=needs("openvino")),
        pytest.param("vllm", marks=needs("vllm")),
        pytest.param("ray:transformers", marks=needs("ray")),
        "double-of-embedded-vllm",
        "double:vllm",
        "double:sglang",
        "double:sglang-incremental",
        "double:llamacpp",
        pytest.param("server:llama.cpp", marks=needs_program("llama-server")),
        pytest.param("server:vllm", marks=needs_program("vllm")),
    ],
)
def engine(request, tiny_model, tmp_path_factory):
    checkpoint, folder = Checkpoint.open(tiny_model), tmp_path_factory.mktemp("server")
    name, device, behind = request.param, "cpu", None
    with ExitStack() as stack:
        if name == "cuda":
            name, device = "transformers", "cuda"
        elif name == "vllm":
            device = "auto"
        elif name == "double-of-embedded-vllm":
            vllm_double.install(stack.enter_context(pytest.MonkeyPatch.context()))
            name = "vllm"
        elif name.startswith("double:"):
            kind, _, incremental = name.removeprefix("double:").partition("-")
            behind = Watched(open_engine(checkpoint, Runtime(engine="transformers", device="cpu")))
            name = stack.enter_context(servers.Double(kind, behind, bool(incremental))).url
        elif name == "server:llama.cpp":
            model = write_gguf(Path(tiny_model), folder / "tiny.gguf")
            command = ["llama-server", "--model", model, "--threads", 1]
            name = stack.enter_context(servers.real_server(command, folder / "log"))
        elif name == "server:vllm":
            command = ["vllm", "serve", tiny_model, "--enforce-eager", "--dtype", "float32"]
            name = stack.enter_context(servers.real_server(command, folder / "log"))
        elif name.startswith("ray"):
            import ray

            ray.init("local", num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
            stack.callback(ray.shutdown)
        runtime = Runtime(engine=name, device=device, workers=1, retries=1)
        opened = stack.enter_context(closing(open_engine(checkpoint, runtime)))
        opened.behind = behind
        yield opened


def assert_greedy(model, request, whole):
    reference = tiny.reference_logprobs(model, request.prompt_ids, whole.token_ids)
    chosen = reference[range(len(reference)), whole.token_ids]
    # llama.cpp keeps going by ruling the end token out, so the runner-up may be right too.
    reference[:, tiny.EOS] = -torch.inf
    assert (chosen >= reference.max(-1).values - TOLERANCE).all()
    assert whole.logprobs == pytest.approx(chosen.tolist(), abs=TOLERANCE)


def test_nested_prefixes_of_unlike_lengths_each_get_the_models_own_continuation(engine, tiny_model):
    requests = [
        Request(PROMPT[:length], budget, range(count), GREEDY)
        for length, budget, count in [(97, 40, 2), (3, 5, 1), (64, 12, 3), (110, 1, 2), (33, 70, 1)]
    ]
    for request, samples in zip(requests, generate(engine, requests), strict=True):
        assert [whole.sample for whole in samples] == list(request.samples)
        for whole in samples:
            assert (len(whole.token_ids), whole.finish_reason) == (request.max_tokens, "length")
            assert_greedy(tiny_model, request, whole)


def test_a_stop_token_ends_a_sample_and_is_included(engine):
    request = Request(PROMPT, 12, sampling=GREEDY)
    [[free]] = generate(engine, [request])
    stop = free.token_ids[3]
    [[stopped]] = generate(engine, [replace(request, stop_ids=(stop,))])
    assert stopped.token_ids == free.token_ids[: free.token_ids.index(stop) + 1]
    assert stopped.finish_reason == "stop"


def test_a_sample_depends_on_its_number_and_seed_alone(engine):
    request = Request(PROMPT, 6, range(4), Sampling(1.5, 0, 1))
    [together] = generate(engine, [request])
    [[alone], [reseeded]] = generate(
        engine, [replace(request, samples=[2]), replace(request, samples=[2], seed=1)]
    )
    assert len({whole.token_ids for whole in together}) == 4
    assert alone.token_ids[:2] == together[2].token_ids[:2]  # later ones may drift with the batch
    assert reseeded.token_ids != alone.token_ids


@pytest.mark.parametrize("sampling", [Sampling(0.3, 3, 1), Sampling(0.2, 20, 0.6)])
def test_samples_follow_the_truncated_distribution(engine, tiny_model, sampling):
    prompt, count = PROMPT[:9], 200
    [samples] = generate(engine, [Request(prompt, 1, range(count), sampling)])
    top, tokens = tiny.reference_logprobs(tiny_model, prompt, [0])[0].topk(sampling.top_k)
    expected = (top / sampling.temperature).softmax(-1)
    expected *= expected.cumsum(-1) - expected < sampling.top_p
    shares = dict(zip(tokens.tolist(), (expected / expected.sum()).tolist(), strict=True))
    seen = Counter(whole.token_ids[0] for whole in samples)
    distance = sum(abs(seen[t] / count - shares.get(t, 0)) for t in {*seen, *shares}) / 2
    assert distance < 0.2


def test_a_request_may_join_while_another_runs(engine, tiny_model):
    running = stream(engine, [Request(PROMPT, 60, range(2), GREEDY)])
    chunks = [next(running)[1]]
    late = Request(PROMPT[:50], 8, sampling=GREEDY)
    [[whole]] = generate(engine, [late])
    assert_greedy(tiny_model, late, whole)
    chunks += [chunk for _, chunk in running]
    assert sum(len(chunk.token_ids) for chunk in chunks) == 120


def test_cancelling_one_request_leaves_the_others(engine):
    events = []
    engine.submit(Request(PROMPT, 350, range(2)), events.append)()
    [[whole]] = generate(engine, [Request(PROMPT[:5], 420)])  # which the first would not outlast
    assert len(whole.token_ids) == 420
    assert not [event for event in events if isinstance(event, Exception) or event.finish_reason]


def test_cancelling_reaches_the_server(engine):
    if not engine.behind:
        pytest.skip("it is no double of a server")
    with closing(stream(engine, [Request(PROMPT, Watched.SLOW)])) as running:
        next(running)
    assert engine.behind.written_when_ended.get(timeout=60) < Watched.SLOW


def test_a_probe_reads_the_models_own_answer_and_its_trace_goes_on_undisturbed(engine, tiny_model):
    def probe_twice(episode):
        writing = episode.draft(sampling=GREEDY)
        for trace in writing.checkpoints(12):
            assert episode.probe(trace).logprobs is not None
        return Decision(writing.finish())

    settings = {"engine": engine, "store": False, "max_tokens": 30}
    corrector = Corrector.for_model(tiny_model, probe_twice, **settings)
    episode = corrector.episode(corrector.backend.reasoner.prompt("What is 35 + 7?"))
    response, _ = corrector.respond(episode)
    assert [probe["at"] for probe in response.probes] == [12, 24]
    for writing in episode.writings:
        assert_greedy(tiny_model, writing.stream.request, writing.stream.whole())


def test_an_embedded_engine_batches_a_late_request_and_frees_a_cancelled_one(engine):
    """Requests are made from the engine's own thread, so nothing here depends on timing."""
    if not isinstance(engine, SteppedEngine):
        pytest.skip("its batch is in another process")
    long, seen = [], queue.SimpleQueue()

    def on_long(chunk):
        long.append(chunk)
        if len(long) == 1:
            engine.submit(Request(PROMPT[:50], 8), on_late)

    def on_late(chunk):
        if chunk.finish_reason:
            seen.put(len(long))
            cancels.get(timeout=60)()
            engine.submit(Request(PROMPT[:9], 8), on_last)

    def on_last(chunk):
        if chunk.finish_reason:
            seen.put(len(engine._rows))

    cancels = queue.SimpleQueue()
    cancels.put(engine.submit(Request(PROMPT, 350), on_long))
    assert 1 < seen.get(timeout=60) < 50
    assert seen.get(timeout=60) <= 1


def test_closing_fails_what_is_in_flight_and_what_comes_later(engine):
    """This ends the engine that the module shares, so it must stay the last test."""
    events = queue.SimpleQueue()
    engine.submit(Request(PROMPT, 350, range(8)), events.put)
    engine.close()
    while not isinstance(event := events.get(timeout=60), Exception):
        pass
    assert isinstance(event, EngineError)
    with pytest.raises(EngineError, match="closed"):
        generate(engine, [Request(PROMPT, 1)])
