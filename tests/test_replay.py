"""Trace tables: reading them, replaying strategies over them, and calibrating `auto`."""

import gzip
import json
import math
import random
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from upturn import Decision, InputError
from upturn.lab.replay import grids as work
from upturn.lab.replay import table
from upturn.lab.replay.curves import Point, saving, upper_hull
from upturn.lab.replay.outcomes import Outcome, Replay
from upturn.lab.replay.table import Row, read_tables
from upturn.lab.replay.watching import calibration_of
from upturn.strategies.auto import Auto
from upturn.strategies.choose import Choice
from upturn.strategies.thresholds import THRESHOLDS, Calibration


def sample(answer, tokens, *probes):
    return {"answer": answer, "tokens": tokens, "probes": [*probes, answer]}


def row(*samples, name="q", **more):
    return {"id": name, "answer": "1", "probe_every": 500, "samples": samples, **more}


def invented(questions=12, samples=8, seed=0, wrong_is_longer=2):
    rng = random.Random(seed)

    def one(skill):
        right = rng.random() < skill
        tokens = round(rng.uniform(900, 1400) * (1 if right else wrong_is_longer))
        answer = "1" if right else str(rng.randrange(2, 5))
        return sample(answer, tokens, *["0"] * ((tokens - 1) // 500))

    skills = [rng.uniform(0.2, 1) for _ in range(questions)]
    return [
        row(*(one(skill) for _ in range(samples)), name=f"{seed}/{number}")
        for number, skill in enumerate(skills)
    ]


def saved(path, rows):
    text = "".join(json.dumps(each) + "\n" for each in rows).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def once(strategy, *samples, budget=None, **settings):
    """Whether it is right, and its tokens, in the table's own order."""
    made = Choice.of(strategy).make(settings)
    outcome = Replay([Row(**row(*samples))], 1).outcome(lambda _: made, budget)
    return outcome.accuracy[0], outcome.tokens[0]


def test_each_strategy_pays_for_what_it_read_and_for_its_probes():
    long = sample("2", 2240, "7", "1", "1", "1")
    assert once("single", long) == (0, 2240)
    assert once("single", long, budget=1000) == (0, 1000)
    assert once("force", long, budget=1000) == (1, 1010)
    assert once("stable_answer", long, agreeing_probes=2) == (1, 1530)
    short = sample("1", 100)
    assert once("vote", long, short, short, samples=3) == (1, 2440)
    assert once("adaptive_vote", short, short, long, min_confidence=0.85) == (1, 200)
    assert once("vote", short, samples=9) == (1, 100)


def test_auto_trusts_the_shorter_trace_and_drops_one_that_runs_long():
    short, long = sample("1", 900, "0"), sample("2", 5000, *"000000000")
    assert once("auto", long, short, token_price=1e-5) == (1, 5900)
    assert once("auto", short, long, token_price=1e-5) == (1, 900 + 1000 + 10)


def probed(*probes, answer="9", closes=True, **more):
    """An open probe, (answer, confidence), after each 1,000 tokens. The reply has 100."""
    count = len(probes)
    return {
        "answer": answer,
        "tokens": 1000 * count + 600,
        "thinking_tokens": 1000 * count + 500,
        "probe_at": [1000 * (n + 1) for n in range(count)],
        "probes": [said for said, _ in probes],
        "probe_tokens": [5] * count,
        "probe_logprobs": [[math.log(confidence)] for _, confidence in probes],
        "probe_closes": [closes] * count,
        **more,
    }


def test_equal_probes_add_up_but_count_for_less_than_independent_ones():
    assert once("auto", probed(("1", 0.999), ("2", 0.5))) == (1, 1000 + 5 + 100)
    assert once("auto", probed(("1", 0.99), ("1", 0.99), ("2", 0.5))) == (1, 2000 + 10 + 100)
    assert once("auto", probed(("2", 0.99), ("1", 0.99), ("2", 0.5))) == (0, 3600 + 15)
    assert once("auto", probed(*[("1", 0.9)] * 7)) == (0, 7600 + 35)


def test_a_probe_counts_only_as_far_as_the_model_would_end_its_thinking():
    assert once("auto", probed(("1", 0.999), closes=False)) == (0, 1605)
    assert once("auto", probed(("1", 0.999), probe_after_logprobs=[[-0.1]])) == (0, 1605)
    assert once("auto", probed(("1", 0.999), closes=None)) == (1, 1105)


def test_a_trace_that_is_wound_up_is_charged_a_reply():
    cut = probed(("2", 0.5), answer=None, cut_off=True, forced=["3", "4", "5", "1"])
    assert once("auto", cut, probed(), tolerance=0) == (1, 1600 + 100)
    whole = probed(("2", 0.5), forced=["3", "1", "5", "9"])
    assert once("auto", whole, tolerance=0, thinking_budget=1200) == (1, 1000 + 100)
    assert once("auto", whole, tolerance=0, thinking_budget=1500) == (0, 1600)


def misled(count, every, confidence, **more):
    """One in `every` has a wrong probe of this confidence. All are then right at 0.9999."""
    first = [("2", confidence) if n % every == 0 else ("1", 0.9) for n in range(count)]
    samples = [probed(each, ("1", 0.9999), answer="1") for each in first]
    return [Row(**row(each, name=f"{n:03}", **more)) for n, each in enumerate(samples)]


def test_a_calibration_goes_below_the_safe_threshold_only_on_enough_evidence():
    safe = Calibration().threshold(0.02)
    assert calibration_of(misled(40, 1000, 0.5)).threshold(0.02) == safe
    assert calibration_of(misled(100, 1000, 0.5)).threshold(0.02) == min(THRESHOLDS)
    assert 3 < calibration_of(misled(100, 10, 0.95)).threshold(0.02) < 3.3
    assert calibration_of(misled(100, 10, 0.95)).threshold(0.2) == min(THRESHOLDS)
    assert 11.5 < calibration_of(misled(40, 10, 0.99999)).threshold(0.02) < 12.5
    assert calibration_of([Row(**each) for each in invented(100)]) is None


@given(st.integers(0, 300), st.data(), st.floats(0, 0.99), st.floats(0, 0.99))
def test_a_lower_tolerance_never_stops_sooner(traces, data, first, second):
    counts = st.fixed_dictionaries({each: st.integers(0, traces // 9) for each in THRESHOLDS[::6]})
    calibration = Calibration(traces=traces, changed=data.draw(counts))
    strict, loose = (calibration.threshold(t) or math.inf for t in sorted((first, second)))
    assert strict >= loose and calibration.threshold(0) is None


def test_replay_reports_changed_answers_and_names_what_a_table_cannot_serve(
    upturn_command, tmp_path
):
    rows = [each.model_dump(exclude_defaults=True) for each in misled(20, 10, 0.999)]
    path = saved(tmp_path / "open.jsonl", rows)
    _, output, _ = upturn_command("replay", path, "--strategy=auto", "--tolerance=0.02", "--json")
    point = json.loads(output)
    assert (point["accuracy"], point["changed"]) == (0.9, pytest.approx(0.1))
    assert point["tokens"] == 0.1 * 1105 + 0.9 * 2110
    assert point["tokens_saved"] == pytest.approx(1 - point["tokens"] / 2600)
    assert point["changed_interval"]["high"] > 0.1
    assert "force, which needs forced answers" in upturn_command("replay", path)[1]
    for flags in (["--strategy=confident_answer"], ["--strategy=auto", "--effort=low"]):
        status, _, errors = upturn_command("replay", path, *flags)
        assert status == 2 and "forced answers along a trace, which this table lacks" in errors


def test_a_strategy_that_needs_text_or_more_samples_is_told_so():
    def turn(episode):
        return Decision(episode.insert_turn(episode.draft().finish()).finish())

    with pytest.raises(InputError, match="needs insert_turn"):
        once(turn, sample("1", 9))
    with pytest.raises(InputError, match="more than the 1 samples"):
        once(lambda episode: [episode.draft(), episode.draft()], sample("1", 9))


def test_every_sample_comes_first_equally_often():
    replay = Replay([Row(**row(*(sample(str(n), 10 + n) for n in range(4))))], orders=8)
    outcome = replay.outcome(lambda _: Choice.of("single").make({}))
    assert (outcome.accuracy[0], outcome.tokens[0]) == (0.25, 11.5)


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 50)), min_size=1, max_size=12))
def test_no_point_lies_above_the_hull(places):
    xs, ys = zip(*(places[index] for index in upper_hull(places)), strict=True)
    assert all(y <= np.interp(x, xs, ys) + 1e-9 for x, y in places)
    assert (np.diff(ys) > 0).all() and (np.diff(np.diff(ys) / np.diff(xs)) < 0).all()


def test_a_saving_is_the_ratio_of_tokens_at_equal_accuracy():
    def curve(*places):
        return [
            Point("", {}, Outcome(*(np.full(3, each) for each in (y, x, 0, x)))) for x, y in places
        ]

    rival = curve((10, 0.5), (500, 0.55), (110, 0.6))
    assert saving(curve((5, 0.5), (55, 0.6)), rival)["mean"] == pytest.approx(2)
    assert saving(curve((5, 0.5), (30, 0.55)), rival)["levels"] == pytest.approx([2, 0, 0])


def test_each_model_meets_its_own_calibration_which_has_not_seen_the_question():
    rows = [*misled(10, 1000, 0.95, model="a"), *misled(10, 1, 0.95, model="b")]
    calibrations = work.held_out_calibrations(rows, [*(each.id for each in rows), "new"])
    found = [calibrations(each) for each in rows]
    assert {each.traces for each in found} == {8}
    assert [each.changed[2.0] for each in found] == [0, 1, 1, 1, 1, 0, 1, 1, 1, 1, *[8] * 10]
    assert calibrations(Row(**row(sample("1", 5), name="new", model="c"))).traces == 20


def test_the_command_gives_curves_and_a_plot_with_no_torch(tmp_path):
    script = (
        "import sys, upturn.cli as c\ntry: c.main()\nfinally: assert 'torch' not in sys.modules"
    )
    flags = [saved(tmp_path / "a.jsonl.gz", invented()), "--orders", "4", "--json"]
    flags += ["--fit", saved(tmp_path / "b.jsonl", invented(seed=1)), "--plot", tmp_path / "p.svg"]
    done = subprocess.run([sys.executable, "-c", script, "replay", *flags], capture_output=True)
    assert done.returncode == 0, done.stderr
    points = list(map(json.loads, done.stdout.splitlines()))
    [single] = [point for point in points if point["strategy"] == "single"]
    auto = [point for point in points if point["strategy"] == "auto"]
    assert len(auto) >= 8 and auto[-1]["accuracy"] > single["accuracy"]
    assert all(p["accuracy_interval"]["low"] <= p["accuracy"] for p in points)
    assert {point["questions"] for point in points} == {12}
    assert b"times the tokens of auto" in done.stderr
    assert "adaptive_vote" in (tmp_path / "p.svg").read_text()


def test_a_plot_replaces_another_file_only_when_told_to(upturn_command, tmp_path):
    (plot := tmp_path / "p.png").write_text("mine")
    flags = ["replay", saved(tmp_path / "a.jsonl", invented(2)), "--strategy", "single"]
    assert upturn_command(*flags, "--plot", plot)[0] == 2 and plot.read_text() == "mine"
    assert upturn_command(*flags, "--plot", plot, "--overwrite")[0] == 0
    assert upturn_command(*flags, "--plot", plot)[0] == 0


def test_a_table_with_no_gold_is_held_to_its_own_vote(upturn_command, tmp_path):
    rows = [row(sample("5", 10), sample("6", 10), sample("6", 10), answer=None)]
    _, output, _ = upturn_command("replay", saved(tmp_path / "a.jsonl", rows), "--json")
    single = json.loads(output.splitlines()[0])
    assert (single["measure"], single["accuracy"]) == ("agreement", pytest.approx(2 / 3))


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("{", "line 2: row: Invalid JSON"),
        (row(name="b"), "line 2: samples"),
        (row(sample("1", -5), name="b"), "line 2: samples.0.tokens"),
        (row(sample("1", 900, "1"), name="b", probe_every=None), "line 2: row: probes need"),
        ({"format_version": 3, "traces": []}, "newer upturn"),
        (row(sample("1", 5)), "line 2 has the id and the model of"),
        (row({**sample("1", 9), "probe_at": [1, 2]}, name="b"), "probe_at must have one value"),
        (row({**sample("1", 9), "thinking_tokens": 10}, name="b"), "cannot be above tokens"),
        ("x" * 2000, "line 2: a line may have 1,000"),
    ],
)
def test_a_bad_row_is_named_by_its_line(upturn_command, tmp_path, monkeypatch, second, cause):
    monkeypatch.setattr(table, "MAX_LINE_CHARS", 1000)
    second = second if isinstance(second, str) else json.dumps(second)
    (path := tmp_path / "t.jsonl").write_text(f"{json.dumps(row(sample('1', 5)))}\n{second}\n")
    status, _, errors = upturn_command("replay", path)
    assert status == 2 and cause in errors


