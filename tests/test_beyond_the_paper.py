"""Controls, the action policy, better gates and the archive, on scripted tasks."""

import json
import random
import re
import shutil

import pytest
import torch
from paper_table import paper_table
from release.engines import OwnEngine
from support import tiny
from support.scripted import ScriptedEngine, one_cut_rescues, sums
from test_corrector import TURN, answer
from test_workflow import lines, run, write_rows

import upturn
from upturn.core.config import CONTROLS
from upturn.core.errors import InputError
from upturn.core.hashing import digest
from upturn.lab.report.publishing import publish
from upturn.lab.report.rebuild import rebuild
from upturn.paper.logistic import Logistic

BETTER = {"gate": "linear", "gate_features": ["answer", "middle_mean"], "policy": "actions"}


def short_or_overlong(prompt, rng):
    """A short wrong answer is mended only by starting again; an overlong one, best by a cut."""
    right = int(re.search(r"Add (\d+)", prompt)[1]) + 7
    if prompt.endswith("The answer is:"):
        return " 1000.\nBut wait, there is much more to say"
    if "Resolve this" in prompt:
        return f"The answer is {right if 'Hmm' in prompt else 1000}."
    return rng.choice(
        [
            f"Add.\n\nSum.\n\nIt is {right}.",
            "Add.\n\nSum.\n\nIt is 1000.",
            "Hmm.\n\nWell.\n\n" + "so " * 60,
        ]
    )


def test_the_action_policy_restarts_short_wrong_answers_cuts_overlong_ones_and_keeps_right_ones(
    config,
):
    settings = {"train_examples": 24, "eval_examples": 10, "evaluation_group": 3, "threshold": 1}
    run(config, ScriptedEngine(short_or_overlong), **BETTER, **settings)
    taken = {
        (record["original_finish_reason"], record["original_correct"], record["action"])
        for record in lines(config["output"] / "records.jsonl")
        if record["strategy"] == "upturn"
    }
    assert taken == {("stop", False, "restart"), ("length", False, "turn"), ("stop", True, None)}


def test_greedy_decoding_never_starts_again(config):
    upturn.train({**config, **BETTER, "keep_better": True}, engine=ScriptedEngine())
    sampled, _ = answer(config["output"], "It is 1.")
    assert [tried.action for tried in sampled.rounds] == ["restart"]
    greedy, engine = answer(config["output"], "It is 1.", temperature=0)
    assert (greedy.rounds, greedy.answer, len(engine.requests)) == ([], "1", 1)
    greedy, _ = answer(config["output"], "A.\n\nIt is 1.", temperature=0, seed=1, store=False)
    assert [tried.action for tried in greedy.rounds] == ["turn"]


def test_further_seeds_of_the_action_policy_generate_nothing(config, tmp_path):
    upturn.train({**config, **BETTER}, engine=ScriptedEngine())
    engine = ScriptedEngine()
    upturn.train({**config, **BETTER, "seeds": [1, 2], "output": tmp_path / "more"}, engine=engine)
    assert not engine.requests


def test_a_price_on_tokens_makes_the_policy_keep(config):
    result = run(config, **BETTER, threshold=1, token_price=1000)
    assert result["strategies"]["upturn"]["corrections"] == 0


def test_variants_train_side_by_side_and_eval_finds_their_heads(config, tmp_path):
    best = {**BETTER, "keep_better": True, "rounds": 3, "fit_threshold": True}
    config = {
        **config,
        "variants": {"upturn_best": best},
        "primary": "upturn_best",
        "eval_examples": 16,
    }
    trained = run(config)
    assert trained["strategies"]["upturn_best"]["delta"]["low"] > 0
    card = json.loads((config["output"] / "heads-upturn_best/heads.json").read_text())
    curve = trained["training"]["upturn_best"]["thresholds"]
    best_accuracy = max(point["accuracy"] for point in curve)
    lowest = min(point["threshold"] for point in curve if point["accuracy"] == best_accuracy)
    assert card["recipe"]["threshold"] == lowest

    engine = ScriptedEngine()
    again = {**config, "heads": config["output"], "output": tmp_path / "again"}
    assert upturn.evaluate(again, engine=engine)["strategies"] == trained["strategies"]
    assert not engine.requests


def test_a_worse_correction_is_rejected_and_another_cut_is_tried(tiny_heads):
    response, _ = answer(tiny_heads, "A.\n\nB.\n\nIt is 1.", "No idea.", keep_better=True, rounds=5)
    assert (response.corrected, response.reason, response.answer) == (
        False,
        "correction_rejected",
        "1",
    )
    assert sorted((tried.cut, tried.accepted) for tried in response.rounds) == [
        (2, False),
        (4, False),
    ]
    assert response.usage.dropped_tokens == 2 * (len("No idea.") + 1)


