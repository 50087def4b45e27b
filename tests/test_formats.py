"""What each version of a format wrote must open in every later release. Never edit the fixtures."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from test_store import INFO, REQUEST

from upturn.core.errors import InputError
from upturn.engines.store.archive import Archive
from upturn.engines.store.database import Store, generation_keys
from upturn.engines.store.samples import Samples
from upturn.lab.report.rebuild import rebuild
from upturn.paper.saved import SavedHeads


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fixtures/v1", tmp_path / "v1")


@pytest.mark.parametrize("name", ["heads", "heads-upturn_best"])
def test_heads(stored, name):
    saved = SavedHeads.load(stored / "run" / name)
    feature = torch.linspace(-1, 1, saved.card.width)
    score = saved.heads.gate_score(
        {"answer": feature, "middle_mean": feature, "logprob": feature[:1]}
    )
    assert score == pytest.approx(json.loads((stored / "scores.json").read_text())[name], rel=1e-3)


def test_a_run_folder(stored):
    written = json.loads((stored / "run/result.json").read_text())["strategies"]
    rebuilt = rebuild(stored / "run")["strategies"]
    for name, figures in written.items():
        for key in ("accuracy", "generated_tokens", "corrections", "delta"):
            assert rebuilt[name][key] == pytest.approx(figures[key])
    assert "Add " in (stored / "run/report.html").read_text()


def test_the_store_and_the_archive(stored):
    key, fresh = generation_keys(INFO, REQUEST)[0], Store()
    Archive(stored / "generations.jsonl", fresh)
    for store in (Store(stored / "store.sqlite"), fresh):
        whole = store.generation(key, 0)
        assert (whole.token_ids, whole.logprobs, whole.finish_reason) == (
            (5, 70000),
            (-0.5, -2),
            "length",
        )
    assert Store(stored / "store.sqlite").features("key", 2).tolist() == [[1, 2], [3, 4]]


@pytest.fixture
def of_0_2(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fixtures/0.2", tmp_path / "0.2")


def test_heads_of_version_2(of_0_2):
    saved = SavedHeads.load(of_0_2 / "heads")
    recipe = saved.card.recipe
    assert (recipe.encoder_layers, recipe.encoder_int8, recipe.thinking) == (1, True, False)
    score = saved.heads.gate_score({"answer": torch.linspace(-1, 1, saved.card.width)})
    assert score == pytest.approx(0.3966, rel=1e-3)


def test_a_run_of_strategies(of_0_2):
    written = json.loads((of_0_2 / "run/result.json").read_text())["strategies"]
    rebuilt = rebuild(of_0_2 / "run")["strategies"]
    for key in ("accuracy", "tokens_per_answer", "probe_tokens"):
        assert rebuilt["auto"][key] == pytest.approx(written["auto"][key])


def test_a_stopped_trace_and_a_sample_under_another_budget(of_0_2):
    Archive(of_0_2 / "generations.jsonl", fresh := Store())
    for store in (Store(of_0_2 / "store.sqlite"), fresh):
        known = Samples(INFO, store).known(replace(REQUEST, max_tokens=99))
        assert [(each.token_ids, each.finish_reason) for each in known] == [
            ((5, 6), None),
            ((7, 8, 9), "stop"),
        ]


def test_newer_versions_are_refused_with_advice(stored):
    for name in ("run/result.json", "generations.jsonl"):
        text = (stored / name).read_text()
        (stored / name).write_text(
            text.replace('version": 1', 'version": 9').replace('version":1', 'version":9')
        )
    with pytest.raises(InputError, match="Upgrade upturn"):
        rebuild(stored / "run")
    with pytest.raises(InputError, match="newer upturn"):
        Archive(stored / "generations.jsonl", Store())
