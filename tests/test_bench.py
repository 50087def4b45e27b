import json
import shutil

import pytest
import torch
from support import tiny

from upturn.core.config import Runtime
from upturn.engines.protocol import Request
from upturn.lab.bench.timing import time_baseline, time_engine
from upturn.lab.bench.workload import WORKLOADS, mean_context

HAS_LLAMA_CPP = bool(shutil.which("llama-server"))


@pytest.mark.parametrize("timed", ["baseline", "engine"])
def test_with_no_time_for_the_whole_work_a_part_is_timed(tiny_model, timed):
    requests = [Request((5,) * length, 200) for length in (90, 100, 110)]
    if timed == "baseline":
        row = time_baseline(tiny_model, torch.device("cpu"), "float32", requests, limit=1e-9)
    else:
        row = time_engine(tiny_model, Runtime(engine="transformers"), requests, limit=1e-9)
    assert 1 <= row["tokens"] <= len(requests)


def test_the_thinking_workload_fills_the_engine_at_long_contexts():
    work = WORKLOADS["thinking"]
    for shape in work.shapes.values():
        requests = work.requests(tiny.saved(), *shape)
        assert len(requests) >= 64 and mean_context(requests) >= 800


def test_the_thinking_workload_runs_and_says_what_it_cannot_do(
    upturn_command, tiny_model, tmp_path
):
    command = ["bench", "--engine", "transformers", "--cuts", 2, "--suffixes", 1, "--rollouts", 1]
    long = tiny.save_model(tmp_path, max_position_embeddings=2048)
    status, output, _ = upturn_command(
        *command, "--workload", "thinking", "--model", long, "--json"
    )
    baseline, engine, *peers = map(json.loads, output.splitlines())
    assert [each["tokens"] for each in peers] == [engine["tokens"]] * 2 * HAS_LLAMA_CPP
    assert (status, baseline["speedup"], engine["tokens"]) == (0, 1, engine["suffix_tokens"])
    assert 0 < engine["share_of_ceiling"] < 1
    for flags, cause in [
        (["--workload", "thinking", "--model", tiny_model], "needs a context of"),
        (["--engine", "openvino", "--precision", "int3"], "int4"),
        (["--workload", "other"], "Unknown workload"),
        (["--workload", "thinking", "--no-thinking"], "asks for the rescue workload"),
    ]:
        status, _, errors = upturn_command(*command, *flags)
        assert status == 2 and cause in errors


@pytest.mark.skipif(not HAS_LLAMA_CPP, reason="needs llama-server on the path")
def test_the_lone_workload_gives_llamacpp_the_same_work(upturn_command, tmp_path):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=2048)
    command = ["bench", "--workload", "lone", "--engine", "transformers", "--model", model]
    status, output, _ = upturn_command(*command, "--rollouts", 1, "--json")
    baseline, ours, *peers = map(json.loads, output.splitlines())
    assert (status, baseline["batch_size"]) == (0, 1)
    assert ours["prompt_tokens"] + ours["tokens"] >= 1000
    assert [(each["engine"], each["precision"], each["tokens"]) for each in peers] == [
        ("llama.cpp", precision, ours["tokens"]) for precision in ("Q4_0", "Q8_0")
    ]
    ratio = ours["tokens_per_second"] / peers[0]["tokens_per_second"]
    assert ours["over_llama_cpp"]["Q4_0"] == ratio
    assert "| models | 2 |" in upturn_command("cache")[1]
    assert "| models | 0 |" in upturn_command("cache", "--prune", "models")[1]
    status, _, errors = upturn_command(*command, "--cuts", 2)
    assert status == 2 and "has no cuts" in errors
