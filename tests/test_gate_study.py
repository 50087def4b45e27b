import csv
import gzip
import json
import random

import numpy as np
import pytest
import torch
from support import tiny

from upturn.answers.verify import Verifier
from upturn.core.config import Config
from upturn.lab.questions.columns import Columns
from upturn.lab.questions.responses import read_labelled
from upturn.paper.encoder import Encoder
from upturn.paper.gate_study import folds as folds_module
from upturn.paper.gate_study.figures import figures
from upturn.paper.gate_study.folds import Folds

RIGHT, WRONG = "7" * 20, "5" * 20  # long enough for a random encoder to tell apart


def rows_of(questions=18, models=("a", "b")):
    """Their lengths say nothing of whether they are right."""
    rng = random.Random(0)
    return [
        {
            "question": f"What is {number} + 1?",
            "response": "So"
            + " on" * rng.randrange(9)
            + f": \\boxed{{{RIGHT if right else WRONG}}}",
            "answer": RIGHT,
            "model": model,
        }
        for number in range(questions)
        for model in models
        for right in (True, False)
    ]


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def labelled(path, signals=()):
    return read_labelled(path, None, None, signals, Columns(), "final", Verifier())


@pytest.fixture
def gate(upturn_command, tiny_model, tmp_path):
    def call(file, *flags, output="gate"):
        arguments = "--output", tmp_path / output, "--encoder", tiny_model, "--folds", 2
        return upturn_command("gate", file, *arguments, *flags)

    return call


@pytest.fixture
def reads(monkeypatch):
    """Each (prompt, response) that the encoder has read."""
    seen, read = [], Encoder.read

    def noting(self, prompt_ids, responses):
        seen.extend((prompt_ids, ids) for ids, _ in responses)
        return read(self, prompt_ids, responses)

    monkeypatch.setattr(Encoder, "read", noting)
    return seen


def test_a_gate_from_each_reasoner_is_judged_on_all(gate, tmp_path):
    rows = [*rows_of(), {**rows_of()[0], "response": "I give up"}]
    status, output, _ = gate(saved(tmp_path / "rows.jsonl", rows))
    result = json.loads((tmp_path / "gate/result.json").read_text())
    pairs = {(each["trained_on"], each["tested_on"]): each for each in result["gates"]}
    assert status == 0 and pairs.keys() == {(x, y) for x in "ab" for y in "ab"}
    for each in pairs.values():
        assert each["wrong"] == 18 and each["auroc"]["low"] > 0.7
        assert each["auroc_added_to_free"]["mean"] > 0.2
    assert all(row["auroc"]["low"] < 0.5 < row["auroc"]["high"] for row in result["free"])
    assert result["responses"]["unanswered"] == 1
    assert output == (tmp_path / "gate/report.md").read_text()
    records = list(map(json.loads, (tmp_path / "gate/records.jsonl").read_text().splitlines()))
    assert [each["row"] for each in records] == list(range(1, len(rows) + 1))
    assert records[-1]["scores"] == {"a": 0, "b": 0}
    assert not any("What is" in file.read_text() for file in (tmp_path / "gate").iterdir())


def test_a_stopped_run_goes_on_here_or_from_its_archive(gate, reads, tmp_path, monkeypatch):
    file, archive = saved(tmp_path / "rows.jsonl", rows_of(models="a")), tmp_path / "features.jsonl"
    read = Encoder.read

    def until_ten(*arguments):
        if len(reads) == 10:
            raise KeyboardInterrupt
        return read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "read", until_ten)
        assert gate(file, "--archive", archive)[0] != 0
    archive.write_bytes(archive.read_bytes() + b'{"key": "torn')
    status, whole, _ = gate(file, "--archive", archive)
    assert status == 0 and len(reads) == len(set(reads)) == 36
    monkeypatch.setenv("UPTURN_CACHE", str(tmp_path / "elsewhere"))
    assert gate(file, "--archive", archive, output="again")[1] == whole and len(reads) == 36
    status, _, errors = gate(file, "--threshold", 0.5)
    assert status == 2 and "threshold (0.4 to 0.5)" in errors
    status, _, errors = gate(file, "--archive", file)
    assert status == 2 and "as an archive of features" in errors


def test_the_encoder_reads_to_the_answer_and_never_the_gold(gate, reads, tmp_path):
    rows = [
        {**row, "response": "long " * 99 + row["response"] + " Done.", "answer": "8642"}
        | {"correct": RIGHT in row["response"]}
        for row in rows_of(models="a")
    ]
    status, _, errors = gate(saved(tmp_path / "rows.jsonl", rows), "--context", 80)
    assert status == 0 and "36 responses are longer than 80 tokens" in errors
    for prompt_ids, ids in reads:
        text = tiny.decode(prompt_ids + ids)
        assert len(prompt_ids + ids) == 80 and "What is" in text and "8642" not in text
        assert text.endswith((RIGHT + "}", WRONG + "}"))


