"""Each fault ends in recovery or one clear message, and finished work is kept."""

import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import huggingface_hub
import pytest
import torch
from support import processor, tiny
from support.scripted import ScriptedEngine
from test_workflow import run

import upturn
from upturn.core.config import Runtime
from upturn.core.errors import EngineError, InputError, UpturnError
from upturn.core.files import JsonLines
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.local.transformers.engine import TransformersEngine
from upturn.engines.local.transformers.kv_batch import SPARE_TOKENS
from upturn.engines.protocol import Request
from upturn.engines.select import open_engine
from upturn.engines.store.archive import Archive
from upturn.engines.store.database import Store
from upturn.engines.store.samples import Samples
from upturn.engines.tokens.stream import Source
from upturn.lab.report.rebuild import rebuild

# A run can be killed just before any call of these.
HOOKS = {
    "a generation is stored": (Store, "add_generation"),
    "a feature is stored": (Store, "add_features"),
    "a head is updated": (torch.optim.AdamW, "step"),
    "a record is written": (JsonLines, "append"),
    "a file is put in place": (Path, "replace"),
}
OUTPUTS = ("rollouts.jsonl", "rescues.jsonl", "records.jsonl", "heads/heads.safetensors")


def run_until(config, cache, kill_point):
    """In a child process. Returns how often each hook was called, if it lives."""
    os.environ["UPTURN_CACHE"] = str(cache)
    processor.pretend()
    calls = Counter()

    def hook(name, original):
        def counted(*arguments, **options):
            calls[name] += 1
            if kill_point and kill_point[0] == name and calls[name] >= kill_point[1]:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **options)

        return counted

    for name, (owner, attribute) in HOOKS.items():
        setattr(owner, attribute, hook(name, getattr(owner, attribute)))
    run(config)
    return calls


def test_a_run_killed_at_20_seeded_points_resumes_to_the_same_result(config, tmp_path, monkeypatch):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["upturn.lab.runs.workflow", "transformers.models.llama.modeling_llama"]
    )
    config = {**config, "gate_epochs": 4, "threshold": 0.6}
    with context.Pool(1) as pool:
        totals = pool.apply(run_until, [config, tmp_path / "cache", None])
    expected = json.loads((config["output"] / "result.json").read_text())["strategies"]

    rng = random.Random(0)
    # For each hook, a point in each quarter of its calls. The last may be fewer in another run.
    points = [
        (name, 1 + int((totals[name] - 1) * (q + 0.9 * rng.random()) / 4))
        for name in HOOKS
        for q in range(4)
    ]
    assert len(points) == 20
    for index, point in enumerate(points):
        cache, killed = tmp_path / f"cache-{index}", {**config, "output": tmp_path / f"run-{index}"}
        child = context.Process(target=run_until, args=[killed, cache, point])
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL, point
        monkeypatch.setenv("UPTURN_CACHE", str(cache))
        assert run(killed)["strategies"] == expected, point
        for name in OUTPUTS:
            assert (killed["output"] / name).read_bytes() == (config["output"] / name).read_bytes()
        assert (killed["output"] / "report.md").is_file()


def test_a_full_disk_under_the_store(config, monkeypatch):
    start = Store.__init__

    def cramped(store):
        start(store)
        store._db.execute("PRAGMA max_page_count = 20")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "__init__", cramped)
        with pytest.raises(UpturnError, match=r"disk is full.*Free some space"):
            run(config)
    kept = Store().usage("generations")[0]
    assert kept > 0
    assert (
        run(config)["provenance"]["work"]["new_samples"]
        <= Store().usage("generations")[0] - kept + 8
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_run_folder(config):
    config["output"].mkdir()
    (config["output"] / "records.jsonl").symlink_to("/dev/full")
    with pytest.raises(upturn.UpturnError, match="No space left"):
        run(config)
    (config["output"] / "records.jsonl").unlink()
    run(config, engine := ScriptedEngine())
    assert len(engine.generated) <= 24  # at most the evaluation's


def test_two_runs_share_a_store_but_not_a_folder(config, tmp_path):
    context = multiprocessing.get_context("forkserver")
    configs = [{**config, "output": tmp_path / name} for name in "ab"]
    with context.Pool(2) as pool:
        pool.starmap(run_until, [(each, tmp_path / "shared", None) for each in configs])
    assert (tmp_path / "a/records.jsonl").read_text() == (tmp_path / "b/records.jsonl").read_text()

    def intruding(prompt, rng):
        with one_at_a_time:  # and only once, or a late intruder would open the next test's store
            if not refusals:
                with ThreadPoolExecutor(1) as pool:
                    refusals.append(pool.submit(run, config).exception())
        raise refusals[0]

    one_at_a_time, refusals = threading.Lock(), []
    with pytest.raises(InputError, match="Another run is writing"):
        run(config, ScriptedEngine(intruding))


def test_a_store_damaged_in_the_middle(config, tmp_path):
    run(config)
    path = tmp_path / "cache/store.sqlite"
    path.write_bytes(path.read_bytes()[:4096] + b"\xff" * (path.stat().st_size - 4096))
    with pytest.raises(UpturnError, match="move the file away"):
        run(config, output=tmp_path / "again")


def test_an_interrupted_download(tmp_path, monkeypatch):
    folder = tiny.save_model(tmp_path / "commit")
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    shards = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    checkpoint = LocalCheckpoint("owner/model", "commit", folder)

    def broken(*_, **__):
        raise RuntimeError("peer closed connection")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", broken)
    with pytest.raises(InputError, match=r"peer closed.*have arrived are kept"):
        assert checkpoint.fingerprint
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: folder)  # offline
    with pytest.raises(InputError, match="incomplete"):
        assert checkpoint.fingerprint


