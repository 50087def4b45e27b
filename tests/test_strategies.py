"""Strategies with no heads, on a scripted thinking model."""

import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import thinker
from support.live import serving
from support.scripted import ScriptedEngine, sums
from support.servers import Double
from support.thinker import STEP, Thinker
from test_serve import create, streamed
from test_workflow import lines, write_rows

import upturn
from upturn import Corrector, Decision, EngineError, InputError
from upturn.core.config import STRATEGIES
from upturn.core.episode import allowance_of
from upturn.engines.protocol import Sampling

QUESTION, RIGHT = "What is 35 + 7?", "42"
NO_HEADS = [name for name in STRATEGIES if name != "correct"]


def ask(model, strategy, engine=None, question=QUESTION, **settings):
    settings = {"store": False, **settings}
    with Corrector.for_model(model, strategy, engine=engine or Thinker(), **settings) as corrector:
        response = corrector.ask(question)
        allowance = allowance_of(
            corrector.strategy, corrector.backend.reasoner.budget(response.prompt_ids)
        )
    assert response.usage.generated_tokens <= (allowance or float("inf"))
    return response


def decided(response):
    """All but what depends on timing."""
    usage = response.usage
    spent = usage.generated_tokens - usage.overshoot_tokens
    endings = [(each.answer, each.ending, each.chosen) for each in response.candidates]
    return response.text, response.reason, response.confidence, response.probes, endings, spent


def test_a_confident_probe_stops_the_trace_and_is_the_response(model):
    engine = Thinker(in_segments=True)
    response = ask(model, "confident_answer", engine)
    assert response.text == f"<think>\n{STEP * 7}</think>\n\nThe final answer is $\\boxed{{42}}$"
    assert [(probe["answer"], probe["confidence"] > 0.99) for probe in response.probes] == [
        ("903", False),
        (RIGHT, True),
    ]
    assert [(each.ending, each.chosen) for each in response.candidates] == [
        ("stopped", False),
        ("forced", True),
    ]
    assert (response.reason, response.gate_score) == ("confident", response.confidence)
    assert response.usage.generated_tokens == 320 + response.usage.probe_tokens == engine.produced
    assert response.usage.encoder_tokens == 0


def test_a_stopped_trace_is_cancelled_in_the_engine(model):
    class Endless(Thinker):
        def submit(self, request, listener):
            if request.urgent:
                return super().submit(request, listener)
            super().submit(
                replace(request, max_tokens=400), lambda chunk: listener(open_ended(chunk))
            )
            return lambda: stops.append(request)

    def open_ended(chunk):
        return replace(chunk, finish_reason=None)

    stops = []
    response = ask(model, "confident_answer", Endless())
    assert stops and response.usage.overshoot_tokens == 400 - 320


def test_without_logprobs_agreement_stands_in_and_the_response_says_so(model):
    response = ask(model, "confident_answer", Thinker(logprobs=False))
    assert [probe["answer"] for probe in response.probes] == ["903", RIGHT, RIGHT, RIGHT]
    assert (response.reason, response.lacks) == ("stable", ["logprobs"])


def test_deers_own_cue_and_dynasors_run_of_equal_probes(model):
    response = ask(model, "confident_answer", probe_cue="Wait")
    assert [probe["at"] for probe in response.probes] == [
        len(thinker.encode(f"<think>\n{STEP * 20}"))
    ]
    response = ask(model, "stable_answer", agreeing_probes=2)
    assert [probe["answer"] == RIGHT for probe in response.probes][-3:] == [False, True, True]


@pytest.mark.parametrize("strategy", sorted({*NO_HEADS} - {"single", "auto"}))
def test_a_trace_that_is_cut_off_is_forced_to_answer(model, strategy):
    engine = Thinker(sure_after=99, wrong_at_once=1)
    response = ask(model, strategy, engine, max_tokens=20 if strategy == "thinking_off" else 150)
    assert response.answer and response.finish_reason == "stop"
    assert response.text.endswith("}$")
    assert ask(model, "single", engine, max_tokens=150).answer is None


def test_votes_count_equal_answers_as_one_and_stop_when_the_lead_is_safe(tiny_model):
    spellings = iter(["3", "1/2", "0.5", "\\frac{1}{2}"])
    engine = ScriptedEngine(lambda *_: f"So \\boxed{{{next(spellings)}}}")
    response = ask(tiny_model, "vote", engine)
    assert response.confidence == 0.75 and response.answer != "3"
    response = ask(tiny_model, "adaptive_vote", ScriptedEngine(lambda *_: "It is 4."))
    assert (len(response.candidates), response.confidence) == (4, 1 - 0.5**5)