def test_line_cuts_and_an_even_subsample(tiny_heads):
    first = "a\n" * 9 + "It is 1."
    assert answer(tiny_heads, first)[0].reason == "no_paragraph_break"
    response, _ = answer(tiny_heads, first, cut_unit="line", max_cuts=3)
    assert [option["cut"] for option in response.options] == [2, 10, 18]


def test_each_control_sends_what_its_name_says(tiny_heads, config):
    settings = {key: config[key] for key in ("data", "output")}
    settings |= {
        "heads": tiny_heads,
        "controls": ["all"],
        "control_examples": 6,
        "eval_examples": 8,
    }
    engine = ScriptedEngine(short_or_overlong)
    result = upturn.evaluate({**settings, "threshold": 1}, engine=engine)
    strategies = result["strategies"]
    # The scripted engine gives no log-probabilities to choose by.
    assert set(strategies) == {"base", "upturn", *CONTROLS} - {"best_by_logprob"}
    assert [strategies[name]["questions"] for name in ("greedy", "restart", "wait")] == [8, 8, 6]
    assert any(request.sampling.temperature == 0 for request in engine.requests)
    assert strategies["forced"]["encoder_tokens"] == strategies["majority"]["encoder_tokens"] == 0
    assert strategies["oracle_gate"]["ceiling"] and not strategies["oracle_gate"]["broken"]

    records = {
        (r["strategy"], r["question"], r["sample"]): r
        for r in lines(config["output"] / "records.jsonl")
    }
    checked = set()
    for (name, question, sample), record in records.items():
        if name == "instructed":
            assert "concisely.<|im_end|>" in tiny.decode(record["prompt_ids"])
        if not record["corrected"]:
            continue
        checked.add((name, record["original_finish_reason"]))
        assert record["original_ids"] == records["base", question, sample]["original_ids"]
        learned_cut = records["upturn", question, sample]["cut"]
        whole = len(record["original_ids"]) - (record["original_finish_reason"] == "stop")
        expected = {
            "restart": (0, ""),
            "inline": (learned_cut, "Resolve this concisely.\n\n"),
            "continue": (learned_cut, ""),
            "turn_after": (whole, TURN),
            "wait": (whole, "\n\nWait,"),
            "forced": (120 - 16, "\n\nThe answer is:"),
            "upturn": (max(record["options"], key=lambda each: each["value"])["cut"], TURN),
            "oracle_gate": (learned_cut, TURN),
        }.get(name)
        if name == "random_cut":
            cuts = [option["cut"] for option in records["upturn", question, sample]["options"]]
            rng = random.Random(digest(record["original_ids"], sample))
            expected = rng.choice(cuts), TURN
        assert (record["cut"], tiny.decode(record["turn_ids"])) == expected
        if name == "restart":
            assert record["suffix_ids"] == records["base", question, sample + 2]["original_ids"]
        if name == "forced":
            assert record["answer"] == "1000"
    assert ("forced", "length") in checked and ("forced", "stop") not in checked
    assert len({name for name, _ in checked}) == 9


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"controls": ["luck"]}, "unknown luck"),
        ({"primary": "upturn_best"}, "not upturn or a variant"),
        ({"variants": {"mine": {}}}, "upturn_"),
        ({"variants": {"upturn_hot": {"temperature": 2}}}, "cannot set temperature"),
    ],
)
def test_an_unfair_or_unknown_comparison_is_refused(config, changes, message):
    with pytest.raises(InputError, match=message):
        run(config, **changes)


