"""On a real local Ray cluster."""

import json
import os
import re
import signal
import threading
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import thinker
from support.live import eventually
from support.thinker import Thinker
from test_strategies import NO_HEADS, decided
from test_workflow import lines

from upturn import Corrector, Decision
from upturn.core.config import Runtime
from upturn.core.errors import EngineError, InputError
from upturn.engines.protocol import Chunk, EngineInfo, Request, stream

ray = pytest.importorskip("ray")


TRAITS = {"steps": 9, "sure_after": 6, "wrong": 0.3, "wrong_at_once": 0.7}
ENDLESS = (0, 0)


class Signing:
    """Slowly writes samples that hold the worker's process ID. A real prompt goes to `Thinker`."""

    info = EngineInfo("signing", "signing", "exact")

    def __init__(self, log):
        self._log, self._thinker = log, Thinker(**TRAITS)

    def note(self, **event):
        with self._log.open("a") as file:
            file.write(json.dumps({"pid": os.getpid(), **event}) + "\n")

    def submit(self, request, listener):
        def write():
            for sample in request.samples:
                time.sleep(0.15)
                listener(Chunk(sample, (os.getpid(),)))
                listener(Chunk(sample, (sample,), None, "stop"))

        if request.prompt_ids == ENDLESS:
            self.note(endless="started")
            return lambda: self.note(endless="cancelled")
        if len(request.prompt_ids) > 1:
            self.note(question=re.search(r"What is \d+", thinker.decode(request.prompt_ids))[0])
            return self._thinker.submit(request, listener)
        threading.Thread(target=write, daemon=True).start()
        return lambda: None


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    (path := tmp_path_factory.mktemp("workers") / "log.jsonl").touch()
    return path


@pytest.fixture(scope="module")
def engine(log):
    from upturn.engines.local.ray import RayEngine

    ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        runtime_env={"env_vars": {"PYTHONPATH": str(Path(__file__).parent)}},
    )
    with pytest.raises(InputError, match="too few cores"):
        RayEngine(partial(Signing, log), Runtime(workers=3))
    with closing(RayEngine(partial(Signing, log), Runtime(workers=2))) as engine:
        yield engine
    ray.shutdown()


def wait_for(log, **wanted):
    """The first such event in the workers' log."""

    def found():
        return [event for event in lines(log) if wanted.items() <= event.items()]

    eventually(found, seconds=60)
    return found()[0]


def answered(model, strategy, engine, numbers):
    corrector = Corrector.for_model(model, strategy, engine=engine, store=False)
    with closing(corrector.backend.verifier):
        return list(map(decided, corrector.ask_many(f"What is {n} + 7?" for n in numbers)))


REQUESTS = [Request((index,), 9, range(8), group=f"question {index % 8}") for index in range(24)]


def test_a_questions_requests_stay_on_one_worker(engine):
    workers = defaultdict(set)
    for index, chunk in stream(engine, REQUESTS):
        workers[REQUESTS[index].group].add(chunk.token_ids[0])
    assert {len(pids) for pids in workers.values()} == {1}
    assert len(set.union(*workers.values())) == 2


def test_strategies_decide_as_anywhere_with_a_questions_drafts_and_probes_on_one_worker(
    engine, model, log
):
    for strategy in NO_HEADS:
        expected = answered(model, strategy, Thinker(**TRAITS), range(6))
        assert answered(model, strategy, engine, range(6)) == expected
    workers = defaultdict(set)
    for event in lines(log):
        workers[event["question"]].add(event["pid"])
    assert [len(pids) for pids in workers.values()] == [1] * 6
    assert len(set.union(*workers.values())) == 2


def test_cancelling_reaches_the_worker(engine, log):
    cancel = engine.submit(Request(ENDLESS, 9), print)
    worker = wait_for(log, endless="started")["pid"]
    cancel()
    assert wait_for(log, endless="cancelled")["pid"] == worker


def test_a_strategy_outlives_the_worker_that_held_its_trace(engine, model, log):
    def killing(episode):
        writing = episode.draft()
        for number, trace in enumerate(writing.checkpoints(100)):
            episode.probe(trace)
            if number == 0 and kills:
                os.kill(wait_for(log, question="What is 99")["pid"], kills.pop())
        return Decision(writing.finish())

    kills = [signal.SIGKILL]
    survived = answered(model, killing, engine, [99])
    assert not kills and survived == answered(model, killing, Thinker(**TRAITS), [99])


def test_every_sample_arrives_exactly_once_when_a_worker_is_killed(engine):
    arrivals, victim, moved = Counter(), None, defaultdict(set)
    for index, chunk in stream(engine, REQUESTS):
        assert chunk.token_ids[1:] == (chunk.sample,)
        arrivals[index, chunk.sample] += 1
        moved[index].add(chunk.token_ids[0])
        if victim is None:
            victim = chunk.token_ids[0]
            os.kill(victim, signal.SIGKILL)
    assert arrivals == {(index, sample): 1 for index in range(24) for sample in range(8)}
    assert any(victim in pids and len(pids) > 1 for pids in moved.values())


def test_when_every_worker_is_killed_their_restart_is_waited_for(engine, monkeypatch):
    def pids():
        requests = [replace(request, samples=[0]) for request in REQUESTS[:8]]
        return {chunk.token_ids[0] for _, chunk in stream(engine, requests)}

    for pid in (killed := pids()):
        os.kill(pid, signal.SIGKILL)
    monkeypatch.setattr(engine, "_retries", 2)  # whose pauses are far shorter than a restart
    assert not pids() & killed


def test_a_worker_that_ray_kills_for_memory_is_retried(engine, monkeypatch):
    async def out_of_memory(_):
        raise ray.exceptions.OutOfMemoryError("The node is short of memory.")
        yield

    starved, request = SimpleNamespace(generate=SimpleNamespace(remote=out_of_memory)), REQUESTS[0]
    for workers in ([starved, engine.workers[0]], [engine.workers[0], starved]):
        with monkeypatch.context() as patch:
            patch.setattr(engine, "workers", workers)
            assert len(list(stream(engine, [replace(request, samples=[0])]))) == 1


def test_a_cluster_with_no_node_yet_is_waited_for(engine, monkeypatch):
    from upturn.engines.local.ray import _cores_of_nodes

    head = [{"Alive": True, "Resources": {}}]
    listings = [head, head, head, ray.nodes()]
    monkeypatch.setattr(ray, "nodes", lambda: listings.pop(0))
    with pytest.raises(EngineError, match="started no node"):
        _cores_of_nodes(0.1)
    assert _cores_of_nodes(0.1) == [2]