def test_a_check_is_one_token_in_a_new_turn(model):
    def checking(episode):
        quick = episode.draft(thinking=False).finish()
        return Decision(quick, confidence=episode.check(quick))

    response = ask(model, checking, engine := Thinker())
    [only] = response.candidates
    assert (only.answer, only.check) == (RIGHT, pytest.approx(0.99))
    assert response.usage.generated_tokens == only.tokens + 1 == engine.produced
    asked = thinker.decode(engine.requests[-1].prompt_ids)
    assert f"{response.text}<|im_end|>\n<|im_start|>user\nIs your final" in asked
    assert asked.endswith(thinker.SKIPPED)
    assert ask(model, checking, Thinker(logprobs=False)).confidence is None


@pytest.mark.parametrize(
    ("reply", "chance"), [("Yes", 0.8), ("no", 0.2), ("Hm", None), (" ", None)]
)
def test_a_check_reads_a_yes_or_a_no_and_nothing_else(model, reply, chance):
    class Replying(Thinker):
        def reply(self, request, sample):
            own = thinker.encode(reply), math.log(0.8)
            return own if request.urgent else super().reply(request, sample)

    def strategy(episode):
        assert episode.check(episode.draft().finish()) is None
        quick = episode.draft(thinking=False).finish()
        return Decision(quick, confidence=episode.check(quick))

    assert ask(model, strategy, Replying()).confidence == (chance and pytest.approx(chance))


def test_a_strategy_can_close_the_thinking_or_insert_a_turn(model):
    def after_one_stretch(how):
        def strategy(episode):
            trace = next(episode.draft().checkpoints())
            return Decision(getattr(episode, how)(trace).finish())

        return ask(model, strategy)

    for how in ("close_thinking", "insert_turn"):
        assert after_one_stretch(how).text == (
            f"<think>\n{STEP * 3}\n</think>\n\nSo the answer is 42."
        )


