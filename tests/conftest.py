import json
import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import processor, thinker, tiny
from support.scripted import sums

from upturn import cli

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0", VLLM_NO_USAGE_STATS="1", OPENVINO_TELEMETRY_OPTOUT="1"
)

processor.pretend()

SHARED = Path(os.environ.get("UPTURN_TEST_SHARED", Path(__file__).parents[2] / "shared"))


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """For fixtures that outlive a test. No test may touch the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UPTURN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UPTURN_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a user's code adds its folder, where a later test would find its own names."""
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture
def upturn_command(monkeypatch, capsys):
    """Runs the command in this process, and gives (status, stdout, stderr)."""
    log = logging.getLogger("upturn")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["upturn", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        pytest.skip(f"needs the public test data in {SHARED} (or UPTURN_TEST_SHARED)")
    return SHARED


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return str(tiny.save_model(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The checkpoint that the scripted `Thinker` stands in for."""
    folder = tmp_path_factory.mktemp("thinker")
    return tiny.save_model(folder, tokenizer=thinker.TOKENIZER, max_position_embeddings=8192)


@pytest.fixture
def config(tiny_model, tmp_path):
    """A small run on the scripted task."""
    data = tmp_path / "sums.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in sums(40)))
    return {
        "data": str(data),
        "model": tiny_model,
        "output": tmp_path / "run",
        "train_examples": 8,
        "eval_examples": 4,
        "steps": 2,
        "max_tokens": 120,
    }


@pytest.fixture(scope="session")
def tiny_heads(tiny_model, tmp_path_factory):
    from support.scripted import ScriptedEngine

    import upturn

    folder = tmp_path_factory.mktemp("heads")
    data = folder / "sums.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in sums(40)))
    options = {"train_examples": 12, "steps": 8, "max_tokens": 120, "gate_epochs": 60}
    upturn.train(
        {"data": data, "model": tiny_model, "output": folder, **options}, engine=ScriptedEngine()
    )
    return folder / "heads"