def test_offline_a_cached_commit_opens_and_a_missing_model_names_the_cause(tmp_path, monkeypatch):
    commit = "0" * 40
    folder = tiny.save_model(tmp_path / "hub/models--owner--model/snapshots" / commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert LocalCheckpoint.open(f"owner/model@{commit}").path == folder
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        LocalCheckpoint.open("owner/other")
    with pytest.raises(InputError, match="Repo id must"):
        LocalCheckpoint.open("no/such/folder")


def test_truncated_weights(config, tmp_path):
    weights = tiny.save_model(tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged"):
        upturn.run({**config, "model": weights.parent, "engine": "transformers"})


def test_running_out_of_memory_in_a_batch(tiny_model, monkeypatch):
    decode = TransformersEngine._decode

    def greedy_for_memory(engine):
        if len(engine._rows) > 4 and len(engine._rows[0].token_ids) > 8:
            torch.empty(2**60, dtype=torch.uint8)
        decode(engine)

    monkeypatch.setattr(TransformersEngine, "_decode", greedy_for_memory)
    short, long = Request((1, 2), 2, range(2)), Request((1, 2), 30, range(8))
    inner = open_engine(
        LocalCheckpoint.open(tiny_model), Runtime(engine="transformers", device="cpu")
    )
    source = Source(inner, Samples(inner.info, Store()))
    with closing(inner):
        with pytest.raises(EngineError, match=r"ran out of memory.*UPTURN_KV_CACHE_GB"):
            source.wholes([short, long])
        assert len(source.stored(short)) == 2
        # Room for four rows, in whichever precision this processor computes.
        row_values = (2 + 30 + SPARE_TOKENS) * LocalCheckpoint.open(
            tiny_model
        ).kv_values_per_token()
        row_bytes = row_values * getattr(torch, inner.info.precision).itemsize
        monkeypatch.setenv("UPTURN_KV_CACHE_GB", f"{4.5 * row_bytes / 1e9:.9f}")
        assert len(source.wholes([long])[0]) == 8


def test_a_models_own_code_runs_only_on_the_flag(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    folder, witness = tiny.save_model(tmp_path / "model"), tmp_path / "ran"
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig\nopen({str(witness)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
    )
    with pytest.raises(InputError, match="--trust-remote-code"):
        assert LocalCheckpoint.open(str(folder)).config
    assert not witness.exists()
    assert LocalCheckpoint.open(str(folder), trust_remote_code=True).context == 512
    assert witness.exists()


def test_with_no_store_a_cache_that_cannot_be_written_is_no_obstacle(
    tiny_model, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UPTURN_CACHE", str(tmp_path / "file/cache"))
    with upturn.Corrector.for_model(tiny_model, "single", store=False, max_tokens=3) as corrector:
        assert corrector.ask("Hello").usage.generated_tokens


def test_an_emptied_note_of_a_hash_is_made_again(tiny_model, tmp_path):
    before = LocalCheckpoint.open(tiny_model).fingerprint
    notes = list((tmp_path / "cache/hashes").iterdir())
    for note in notes:
        note.write_text("")
    assert notes and LocalCheckpoint.open(tiny_model).fingerprint == before


def test_a_hubs_whole_explanation_is_shown(monkeypatch):
    def gated(*_, **__):
        raise OSError("401 Client Error.\n\nAccess to this model is restricted. Please log in.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", gated)
    with pytest.raises(InputError, match=r"restricted\. Please log in"):
        LocalCheckpoint.open("some/model")


def test_newer_formats_are_refused_with_advice(tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "fixtures/b04aa08", tmp_path / "stored")
    for file in (stored / "run/result.json", stored / "archive.jsonl"):
        file.write_text(re.sub(r'version": ?1', 'version": 9', file.read_text()))
    with pytest.raises(InputError, match="Upgrade upturn"):
        rebuild(stored / "run")
    with pytest.raises(InputError, match="newer upturn"):
        Archive(stored / "archive.jsonl", Store())