def test_no_gate_scores_a_question_that_it_was_trained_or_calibrated_on(tmp_path, monkeypatch):
    responses, used = labelled(saved(tmp_path / "rows.jsonl", rows_of(23))), []

    def noting(heads, train, calibration, *_):
        trained, calibrated = ({e.question.id for e in each} for each in (train, calibration))
        assert trained and calibrated and trained.isdisjoint(calibrated)
        number = len(used)
        heads.gate_score = lambda _: number
        used.append(trained | calibrated)

    monkeypatch.setattr(folds_module, "train_gate", noting)
    scorers = Folds(responses, 4).gate_scores("a", torch.zeros(len(responses), 4), Config())
    assert set(scorers) == {0, 1, 2, 3}
    assert not any(r.question.id in used[int(n)] for r, n in zip(responses, scorers, strict=True))


def test_weights_reach_the_training_and_the_figures(tmp_path):
    rows = [
        {**row, "weight": 9 if RIGHT in row["response"] else 1, "hunch": number % 3 or None}
        for number, row in enumerate(rows_of(60, "a"))
    ]
    responses = labelled(saved(tmp_path / "rows.jsonl", rows), ["hunch"])
    folds, blank = Folds(responses, 2), torch.arange(8.0).repeat(len(rows), 1)
    scores = folds.gate_scores("a", blank, Config(gate_epochs=60, learning_rate=0.01))
    assert scores == pytest.approx(0.9, abs=0.02)  # with nothing to go by, the share that is right

    scores = np.where(np.arange(len(rows)) < 30, 0.1, 0.9)
    found = figures(responses, folds, {"a": scores}, 0.4)
    [own] = found["gates"]
    assert (own["caught"]["mean"], own["wrongly_cut"]["mean"]) == (0.25, 0.25)
    assert own["calibration_error"] == pytest.approx(0.25 * 0.8)
    gap = own["calibration_error_interval"]
    assert gap["low"] < gap["mean"] == pytest.approx(0.25 * 0.8) and gap["mean"] < gap["high"]
    assert [row["signal"] for row in found["free"]] == ["length", "hunch", "all free signals"]


def test_labels_gold_answers_spreadsheets_and_gzip_give_the_same_rows(tmp_path):
    rows = rows_of(3)
    with (tmp_path / "labels.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(["Question", "Response", "Label", "Model", "Weight"])
        for row in rows:
            label = "TRUE" if RIGHT in row["response"] else "FALSE"
            writer.writerow([row["question"], row["response"], label, row["model"], "1,0"])
    plain = saved(tmp_path / "gold.jsonl", rows)
    (tmp_path / "gold.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    mixed = [{**rows[0], "answer": "8", "correct": True}, *rows[1:]]
    files = plain, tmp_path / "labels.csv", tmp_path / "gold.jsonl.gz"
    first, *others = (
        [(r.question, r.text, r.correct, r.reasoner, r.weight) for r in labelled(each)]
        for each in (*files, saved(tmp_path / "mixed.jsonl", mixed))
    )
    assert [each[2] for each in first] == [True, False] * 6
    assert all(other == first for other in others)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": ""}, "line 3: it has neither a label nor a gold answer"),
        ({"label": "B"}, "line 3: the label 'b' is not true"),
        ({"weight": 0}, "line 3: the weight must be above 0"),
        ({"weight": "nan"}, "line 3: the weight 'nan' is not a number"),
        ({"model": None}, "line 3: it names no model"),
        ({"response": ["a"]}, "line 3: expected text"),
        ({"question": "why " * 200}, "line 3: its question of"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_read(gate, reads, tmp_path, change, cause):
    rows = rows_of()
    rows[2] |= change
    status, _, errors = gate(saved(tmp_path / "rows.jsonl", rows))
    assert status == 2 and cause in errors and not reads


def test_a_reasoner_that_is_never_wrong_is_only_tested(gate, reads, upturn_command, tmp_path):
    rows = [row for row in rows_of() if row["model"] == "a" or RIGHT in row["response"]]
    status, _, errors = gate(saved(tmp_path / "b.jsonl", [r for r in rows if r["model"] == "b"]))
    assert status == 2 and "0 of those are wrong" in errors and not reads
    status, output, errors = gate(saved(tmp_path / "rows.jsonl", rows), "--json")
    _, other = map(json.loads, output.splitlines())
    assert status == 0 and "answers to train on: b" in errors
    assert (other["auroc"], other["caught"]) == (None, None) and other["wrongly_cut"]
    status, _, errors = upturn_command("report", tmp_path / "gate")
    assert status == 2 and "report.md" in errors
