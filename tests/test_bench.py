import json

import pytest
import torch
from support import tiny

from upturn.core.config import Runtime
from upturn.engines.protocol import Request
from upturn.lab.bench.timing import time_baseline, time_engine
from upturn.lab.bench.workload import WORKLOADS, mean_context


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
        requests = work.requests(1000, *shape)
        assert len(requests) >= 64 and mean_context(requests) >= 800


def test_the_thinking_workload_runs_and_says_what_it_cannot_do(
    upturn_command, tiny_model, tmp_path
):
    command = ["bench", "--engine", "transformers", "--cuts", 2, "--suffixes", 1, "--rollouts", 1]
    long = tiny.save_model(tmp_path, max_position_embeddings=2048)
    status, output, _ = upturn_command(
        *command, "--workload", "thinking", "--model", long, "--json"
    )
    baseline, engine = map(json.loads, output.splitlines())
    assert (status, baseline["speedup"], engine["tokens"]) == (0, 1, engine["suffix_tokens"])
    assert 0 < engine["share_of_ceiling"] < 1
    for flags, cause in [
        (["--workload", "thinking", "--model", tiny_model], "needs a context of"),
        (["--workload", "other"], "Unknown workload"),
        (["--workload", "thinking", "--no-thinking"], "asks for the rescue workload"),
    ]:
        status, _, errors = upturn_command(*command, *flags)
        assert status == 2 and cause in errors