def test_a_table_as_users_save_it_reads_the_same_and_a_broken_one_is_refused(tmp_path):
    clean = saved(tmp_path / "clean.jsonl", invented(2))
    text = clean.read_text().replace('"answer": "1"', '"answer": 1').replace("\n", "\r\n\r\n")
    (other := tmp_path / "other.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert read_tables([other]) == read_tables([clean])
    (torn := tmp_path / "torn.jsonl.gz").write_bytes(gzip.compress(clean.read_bytes())[:-20])
    for path in (torn, tmp_path / "absent", saved(tmp_path / "empty.jsonl", [])):
        with pytest.raises(InputError, match=path.name):
            read_tables([path])


def test_on_published_traces_autos_vote_beats_the_adaptive_vote(shared):
    replay = Replay(read_tables([shared / "data/traces/probed_aime24.jsonl.gz"]), orders=6)
    given = {"auto": {}, "adaptive_vote": {"min_confidence": 0.85}}
    curves = {name: work.curve(replay, Choice.of(name), given[name]) for name in given}
    assert work.comparison(curves)["mean"] > 1.2


@pytest.mark.parametrize(("name", "fitted_share"), [("open_qwen3", 0.72), ("open_r1", 0.8)])
def test_on_published_traces_the_default_keeps_to_its_tolerance(shared, name, fitted_share):
    rows = read_tables([shared / f"data/traces/{name}.jsonl.gz"])
    replay, auto = Replay(rows, 3), Choice.of("auto")
    full = replay.outcome(lambda _: Auto(tolerance=0))
    fitted = work.held_out_calibrations(rows, replay.ids)
    for calibrations, share in ((work.unfitted, 0.8), (fitted, fitted_share)):
        [point] = work.curve(replay, auto, {"tolerance": 0.02}, calibrations)
        found = point.record()
        assert found["accuracy"] > full.accuracy.mean() - 0.01 and found["changed"] <= 0.02
        assert found["tokens"] <= share * full.tokens.mean()
