"""What the embedded vLLM is told, against its double and a GPU that is only described."""

import json
import queue
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from support import tiny, vllm_double
from test_workflow import lines

import upturn
from upturn.core.config import Runtime
from upturn.core.errors import EngineError, InputError
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.local.vllm.engine import VllmEngine
from upturn.engines.protocol import Request, generate
from upturn.engines.select import Demand
from upturn.paper.encoder import Encoder

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    vllm_double.install(monkeypatch)
    monkeypatch.setenv("VLLM_DOUBLE_LOG", str(tmp_path / "vllm.jsonl"))
    return tmp_path / "vllm.jsonl"


@pytest.fixture
def old_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    sizes = SimpleNamespace(total_memory=16e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: sizes)


def test_a_script_needs_no_main_guard_and_keeps_its_stdout(tiny_model, tmp_path, log):
    (tmp_path / "script.py").write_text(
        "import upturn\n"
        f"model = {tiny_model!r}\n"
        "with upturn.Corrector.for_model(model, 'single', engine='vllm', max_tokens=3) as c:\n"
        "    print(c.ask('Hello').usage.generated_tokens)\n"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True) == "3\n"
    assert lines(log)[-1] == {"shut_down": True}


def test_a_run_asks_for_its_own_length_and_passes_options_on(upturn_command, config, tmp_path, log):
    model = tiny.save_model(tmp_path / "long", max_position_embeddings=40_000)
    flags = ["--model", model, "--test-data", config["data"], "--output", config["output"]]
    flags += ["--strategy", "single", "--eval-examples", 1, "--max-tokens", 4, "--engine", "vllm"]
    flags += ["--engine-option", "tensor-parallel-size=2", "--engine-option", "quantization=fp8"]
    assert upturn_command("eval", *flags)[0] == 0
    told = lines(log)[0]
    assert 1024 < told["max_model_len"] < 1200
    assert (told["tensor_parallel_size"], told["quantization"]) == (2, "fp8")
    engine = json.loads((config["output"] / "result.json").read_text())["provenance"]["engine"]
    assert engine["tuning"] == "quantization=fp8"  # so its samples are stored apart


def test_on_a_small_old_gpu_gemma_starts_and_what_is_too_long_fails_alone(
    tmp_path, old_gpu, log, monkeypatch
):
    monkeypatch.setenv("VLLM_DOUBLE_TOKENS", "400")
    gemma = LocalCheckpoint.open(str(tiny.save_model(tmp_path / "gemma", "gemma2")))
    events = queue.SimpleQueue()
    with closing(VllmEngine(gemma, GPU, demand=Demand(reserved_bytes=4 * 10**9))) as engine:
        cancel = engine.submit(Request((1, 2), 398), events.put)
        events.get(timeout=120)
        with pytest.raises(EngineError, match="past vLLM's context of 400"):
            generate(engine, [Request((1, 2), 399)])
        cancel()
        assert len(generate(engine, [Request((1, 2), 5)])[0][0].token_ids) == 5
    told, aborted, _ = lines(log)
    assert (told["dtype"], told["gpu_memory_utilization"]) == ("float32", pytest.approx(0.65))
    assert aborted == {"aborted": ["0"]}


def test_what_cannot_work_is_refused_before_vllm_starts(tiny_model, old_gpu, log):
    checkpoint = LocalCheckpoint.open(tiny_model)
    with closing(VllmEngine(checkpoint, GPU)) as engine:
        assert engine.info.precision == "float16"
    with pytest.raises(InputError, match=r"encoder needs 15\.0 GB of this GPU's 16"):
        VllmEngine(checkpoint, GPU, demand=Demand(reserved_bytes=15 * 10**9))
    with pytest.raises(InputError, match="logprobs_mode"):
        VllmEngine(checkpoint, CPU, {"logprobs_mode": "processed_logprobs"})
    with pytest.raises(InputError, match="NAME=VALUE"):
        Runtime.checked({"engine_options": ["enforce_eager"]})
    with pytest.raises(InputError, match="are for vllm"):
        upturn.Corrector.for_model(tiny_model, engine_options={"enforce_eager": True})
    assert not log.exists()


def test_the_encoders_memory_follows_its_size_and_a_dry_run_names_it(upturn_command, config):
    encoder = Encoder(LocalCheckpoint.open(config["model"]), CPU)
    encoder.read((1,), [((2,), [1])])
    weights = sum(each.nbytes for each in encoder._model.parameters())
    first = Encoder(encoder.checkpoint, CPU, layers=1)
    assert first.memory_bytes(1) < encoder.memory_bytes(1) < encoder.memory_bytes(500)
    assert weights < encoder.memory_bytes(1) < 2 * weights
    flags = ["--model", config["model"], "--data", config["data"], "--train-examples", 8]
    _, _, errors = upturn_command("train", *flags, "--encoder-layers", 1, "--dry-run")
    assert "1 of its 2 layers" in errors and "GB beside the engine" in errors
