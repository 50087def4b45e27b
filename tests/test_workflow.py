import json
import logging
import re

import pytest
from support import tiny
from support.scripted import ScriptedEngine, no_cut_rescues, one_cut_rescues, sums

import upturn
from upturn.core.config import Config
from upturn.core.errors import EngineError, InputError, RunFailed
from upturn.lab.report.rebuild import rebuild
from upturn.lab.runs.plan import make_plan
from upturn.paper.encoder import Encoder
from upturn.paper.reader import relative_of


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def run(config, engine=None, **changes):
    return upturn.run({**config, **changes}, engine=engine or ScriptedEngine())


def test_training_finds_the_one_cut_that_rescues(config):
    result = run(config, train_examples=16, eval_examples=12, steps=8, gate_epochs=60)
    corrected = [r for r in lines(config["output"] / "records.jsonl") if r["corrected"]]
    assert len(corrected) >= 8
    assert all(record["rounds"][0]["kept_text"].endswith("Look!\n\n") for record in corrected)
    assert result["strategies"]["upturn"]["delta"]["low"] > 0
    assert result == json.loads((config["output"] / "result.json").read_text())
    report = (config["output"] / "report.md").read_text()
    assert "On 12 validation questions, upturn against base: better" in report


def test_the_result_has_its_public_fields_and_the_sets_are_disjoint(config):
    result = run(config)
    assert (result["format_version"], result["split"], result["primary"]) == (
        1,
        "validation",
        "upturn",
    )
    assert set(result["strategies"]) == {"base", "upturn"}
    for figures in result["strategies"].values():
        assert (figures["questions"], figures["allowance_tokens"]) == (4, 4 * 4 * 120)
        assert 0 <= figures["accuracy"] <= figures["pass_rate"] <= 1
        assert figures["delta"]["low"] <= figures["delta"]["mean"] <= figures["delta"]["high"]
        assert {"vote_accuracy", "generated_tokens", "corrections"} <= set(figures)
    assert re.fullmatch(
        "[0-9a-f]{64}", result["provenance"]["reasoner"]["files_sha256"]["model.safetensors"]
    )
    questions = lines(config["output"] / "questions.jsonl")
    assert len({question["text"] for question in questions}) == len(questions) == 8 + 4 + 4
    assert len(lines(config["output"] / "records.jsonl")) == 4 * (4 + 2)


def always(text):
    return lambda prompt, rng: text


@pytest.mark.parametrize(
    ("script", "status"),
    [
        (no_cut_rescues, "no_rescue_signal"),
        (always("One paragraph, and the answer is 1000."), "no_eligible_rollouts"),
        (always("No.\n\nNumber.\n\nHere."), "no_gate_data"),
        (always("A.\n\nB.\n\nThe answer is 1000."), "gate_single_class"),
    ],
)
def test_each_failure_is_named_keeps_its_audit_and_is_never_overwritten(config, script, status):
    folder = config["output"]
    with pytest.raises(RunFailed) as failure:
        run(config, ScriptedEngine(script))
    written = (folder / "failure.json").read_bytes()
    assert failure.value.status == json.loads(written)["status"] == status
    assert len(lines(folder / "rollouts.jsonl")) == 12 * 4
    assert not (folder / "result.json").exists() and not (folder / "heads").exists()

    with pytest.raises(RunFailed):
        run(config, ScriptedEngine(script))
    with pytest.raises(InputError, match=r"steps \(2 to 3\)"):
        run(config, steps=3)
    assert (folder / "failure.json").read_bytes() == written


def test_a_summary_lists_failed_seeds_and_keeps_the_evaluated_ones_in_its_mean(config):
    # With one rollout and two of its four cuts, a seed may well miss the cut that rescues.
    with pytest.raises(RunFailed, match="failed_seeds"):
        run(config, seeds=range(6), steps=1, batch_size=1, cuts=2)
    folder = config["output"]
    summary = json.loads((folder / "failure.json").read_text())
    each = {seed: rebuild(folder / f"seed-{seed}") for seed in range(6)}
    failed = [seed for seed in each if each[seed]["status"] == "no_rescue_signal"]
    assert 0 < len(failed) < 6
    assert summary["failed_seeds"] == failed
    mean = sum(one["strategies"]["upturn"]["accuracy"] for one in each.values()) / 6
    assert summary["strategies"]["upturn"]["accuracy"] == pytest.approx(mean)
    assert rebuild(folder) == summary


