"""`calibrate` and `table`, on a scripted thinking model behind a server."""

import json
from pathlib import Path

import pytest
from support.scripted import sums
from support.servers import Double
from support.thinker import Thinker
from test_workflow import lines, write_rows

import upturn
from upturn import Corrector, EngineError
from upturn.core.config import STRATEGIES, THINKING_REASONER, Config
from upturn.corrector.calibration import SavedCalibration, calibration_for
from upturn.lab.replay.calibrate import calibrate
from upturn.lab.replay.episode import RecordedEpisode
from upturn.lab.replay.table import read_tables
from upturn.strategies.choose import Choice
from upturn.strategies.thresholds import Calibration

TRAITS = {"steps": 16, "sure_after": 3, "wrong": 0.2, "wrong_at_once": 0.9}


@pytest.fixture
def served(model, tmp_path, monkeypatch):
    """Flags for a model, and its engine."""
    monkeypatch.chdir(tmp_path)
    with Double("vllm", engine := Thinker(**TRAITS)) as server:
        server.context = 8192
        yield ["--model", model, "--engine", server.url], engine


def test_calibrate_says_its_cost_finds_a_threshold_and_its_output_works_as_heads(
    upturn_command, served
):
    flags, engine = served
    engine.wrong = 0
    write_rows(Path("sums.jsonl"), sums(20))
    command = ["calibrate", "sums.jsonl", *flags, "--output", "mine", "--max-tokens", 3000]
    status, output, _ = upturn_command(*command, "--dry-run")
    assert (status, engine.requests) == (0, []) and "100 of them are not stored" in output

    status, output, errors = upturn_command(*command, "--json")
    assert status == 0 and errors.index("at most 300,000 tokens") < errors.index("Sampling")
    assert "On all 100 traces, at a tolerance of 0.02, the threshold is 1," in errors
    figures = {row["setting"]: row for row in map(json.loads, output.splitlines())}
    default, never = figures["tolerance=0.02"], figures["tolerance=0"]
    assert default["changed"] == 0 < default["changed_interval"]["high"]
    assert default["tokens_saved_interval"]["low"] > 0.2 > never["tokens_saved"] == 0

    with Corrector.from_pretrained("mine", engine=Thinker()) as corrector:
        assert corrector.strategy.one_trace.threshold == 1
    _, output, _ = upturn_command("ask", "What is 35 + 7?", *flags[2:], "--heads", "mine", "--json")
    response = json.loads(output)
    assert (response["strategy"], response["reason"], response["answer"]) == ("auto", "sure", "42")

    write_rows(Path("more.jsonl"), sums(22))
    more = ["--heads", "mine", "--test-data", "more.jsonl", "--output", "run"]
    _, _, errors = upturn_command("eval", *flags[2:], *more)
    result = json.loads(Path("run/result.json").read_text())
    assert "Left out 20" in errors and result["strategies"]["auto"]["questions"] == 2
    assert upturn_command("replay", "mine/traces.jsonl", "--heads", "mine")[0] == 0
    status, _, errors = upturn_command("ask", "1 + 1?", "--heads", "mine", "--strategy", "correct")
    assert status == 2 and "needs heads" in errors

    before = Path("mine/heads.json").read_bytes()
    status, _, errors = upturn_command(*command, "--seed", 1)
    assert status == 2 and "seed (0 to 1)" in errors
    assert Path("mine/heads.json").read_bytes() == before


def test_it_needs_no_gold_resumes_after_a_failure_and_will_not_stop_a_model_that_misleads(
    model, served
):
    write_rows(Path("bare.jsonl"), [{"question": row["question"]} for row in sums(20)])

    def run(engine):
        return calibrate(
            Config(data="bare.jsonl", model=model, samples=2, output="mine"), engine=engine
        )

    with pytest.raises(EngineError):
        run(Thinker(**TRAITS, fail_after=100))
    resumed = run(second := Thinker(**TRAITS))
    assert resumed.training["held_out"][0]["measure"] == "agreement"
    assert run(third := Thinker(**TRAITS)) == resumed and not third.requests
    assert 0 < len(second.requests) <= 40 * 3 - 40
    # A fifth of its traces end on another answer than their sure probes give.
    default = resumed.training["held_out"][3]
    assert (default["setting"], default["changed"]) == ("tolerance=0.02", 0)
    assert resumed.calibration.threshold(0.02) > 11