def test_with_no_heads_the_context_is_the_budget_and_the_makers_set_the_sampling(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    published = json.loads((folder / "generation_config.json").read_text())
    published |= {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    (folder / "generation_config.json").write_text(json.dumps(published))
    engine = Thinker(steps=150)
    engine.info = replace(engine.info, reserves_budget=True)
    response = ask(folder, "single", engine)
    assert (response.answer, len(response.original_ids) > 6000) == (RIGHT, True)
    assert {request.sampling for request in engine.requests} == {Sampling(0.6, 0, 0.9)}
    # Such an engine is never asked to set aside room for far more than has been written.
    assert [request.max_tokens for request in engine.requests[:2]] == [2048, 2048]


def test_a_request_with_no_short_answer_gets_one_plain_generation(model):
    response = ask(model, "vote", engine := Thinker(), "Write a poem about 3 cats.")
    assert (response.reason, len(engine.requests)) == ("no_short_answer", 1)
    assert len(ask(model, "vote", question="Write a poem.", short_answer=True).candidates) == 4


def test_one_pass_of_generation_serves_every_budget_and_a_stopped_trace_goes_on(model):
    engine = Thinker(in_segments=True)
    stopped = ask(model, "confident_answer", engine, store=True)
    whole = ask(model, "single", engine, store=True)
    assert whole.text == ask(model, "single").text
    assert engine.produced == whole.usage.generated_tokens + stopped.usage.probe_tokens
    before = engine.produced
    assert (
        ask(model, "single", engine, store=True, max_tokens=99).original_ids
        == (whole.original_ids[:99])
    )
    assert ask(model, "confident_answer", engine, store=True) == stopped
    assert engine.produced == before


def test_an_archive_carries_a_stopped_trace_and_other_budgets(model, tmp_path, monkeypatch):
    stored = {"store": True, "archive": tmp_path / "archive.jsonl"}
    first = ask(model, "confident_answer", Thinker(in_segments=True), **stored)
    monkeypatch.setenv("UPTURN_CACHE", str(tmp_path / "elsewhere"))
    assert ask(model, "confident_answer", engine := Thinker(), **stored, max_tokens=999) == first
    assert not engine.requests


models_that_err = st.fixed_dictionaries(
    {
        "steps": st.integers(0, 14),
        "sure_after": st.integers(0, 14),
        "wrong": st.sampled_from([0, 0.5, 1]),
        "wrong_at_once": st.sampled_from([0, 0.5, 1]),
        "logprobs": st.booleans(),
    }
)


@pytest.mark.parametrize("strategy", NO_HEADS)
@settings(max_examples=6)
@given(models_that_err, st.integers(30, 1200), st.integers(1, 50))
def test_the_account_is_exact_and_no_decision_depends_on_how_tokens_arrive(
    model, strategy, traits, budget, chunk
):
    seen = []
    for delivery in ({}, {"chunk": chunk}, {"chunk": chunk, "in_segments": True}):
        engine = Thinker(**traits, **delivery)
        response = ask(model, strategy, engine, max_tokens=budget)
        assert response.usage.generated_tokens == engine.produced
        seen.append(decided(response))
    assert seen[0] == seen[1] == seen[2]


@pytest.mark.parametrize("strategy", NO_HEADS)
@settings(max_examples=3)
@given(models_that_err, st.integers(0, 5), st.booleans())
def test_a_run_that_died_resumes_to_the_same_result(
    model, tmp_path_factory, monkeypatch, strategy, traits, requests, in_segments
):
    monkeypatch.setenv("UPTURN_CACHE", str(tmp_path_factory.mktemp("cache")))
    traits = {**traits, "in_segments": in_segments, "chunk": 9}
    try:
        ask(model, strategy, Thinker(**traits, fail_after=requests), store=True)
    except EngineError as error:
        assert "died" in str(error)
    resumed = ask(model, strategy, Thinker(**traits), store=True)
    assert decided(resumed) == decided(ask(model, strategy, Thinker(**traits)))


def test_eval_compares_strategies_on_shared_samples_and_gold_changes_nothing(model, tmp_path):
    def evaluate(name, rows, engine):
        write_rows(tmp_path / f"{name}.jsonl", rows)
        config = {"model": model, "strategies": NO_HEADS, "output": tmp_path / name}
        config |= {"test_data": tmp_path / f"{name}.jsonl", "controls": ["majority"]}
        result = upturn.evaluate(config, engine=engine)
        return result, [(r["text"], r["usage"]) for r in lines(tmp_path / name / "records.jsonl")]

    result, written = evaluate("true", sums(3), engine := Thinker(wrong=0.3, in_segments=True))
    figures = result["strategies"]
    assert (result["primary"], result["provenance"]["encoder"]) == ("auto", None)
    for name in ("auto", "confident_answer"):
        assert figures[name]["tokens_per_answer"] < figures["base"]["tokens_per_answer"]
    assert figures["confident_answer"]["probe_tokens"] > figures["confident_answer"]["fixed"] == 0
    asked = [(request.prompt_ids, *request.samples) for request in engine.requests]
    assert sum(not request.urgent for request in engine.requests) == len(
        {key for key, request in zip(asked, engine.requests, strict=True) if not request.urgent}
    )
    assert "In probes" in (tmp_path / "true/report.md").read_text()
    false = [{**row, "answer": "1"} for row in sums(3)]
    assert evaluate("false", false, Thinker(wrong=0.3, in_segments=True))[1] == written


def test_the_manuals_own_strategy_runs_under_ask_and_eval(
    upturn_command, model, tmp_path, monkeypatch
):
    manual = (Path(__file__).parents[1] / "docs/strategies.md").read_text()
    code = re.search(r"`mine.py`.*?:\n\n```python\n(.*?)```", manual, re.S)[1]
    assert len(code.splitlines()) < 30
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(code)
    write_rows(Path("sums.jsonl"), sums(2))
    with Double("vllm", Thinker()) as server:
        server.context = 8192
        flags = ["--model", model, "--engine", server.url, "--strategy", "mine:second_opinion"]
        status, output, errors = upturn_command("ask", QUESTION, *flags)
        assert (status, output) == (0, "So the answer is 42.\n")
        assert "a probe agreed" in errors and "in 2 probes" in errors
        flags += ["--test-data", "sums.jsonl", "--strategy", "vote", "--output", "run"]
        assert "Evaluation: vote" in upturn_command("eval", *flags, "--dry-run")[1]
        assert upturn_command("eval", *flags)[0] == 0
    result = json.loads(Path("run/result.json").read_text())
    assert result["strategies"]["mine:second_opinion"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--strategy", "luck"], "Unknown strategy 'luck'"),
        (["--strategy", "os:sep"], "has no such function"),
        (["--strategy", "os:getcwd"], "is not a strategy"),
        (["--strategy", "builtins:id"], "must return an upturn.Decision"),
        (["--strategy", "correct"], "needs heads"),
        (["--strategy", "vote", "--effort", "low"], "effort is not read by vote"),
        (["--strategy", "single", "--token-price", 1], "token_price is not read"),
        (["--tolerance", 1], "tolerance"),
        (["--thinking-budget", -1], "thinking_budget"),
        (["--effort", "utmost"], "effort"),
        (["--token-price", -1], "token_price"),
    ],
)
def test_bad_input_gets_status_2_and_its_cause(upturn_command, tiny_model, flags, cause):
    flags = ["--model", tiny_model, "--engine", "transformers", *flags]
    status, _, errors = upturn_command("ask", QUESTION, *flags)
    assert status == 2 and cause in errors


def test_too_many_probes_are_refused_before_any_token(model):
    with pytest.raises(InputError, match="2,048 probes"):
        ask(model, "stable_answer", engine := Thinker(), probe_every=1, max_tokens=3000)
    assert not engine.requests


def test_a_released_setting_that_is_not_read_is_warned_of(model, caplog):
    ask(model, "auto", threshold=0.5)
    assert "ignored: threshold" in caplog.text
    with pytest.raises(InputError, match="treshold"):
        ask(model, "auto", treshold=0.5)


def test_the_server_runs_a_strategy_with_no_heads(model):
    engine = Thinker(wrong_at_once=1, in_segments=True)
    with serving(Corrector.for_model(model, engine=engine, store=False)) as client:
        reply = create(client, QUESTION, seed=1)
        assert reply.usage.completion_tokens == engine.produced
        content = reply.choices[0].message.content
        assert content == "So the answer is 42."
        assert streamed(create(client, QUESTION, seed=1, stream=True)) == content
        assert (reply.upturn["strategy"], reply.upturn["answer"]) == ("auto", RIGHT)


@pytest.mark.parametrize("engine", ["transformers", "openvino"])
def test_an_embedded_engine_probes_beside_a_trace_from_its_cached_keys(model, engine):
    def probe_once(episode):
        writing = episode.draft(sampling=Sampling(0.01, 1, 1))
        episode.probe(next(writing.checkpoints(128)))
        return Decision(writing.stop())

    pytest.importorskip("openvino" if engine == "openvino" else "torch")
    settings = {"engine": engine, "store": False, "thinking": False, "max_tokens": 4000}
    with Corrector.for_model(model, probe_once, **settings) as corrector:
        response = corrector.ask(QUESTION)
        assert corrector.backend.engine.reused_tokens >= response.probes[0]["at"] > 32
    assert response.usage.generated_tokens < 4000 and len(response.original_ids) == 128


def test_the_demo_sets_auto_beside_single_and_shows_a_turn(upturn_command, model):
    with Double("sglang", Thinker()) as server:
        server.context = 8192
        status, output, _ = upturn_command("demo", "--model", model, "--engine", server.url)
    assert status == 0 and output.count("Resolve this concisely.") == 1
    plain, ours = (int(n.replace(",", "")) for n in re.findall(r"[\d,]+", output.split("All")[-1]))
    assert plain > 4 * 20 * len(thinker.encode(STEP)) > ours > 0


def test_one_eval_compares_settings_and_budgets_on_one_trace_a_question(model, tmp_path):
    names = ["force@max_tokens=200", "force", "stable_answer@probe_every=160@agreeing_probes=2"]
    names += ["auto@thinking_budget=300", "auto"]
    config = {"model": model, "test_data": write_rows(tmp_path / "sums.jsonl", sums(2))}
    config |= {"evaluation_group": 1, "base_samples": 1, "effort": "high", "output": tmp_path / "r"}
    result = upturn.evaluate({**config, "strategies": names}, engine=(engine := Thinker()))
    tokens = {name: own["tokens_per_answer"] for name, own in result["strategies"].items()}
    assert 200 < tokens[names[0]] < tokens[names[2]] < tokens["force"] == tokens["base"]
    assert tokens["auto@thinking_budget=300"] < tokens["auto"]
    assert not any(name.startswith("auto") for name in result["equal_tokens"]["control"])
    for name, ours in result["head_to_head"].items():
        accuracies = [result["strategies"][each]["accuracy"] for each in ("auto", name)]
        assert ours["delta"]["mean"] == pytest.approx(accuracies[0] - accuracies[1])
        assert ours["token_ratio"]["mean"] == pytest.approx(tokens["auto"] / tokens[name])
    assert {*result["head_to_head"]} == {*tokens} - {"auto"}
    assert "## auto against each other strategy" in (tmp_path / "r/report.md").read_text()
    drafts = [r for r in engine.requests if thinker.decode(r.prompt_ids).endswith(thinker.OPENING)]
    assert sum(0 in r.samples for r in drafts) == result["strategies"]["base"]["responses"] == 2
    for name, cause in {
        "force@effort=low": "not read by force",
        "force@max_tokens=9999": "above the run's",
        "auto@efort=low": "efort: no such setting",
    }.items():
        with pytest.raises(InputError, match=cause):
            upturn.evaluate({**config, "strategies": ["auto", name]}, engine=Thinker())