def test_a_second_run_generates_and_encodes_nothing(config, tmp_path, monkeypatch):
    first = run(config)
    monkeypatch.setattr(Encoder, "read", None)
    engine = ScriptedEngine()
    second = run(config, engine, output=tmp_path / "again")
    assert not engine.requests
    assert second["strategies"] == first["strategies"]
    assert second["provenance"]["work"]["new_tokens"] == 0


def test_another_seed_of_the_heads_reuses_every_rollout(config, tmp_path):
    run(config)
    engine = ScriptedEngine()
    run(config, engine, output=tmp_path / "again", seeds=[7])
    assert engine.requests
    assert all("Resolve this" in tiny.decode(request.prompt_ids) for request in engine.requests)


@pytest.mark.parametrize("fail_after", [2, 50, 100, 150])
def test_a_broken_run_goes_on_to_the_same_result(config, tmp_path, monkeypatch, fail_after):
    broken, resumed = ScriptedEngine(fail_after=fail_after), ScriptedEngine()
    with pytest.raises(EngineError):
        run(config, broken)
    run(config, resumed)
    assert not set(broken.generated[: fail_after // 2]) & set(resumed.generated)
    monkeypatch.setenv("UPTURN_CACHE", str(tmp_path / "another"))
    run(config, output=tmp_path / "unbroken")
    for name in ("rollouts.jsonl", "rescues.jsonl", "records.jsonl", "heads/heads.safetensors"):
        assert (config["output"] / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


@pytest.mark.parametrize(
    ("changes", "identity", "named"),
    [
        ({"temperature": 0.9}, "scripted", "temperature (0.7 to 0.9)"),
        ({"instruction": "Resolve this now."}, "scripted", "instruction"),
        ({}, "revised", "model_hash"),
    ],
)
def test_resuming_with_a_changed_setting_names_it_and_reuses_no_affected_sample(
    config, caplog, changes, identity, named
):
    with pytest.raises(EngineError):
        run(config, ScriptedEngine(fail_after=90))
    with caplog.at_level(logging.WARNING):
        run(config, engine := ScriptedEngine(identity=identity), **changes)
    assert named in caplog.text
    rollouts = [ids for ids, _ in engine.generated if "Resolve this" not in tiny.decode(ids)]
    assert len(rollouts) == (16 if "instruction" in changes else 16 + 48)


def test_gold_answers_of_the_evaluation_change_no_prompt_score_or_cut(
    config, tmp_path, monkeypatch
):
    def observe(name, data):
        monkeypatch.setenv("UPTURN_CACHE", str(tmp_path / f"cache-{name}"))
        run(config, engine := ScriptedEngine(), data=data, output=tmp_path / name, threshold=0.6)
        records = lines(tmp_path / name / "records.jsonl")
        labels = [(record.pop("correct"), record.pop("original_correct")) for record in records]
        return set(engine.generated), records, labels

    before = observe("before", config["data"])
    held = {
        q["text"] for q in lines(tmp_path / "before/questions.jsonl") if q["set"] == "evaluation"
    }
    rows = [{**row, "answer": "1000"} if row["question"] in held else row for row in sums(40)]
    after = observe("after", write_rows(tmp_path / "changed.jsonl", rows))
    assert before[:2] == after[:2]
    assert before[2] != after[2]
    assert any(record["corrected"] for record in before[1])


def test_eval_takes_its_recipe_from_the_heads_and_keeps_clear_of_their_questions(
    tiny_heads, tmp_path
):
    settings = {"heads": tiny_heads, "test_data": write_rows(tmp_path / "test.jsonl", sums(45))}
    result = upturn.evaluate({**settings, "output": tmp_path / "run"}, engine=ScriptedEngine())
    assert (result["split"], result["config"]["max_tokens"]) == ("test", 120)
    assert result["strategies"]["upturn"]["questions"] == 45 - 12 - 4


def test_a_dry_run_counts_what_is_needed_and_what_is_stored(config):
    def counts():
        engine = ScriptedEngine()
        found = make_plan("run", Config.checked(config)).dry_run(engine)
        assert not engine.requests
        return [(need.generations, need.allowance_tokens, need.stored) for need in found]

    assert counts() == [(48, 5760, 0), (128, 15360, 0), (16, 1920, 0), (8, 960, 0)]
    assert not config["output"].exists()
    corrections = run(config)["strategies"]["upturn"]["corrections"]
    rollouts, rescues, evaluation, corrected = (stored for _, _, stored in counts())
    assert (rollouts, evaluation) == (48, 16)
    assert 0 < rescues <= 128 and corrections <= corrected <= 8


def test_the_paper_preset_is_the_papers_and_reads_only_boxes(config):
    paper = Config(preset="paper")
    assert (paper.group, paper.cuts, paper.suffixes, paper.steps, paper.max_tokens) == (
        8,
        8,
        8,
        30,
        8192,
    )
    assert (paper.threshold, relative_of(paper.model)) == (0.4, "Qwen/Qwen3-0.6B")
    with pytest.raises(RunFailed, match="no_gate_data"):
        run(config, preset="paper")

    def boxed(prompt, rng):
        return re.sub(r"is (\d+)", r"is \\boxed{\1}", one_cut_rescues(prompt, rng))

    engine = ScriptedEngine(boxed, identity="boxed")
    assert run(config, engine, preset="paper", output=config["output"].with_name("boxed"))[
        "strategies"
    ]


def test_a_files_name_does_not_become_markup_in_the_report(config, tmp_path):
    run(config, data=write_rows(tmp_path / "<script>|x.jsonl", sums(40)))
    assert "\\<script\\>\\|x" in (config["output"] / "report.md").read_text()


def test_a_custom_verifier_trains_beyond_mathematics(config, tmp_path):
    def poet(prompt, rng):
        if "Resolve this" in prompt:
            return "A rose." if "Look!\n\n<|im_end|>" in prompt else "A weed."
        return f"Read.\n\nLook!\n\nA {rng.choice(['rose', 'weed'])}."

    data = write_rows(
        tmp_path / "poems.jsonl", [{"question": f"Poem {n}", "answer": "ros+e"} for n in range(20)]
    )
    result = upturn.run(
        {**config, "data": data, "extractor": "whole", "steps": 6, "threshold": 1},
        engine=ScriptedEngine(poet),
        verifier=lambda answer, gold: re.search(gold, answer),
    )
    assert (
        result["strategies"]["upturn"]["accuracy"] == 1 > result["strategies"]["base"]["accuracy"]
    )


def test_a_run_gives_way_to_another_only_when_told_to(config):
    run(config)
    (notes := config["output"] / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"threshold .* --overwrite"):
        run(config, threshold=0.9)
    (config["output"] / "result.json").unlink()  # as if it was killed after training
    with pytest.raises(InputError, match="holds heads with other settings"):
        run(config, threshold=0.9)
    assert run(config, threshold=0.9, overwrite=True)["config"]["threshold"] == 0.9

    own = {"data": config["data"], "heads": config["output"], "output": config["output"]}
    upturn.evaluate({**own, "eval_examples": 1, "overwrite": True}, engine=ScriptedEngine())
    assert (config["output"] / "heads/heads.json").is_file() and notes.read_text() == "mine"
    assert not (config["output"] / "rollouts.jsonl").exists()


def test_publishing_goes_on_for_the_same_run_and_refuses_another(upturn_command, config, tmp_path):
    first, second, public = config["output"], tmp_path / "second", tmp_path / "public"
    run(config)
    run(config, output=second, threshold=0.9)
    assert [upturn_command("report", first, "--publish", public)[0] for _ in "12"] == [0, 0]
    status, _, errors = upturn_command("report", second, "--publish", public)
    assert status == 2 and "threshold (0.4 to 0.9)" in errors
    assert upturn_command("report", second, "--publish", public, "--overwrite")[0] == 0
    assert json.loads((public / "result.json").read_text())["config"]["threshold"] == 0.9
    assert upturn_command("report", first, "--publish", first, "--overwrite")[0] == 2
