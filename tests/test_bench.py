import pytest
import torch

from upturn.bench.timing import time_baseline, time_engine
from upturn.config import Runtime
from upturn.engines.protocol import Request


@pytest.mark.parametrize("timed", ["baseline", "engine"])
def test_with_no_time_for_the_whole_work_a_part_is_timed(tiny_model, timed):
    requests = [Request((5,) * length, 200) for length in (90, 100, 110)]
    if timed == "baseline":
        row = time_baseline(tiny_model, torch.device("cpu"), "float32", requests, limit=1e-9)
    else:
        row = time_engine(tiny_model, Runtime(engine="transformers"), requests, limit=1e-9)
    assert row["tokens"] == (len(requests) if timed == "baseline" else 1)
