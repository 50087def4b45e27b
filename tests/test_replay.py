"""Trace tables: reading them, replaying strategies over them, and fitting `auto`."""

import gzip
import json
import math
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from upturn import Decision, InputError
from upturn.evaluation.curves import Point, saving, upper_hull
from upturn.evaluation.replay import Outcome, Replay
from upturn.experiment import replay as work
from upturn.method.rule import Rule
from upturn.storage import table
from upturn.storage.table import Row, read_tables
from upturn.strategies.auto import Auto
from upturn.strategies.choose import Choice
from upturn.training.rule import RuleFitter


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
    assert once("auto", short, long, token_price=1e-5) == (1, 900 + 1500 + 10)


def probed(*probes, answer="9"):
    """A thinking trace with a probe, (answer, confidence), after each 160 tokens."""
    logprobs = [[math.log(confidence)] for _, confidence in probes]
    whole = sample(answer, 160 * len(probes) + 100, *(said for said, _ in probes))
    return {**whole, "probe_logprobs": [*logprobs, None], "probe_tokens": [0] * (len(probes) + 1)}


def decide(thought, quick=(), **style):
    """The answer and the tokens of a rule that takes every step on offer."""
    rule = Rule(styles=[{"price": 1, "quick_drafts": len(quick), "doubt": 0.003, **style}])
    table = [Row(**row(thought, quick=quick, probe_every=160, budget=1600))]
    [(_, episode, _)] = Replay(table, 1).episodes()
    return episode.run(Auto(1e-9, rule)).trace.answer, episode.spent


def test_equal_probes_add_up_but_count_for_less_than_independent_ones():
    assert decide(probed(("1", 0.998), ("2", 0.5))) == ("1", 160)
    assert decide(probed(("1", 0.99), ("1", 0.99), ("2", 0.5))) == ("1", 320)
    assert decide(probed(("2", 0.99), ("1", 0.99), ("2", 0.5))) == ("9", 580)
    assert decide(probed(*[("1", 0.9)] * 8)) == ("9", 1380)


def test_a_probe_that_seconds_a_quick_draft_needs_less_confidence():
    quick = [sample("1", 50), sample("2", 50)]
    assert decide(probed(("3", 0.8), ("2", 0.4), ("2", 0.8), ("3", 0.8)), quick) == ("2", 580)


def test_a_short_reach_ends_the_thinking_and_drops_a_quick_draft_that_runs_on():
    unsure = probed(*[("1", 0.5)] * 9)
    assert decide(unsure, reach=0.5) == ("1", 800)
    assert decide(unsure, [sample("2", 1500), sample("2", 50)], reach=0.5) == ("1", 800 + 800)


@pytest.mark.parametrize("tells", [True, False])
def test_a_fit_uses_checks_only_if_they_tell_right_from_wrong(tells):
    rng = random.Random(0)

    def quick():
        right = rng.random() < 0.7
        doubt = rng.uniform(0.01, 0.05) * (4 if tells and not right else 1)
        return {**sample("1" if right else "2", 300), "check": 1 - doubt}

    rows = [Row(**row(sample("1", 2000), name=str(n), quick=[quick()])) for n in range(80)]
    scale = RuleFitter(rows).fit().check
    assert (scale is not None) == tells
    assert not scale or scale.chance_of_right(0.85) < 0.5 < scale.chance_of_right(0.98)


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
        return [Point("", {}, Outcome(np.full(3, y), np.full(3, x))) for x, y in places]

    rival = curve((10, 0.5), (500, 0.55), (110, 0.6))
    assert saving(curve((5, 0.5), (55, 0.6)), rival)["mean"] == pytest.approx(2)
    assert saving(curve((5, 0.5), (30, 0.55)), rival)["levels"] == pytest.approx([2, 0, 0])


def test_a_fit_learns_that_short_traces_are_not_to_be_trusted():
    rows = [Row(**each) for each in invented(60, wrong_is_longer=0.4)]
    rule = RuleFitter(rows).fit()
    assert rule.length_power == 0 and Rule.checked(json.loads(rule.model_dump_json())) == rule
    others = Replay([Row(**each) for each in invented(60, seed=1, wrong_is_longer=0.4)], 8)

    def worth(rule):
        outcome = others.outcome(lambda _: Auto(0.02, rule))
        return (outcome.accuracy - 0.02 * outcome.tokens / 1000).mean()

    assert worth(rule) > worth(Rule()) + 0.03


def test_no_question_meets_a_rule_that_was_fitted_on_it(monkeypatch):
    monkeypatch.setattr(RuleFitter, "fit", lambda self, ids=None: ids or "all")
    rows = [Row(**each, model=model) for each in invented(7) for model in "ab"]
    rules = work.held_out_rules(rows, [*(each.id for each in rows), "new"])
    assert all(each.id not in rules(each.id) and len(rules(each.id)) >= 5 for each in rows)
    assert rules("new") == "all"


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
    assert b"times the tokens of the fitted auto" in done.stderr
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
        ({"format_version": 2, "traces": []}, "newer upturn"),
        (row(sample("1", 5)), "line 2 has the id and the model of"),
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


def test_a_table_of_the_first_format_still_replays():
    replay = Replay(read_tables([Path(__file__).parent / "fixtures/table-v1.jsonl"]), 1)
    outcome = replay.outcome(lambda _: Choice.of("confident_answer").make({}))
    assert (outcome.accuracy[0], outcome.tokens[0]) == (1, 320 + 3 + 2)


def test_on_published_traces_the_unfitted_rule_beats_the_adaptive_vote(shared):
    replay = Replay(read_tables([shared / "data/traces/probed_aime24.jsonl.gz"]), orders=6)
    given = {"auto": {}, "adaptive_vote": {"min_confidence": 0.85}}
    curves = {name: work.curve(replay, Choice.of(name), given[name]) for name in given}
    assert work.comparison(curves)["mean"] > 1.2