def test_an_engine_with_no_logprobs_does_not_make_every_threshold_look_safe(model, served):
    write_rows(Path("sums.jsonl"), sums(20))
    config = Config(data="sums.jsonl", model=model, output="mine")
    assert calibrate(config, engine=Thinker(steps=11, logprobs=False)).calibration is None


@pytest.mark.parametrize(
    ("rows", "more", "cause"),
    [
        (sums(7), [], "7 distinct questions are too few to calibrate on. 20 would do"),
        (sums(20), ["--output", "."], "holds something else"),
    ],
)
def test_what_cannot_be_calibrated_is_refused_before_any_token(
    upturn_command, served, rows, more, cause
):
    write_rows(Path("rows.jsonl"), rows)
    status, _, errors = upturn_command(
        "calibrate", "rows.jsonl", "--output", "x", *served[0], *more
    )
    assert (status, served[1].requests) == (2, []) and cause in errors


@pytest.mark.parametrize("budget", [330, 3000])
def test_replaying_a_runs_table_gives_the_live_decisions(upturn_command, served, budget):
    flags, _ = served
    names = [name for name in STRATEGIES if name != "correct"]
    if budget < 1000:  # a table has only a forced answer, where the live model writes its reply
        names.remove("auto")
    settings = {"samples": 5, "probe_every": 160, "agreeing_probes": 2}
    write_rows(Path("sums.jsonl"), sums(4))
    config = {"model": flags[1], "engine": flags[3], "test_data": "sums.jsonl", "output": "run"}
    upturn.evaluate(
        {**config, **settings, "strategies": names, "evaluation_group": 1, "max_tokens": budget}
    )
    command = ["table", "run", "--output", "t.jsonl.gz", "--samples", 8]
    assert "Name it with --engine" in upturn_command(*command)[2]
    assert upturn_command(*command, *flags[2:])[0] == 0

    live = {(r["strategy"], r["question"]): r for r in lines(Path("run/records.jsonl"))}
    for name in names:
        for row in read_tables([Path("t.jsonl.gz")]):
            episode, gold = RecordedEpisode(row, range(8), range(2), budget), row.answer
            decision, record = episode.run(Choice.of(name).make(settings)), live[name, row.id]
            spent = record["usage"]["generated_tokens"] - record["usage"]["overshoot_tokens"]
            assert (decision.trace.answer, decision.reason) == (record["answer"], record["reason"])
            assert (episode.spent, decision.trace.answer == gold) == (spent, record["correct"])
            assert decision.confidence == pytest.approx(record["confidence"], abs=1e-5)


def test_smollm3_has_its_own_threshold_and_any_other_model_the_safe_one():
    shipped = SavedCalibration.load("thinking").calibration
    assert calibration_for(THINKING_REASONER) == calibration_for("HuggingFaceTB/SmolLM3-3B")
    assert calibration_for(THINKING_REASONER) == shipped != Calibration()
    assert calibration_for("Qwen/Qwen3-8B") == Calibration()


def test_a_folder_with_a_fitted_rule_opens_whole_and_can_be_saved_again(model, tmp_path):
    folder = Path(__file__).parent / "fixtures/ccaad33/mine"
    card = json.loads((folder / "heads.json").read_text())
    with Corrector.from_pretrained(folder, model=str(model), engine=Thinker()) as corrector:
        assert corrector.ask("What is 35 + 7?").answer == "42"
        corrector.save_pretrained(tmp_path)
    saved = SavedCalibration.load(tmp_path)
    assert saved.training == {**card["training"], "rule": card["rule"]}
    assert saved.seen_questions == card["seen_questions"]
    assert saved.recipe.model_dump().items() >= {**card["recipe"], "model": str(model)}.items()