def test_the_pairwise_loss_favours_what_differs_within_a_question():
    generator = torch.Generator().manual_seed(0)
    ease = torch.randn(100, generator=generator).repeat_interleave(4)
    luck = torch.randn(400, generator=generator)
    correct = (2 * ease + luck + torch.randn(400, generator=generator) > 0).float()

    def share_of_luck(weight):
        probe = Logistic([1, 1])
        probe.fit(torch.stack([ease, luck], 1), correct, torch.arange(400) // 4, generator, weight)
        return float(probe.linear.weight[0, 1].detach() / probe.linear.weight.detach().sum())

    assert share_of_luck(5) > share_of_luck(0) > 0


def test_another_machine_goes_on_from_the_archive(config, tmp_path, monkeypatch):
    archive = tmp_path / "study/generations.jsonl"
    first = run(config, archive=archive)
    archive.write_bytes(archive.read_bytes()[:-9])  # as if killed while writing
    monkeypatch.setenv("UPTURN_CACHE", str(tmp_path / "elsewhere"))
    second = run(config, engine := ScriptedEngine(), archive=archive, output=tmp_path / "there")
    assert len(engine.generated) == 1
    assert second["strategies"] == first["strategies"]
    # Nothing but the model's own tokens, and hashes.
    for row in lines(archive)[1:]:
        assert set(row) == {"key", "any_budget", "finish_reason", "token_ids", "logprobs"}
        assert re.fullmatch("[0-9a-f]{64}", row["key"] + row["any_budget"])
        assert "and 7" not in tiny.decode(row["token_ids"])
    with pytest.raises(InputError, match="archive"):
        run(config, archive=config["data"])


def test_a_published_run_has_no_question_text_and_rebuilds_the_same_tables(config, tmp_path):
    result = run(config, seeds=[1, 2], controls=["majority", "restart"])
    publish(config["output"], tmp_path / "published")
    shutil.rmtree(config["output"])
    rebuilt, with_paths = rebuild(tmp_path / "published"), ("config", "provenance")
    assert {**rebuilt, **{part: result[part] for part in with_paths}} == result
    for path in (tmp_path / "published").rglob("*.*"):
        assert "and 7" not in path.read_text() and "prompt_ids" not in path.read_text()


def test_the_papers_table_on_a_tiny_model(config, tmp_path):
    def boxed(prompt, rng):
        return re.sub(r"is (\d+)", r"is \\boxed{\1}", one_cut_rescues(prompt, rng))

    choice = [
        {"question": f"Add {n} and 7.", "choices": ["1", "2"], "answer": "B"} for n in (90, 91)
    ]
    write_rows(maths := tmp_path / "maths.jsonl", sums(50)[47:])
    write_rows(science := tmp_path / "science.jsonl", choice)
    small = {key: config[key] for key in ("model", "train_examples", "steps", "max_tokens")}
    small["evaluation_group"] = 1
    text = paper_table(
        config["data"], [maths, science], tmp_path, small, lambda: ScriptedEngine(boxed)
    )
    assert "| maths | science |" in text
    assert re.search(r"\| oracle_gate \| \d+\.\d%, \+\d", text)


def test_a_price_can_stop_a_policy_that_keeps_the_better_answer(config):
    result = run(config, **BETTER, threshold=1, token_price=1000, keep_better=True)
    figures = result["strategies"]["upturn"]
    assert figures["generated_tokens"] == sum(
        len(record["original_ids"])
        for record in lines(config["output"] / "records.jsonl")
        if record["strategy"] == "upturn"
    )


def test_the_action_head_does_not_depend_on_what_else_is_stored(config, tmp_path):
    def weights(name, **changes):
        settings = {**config, **BETTER, "rescue_rollouts": 4, "output": tmp_path / name, **changes}
        upturn.train(settings, engine=ScriptedEngine())
        return (tmp_path / name / "heads/heads.safetensors").read_bytes()

    before = weights("before")
    assert weights("fuller", suffixes=4, rescue_rollouts=16) != before
    assert weights("after") == before


def test_starting_again_blindly_gains_nothing_over_all_orders(tiny_heads, config):
    settings = {key: config[key] for key in ("data", "output", "eval_examples")}
    settings |= {"heads": tiny_heads, "controls": ["restart"], "threshold": 1}
    restart = upturn.evaluate(settings, engine=ScriptedEngine())["strategies"]["restart"]
    assert restart["fixed"] + restart["broken"] > 0
    for record in lines(config["output"] / "records.jsonl"):
        assert record["change_over_orders"] == (0 if record["strategy"] == "restart" else None)


def test_a_control_keeps_the_rounds_and_the_rejection_of_what_it_alters(tiny_heads, config):
    settings = {key: config[key] for key in ("data", "output", "eval_examples")}
    settings |= {"heads": tiny_heads, "controls": ["random_cut", "continue"], "threshold": 1}
    first = "A.\n\nThe answer is 5.\n\nB."
    engine = ScriptedEngine(lambda prompt, _: "Hm." if "A." in prompt else first)
    upturn.evaluate({**settings, "rounds": 2, "keep_better": True}, engine=engine)
    for record in lines(config["output"] / "records.jsonl"):
        # No ending has an answer of its own, whatever was kept before it.
        tried = [(each["answer"], each["accepted"]) for each in record["rounds"]]
        assert tried == [(None, False)] * 2 * (record["strategy"] != "base")


def test_a_draft_that_is_judged_again_keeps_its_log_probability(config):
    upturn.train({**config, "gate": "linear"}, engine=OwnEngine())
    settings = {"engine": OwnEngine(), "store": False, "threshold": 0}
    with upturn.Corrector.from_pretrained(config["output"], **settings) as corrector:
        asked = corrector.ask("Add 100 and 7.")
        again = corrector.correct("Add 100 and 7.", asked.original_ids)
        assert (again.gate_score, again.lacks) == (asked.gate_score, [])
        assert corrector.correct("Add 100 and 7.", "It is 3.").lacks == ["logprobs"]
