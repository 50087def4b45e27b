"""`calibrate` and `table`, on a scripted thinking model behind a server."""

import json
from pathlib import Path

import pytest
from support import thinker
from support.scripted import sums
from support.servers import Double
from support.thinker import Thinker
from test_workflow import lines, write_rows

import upturn
from upturn import Corrector, EngineError
from upturn.config import STRATEGIES, Config, Runtime
from upturn.evaluation.replay import Replay
from upturn.experiment.calibrate import calibrate
from upturn.experiment.recording import Recording
from upturn.method.rule import Rule
from upturn.sampling.models import Models
from upturn.storage.rule import SavedRule
from upturn.storage.table import read_tables
from upturn.strategies.choose import Choice
from upturn.tasks.questions import Question
from upturn.training import rule as fitting

TRAITS = {"steps": 9, "sure_after": 3, "wrong": 0.2, "wrong_at_once": 0.9}


@pytest.fixture
def served(model, tmp_path, monkeypatch):
    """Flags for a model, and its engine."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fitting, "EPISODES", 40)
    with Double("vllm", engine := Thinker(**TRAITS)) as server:
        server.context = 8192
        yield ["--model", model, "--engine", server.url], engine


def test_calibrate_says_its_cost_fits_a_rule_and_its_output_works_as_heads(upturn_command, served):
    flags, engine = served
    write_rows(Path("sums.jsonl"), sums(20))
    command = ["calibrate", "sums.jsonl", *flags, "--output", "mine", "--samples", 1]
    status, output, _ = upturn_command(*command, "--dry-run")
    assert (status, engine.requests) == (0, []) and "60 of them are not stored" in output

    status, output, errors = upturn_command(*command, "--json")
    assert status == 0 and errors.index("at most 184,320 tokens") < errors.index("Sampling")
    figures = {
        row["setting"] or row["strategy"]: row for row in map(json.loads, output.splitlines())
    }
    assert figures["effort=medium"]["accuracy"] == 1 > figures["single"]["accuracy"]
    assert figures["effort=medium"]["tokens"] < figures["single"]["tokens"]

    # Answers with thinking off are nearly always wrong here, so the fit has learned to skip them.
    _, output, _ = upturn_command("ask", "What is 35 + 7?", *flags[2:], "--heads", "mine", "--json")
    response = json.loads(output)
    assert (response["strategy"], response["answer"]) == ("auto", "42")
    assert response["candidates"][0]["thinking"] and not response["usage"]["encoder_tokens"]

    write_rows(Path("more.jsonl"), sums(22))
    more = ["--heads", "mine", "--test-data", "more.jsonl", "--output", "run"]
    _, _, errors = upturn_command("eval", *flags[2:], *more)
    result = json.loads(Path("run/result.json").read_text())
    assert "Left out 20" in errors and result["strategies"]["auto"]["questions"] == 2
    assert upturn_command("replay", "mine/traces.jsonl", "--heads", "mine")[0] == 0
    status, _, errors = upturn_command("ask", "1 + 1?", "--heads", "mine", "--strategy", "correct")
    assert status == 2 and "no gate" in errors

    before = Path("mine/heads.json").read_bytes()
    status, _, errors = upturn_command(*command, "--seed", 1)
    assert status == 2 and "seed (0 to 1)" in errors
    assert Path("mine/heads.json").read_bytes() == before


def test_with_no_gold_it_reports_agreement_and_resumes_after_a_failure(model, served):
    write_rows(Path("bare.jsonl"), [{"question": row["question"]} for row in sums(20)])

    def run(output, engine):
        settings = {"data": "bare.jsonl", "model": model, "samples": 3, "max_tokens": 500}
        return calibrate(Config(**settings, output=output), engine=engine)

    with pytest.raises(EngineError):
        run("mine", Thinker(**TRAITS, fail_after=150))
    resumed = run("mine", second := Thinker(**TRAITS))
    assert resumed.training["held_out"][0]["measure"] == "agreement"
    assert run("mine", third := Thinker(**TRAITS)) == resumed and not third.requests
    assert 0 < len(second.requests) <= 20 * (5 + 3 * 2) - 100


@pytest.mark.parametrize(
    ("rows", "more", "cause"),
    [
        (sums(7), [], "7 distinct questions are too few to fit on and to measure on. 20 would do"),
        ([{"question": f"{n} + 1?"} for n in range(20)], ["--samples", 2], "--samples 3"),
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


@pytest.mark.parametrize("budget", [330, 1000])
def test_replaying_a_runs_table_gives_the_live_decisions(upturn_command, served, budget):
    flags, _ = served
    names = [name for name in STRATEGIES if name != "correct"]
    settings = {"effort": "high", "samples": 5, "probe_every": 160, "agreeing_probes": 2}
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
        for row, episode, gold in Replay(read_tables([Path("t.jsonl.gz")]), 1).episodes():
            decision, record = episode.run(Choice.of(name).make(settings)), live[name, row.id]
            spent = record["usage"]["generated_tokens"] - record["usage"]["overshoot_tokens"]
            assert (decision.trace.answer, decision.reason) == (record["answer"], record["reason"])
            assert (episode.spent, decision.trace.answer == gold) == (spent, record["correct"])
            assert decision.confidence == pytest.approx(record["confidence"], abs=1e-5)


def test_the_built_in_rule_checks_its_drafts_and_replays_as_it_runs(model):
    questions = [Question(row["question"], row["answer"].split()[-1]) for row in sums(6)]
    engine = Thinker(wrong_at_once=0.5, knows=True, in_segments=True)
    settings = {"model": str(model), "extractor": "final", "engine": engine}
    with Corrector.from_pretrained("thinking", **settings) as corrector:
        live = [corrector.ask(question.text) for question in questions]
        rows = Recording(corrector.models, questions, 1).rows(corrector.models.verifier)
    assert {response.candidates[-1].thinking for response in live} == {True, False}
    assert all(response.candidates[0].check for response in live)
    for response, (_, episode, gold) in zip(live, Replay(rows, 1).episodes(), strict=True):
        assert episode.run(corrector.strategy).trace.answer == response.answer == gold
        assert episode.spent == response.usage.generated_tokens


def test_a_recording_that_is_told_to_end_keeps_its_traces_and_gives_only_whole_rows(model):
    def record(engine, requests):
        questions = [Question(row["question"], row["answer"]) for row in sums(3)]
        with Models.without_heads({"model": str(model)}, Runtime()).connect(engine) as models:
            recording = Recording(models, questions, 1, 0, at_once=1)
            return recording.rows(models.verifier, lambda: len(engine.requests) < requests)

    first, second = Thinker(in_segments=True), Thinker(in_segments=True)
    assert len(record(first, 13)) == 1
    assert len(record(second, 999)) == 3
    assert thinker.STEP in thinker.decode(second.requests[0].prompt_ids)


def test_a_rule_of_the_first_format_still_loads_and_can_be_saved_again(model, tmp_path):
    folder = Path(__file__).parent / "fixtures/rule-v3"
    with Corrector.from_pretrained(folder, model=str(model), engine=Thinker()) as corrector:
        assert corrector.strategy.rule != Rule()
        assert corrector.ask("What is 35 + 7?").candidates[0].thinking
        corrector.save_pretrained(tmp_path)
    assert SavedRule.load(tmp_path).rule == SavedRule.load(folder).rule
