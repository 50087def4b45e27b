import numpy as np
import pytest
import scipy.stats

from upturn.lab.runs import selection
from upturn.lab.runs.equal_tokens import Point, against_best_control, against_each_curve
from upturn.lab.runs.gate_quality import auroc, gate_quality
from upturn.lab.runs.summary import summarize
from upturn.lab.statistics import mean_interval, questions_to_tell, ratio_interval


def test_the_interval_is_the_paired_t_tests():
    first, second = np.random.default_rng(0).random((2, 30))
    expected = scipy.stats.ttest_rel(first, second).confidence_interval()
    interval = mean_interval(first - second, (-1, 1))
    assert (interval["low"], interval["high"]) == pytest.approx(expected)


def test_a_few_equal_differences_are_not_certainty():
    assert mean_interval([0, 0, 0, 0], (-1, 1))["high"] > 0.5
    assert mean_interval([1], (-1, 1))["low"] < 0


def test_figures_from_records():
    def record(strategy, vote, correct, was=None):
        return {
            "question": "q",
            "strategy": strategy,
            "vote": vote,
            "correct": correct,
            "original_correct": correct if was is None else was,
            "corrected": was is not None,
            **dict.fromkeys(["action", "gate_score", "original_finish_reason"]),
            "allowance_tokens": 10,
            "usage": {"generated_tokens": 3, "encoder_tokens": 2},
        }

    base = [record("base", 0, True), record("base", 1, False), *[record("base", None, False)] * 2]
    summary = summarize([[*base, record("upturn", 0, True, False), record("upturn", 0, True)]])
    summary = summary["strategies"]
    assert [summary["base"][k] for k in ("accuracy", "pass_rate", "vote_accuracy")] == [
        0.25,
        1,
        0.5,
    ]
    assert [summary["upturn"][k] for k in ("corrections", "fixed", "broken")] == [1, 1, 0]
    assert summary["upturn"]["delta"]["mean"] == 0.75
    assert summary["upturn"]["delta_from_first_rollouts"]["mean"] == 0.5


def test_the_number_of_questions_gives_the_stated_power():
    rng = np.random.default_rng(0)
    needed = questions_to_tell(0.05 + 0.3 * scipy.stats.zscore(rng.normal(size=500), ddof=1))
    told = [mean_interval(rng.normal(0.05, 0.3, needed), (-1, 1))["low"] > 0 for _ in range(1000)]
    assert np.mean(told) == pytest.approx(0.8, abs=0.04)


def test_selections_average_over_every_pool_and_never_pick_a_missing_answer():
    samples = [(0, True, 0.9), (1, False, 0.5), (1, False, 0.3), (None, False, 1.0)]
    records = [{"vote": v, "correct": c, "gate_score": s} for v, c, s in samples]
    assert selection.accuracy_of("majority", records, 4) == 0
    assert selection.accuracy_of("majority", records, 2) == pytest.approx((0.5 + 0.5 + 1) / 6)
    assert selection.accuracy_of("best_by_gate", records, 2) == 0.5
    assert selection.accuracy_of("upturn_weighted_vote", records, 4) == 1


def test_a_gate_that_only_knows_hard_questions_is_exposed_within_them():
    easy = [(0.9, True, 1), (0.8, True, 1), (0.85, True, 1), (0.95, False, 1)]
    hard = [(0.2, False, 1), (0.3, False, 1), (0.25, False, 1), (0.1, True, 1)]
    quality = gate_quality([[easy], [hard]])
    assert quality["auroc"]["mean"] == auroc(easy + hard) == 9 / 16
    assert quality["within_question_auroc"]["mean"] == 0
    assert auroc([(0.5, True, 1), (0.5, False, 1)]) == 0.5


def test_a_weight_counts_as_so_many_copies():
    rows = [(0.9, True, 3), (0.6, False, 2), (0.6, True, 1), (0.2, False, 1), (0.1, True, 4)]
    copies = [(score, correct, 1) for score, correct, weight in rows for _ in range(weight)]
    weighted, plain = gate_quality([[rows]]), gate_quality([[copies]])
    assert weighted["auroc"]["mean"] == plain["auroc"]["mean"] == 11 / 24
    assert weighted["calibration_error"] == pytest.approx(plain["calibration_error"])


def test_a_perfect_gate_on_a_few_questions_is_not_certain():
    few, many = (gate_quality([[[(0.9, True, 1), (0.1, False, 1)]]] * n)["auroc"] for n in (4, 100))
    assert few["mean"] == many["mean"] == 1
    assert few["low"] < 0.5 < 0.95 < many["low"] < 1


def test_the_best_control_is_a_mix_that_spends_what_we_do():
    def point(tokens, accuracy, questions="ab"):
        return Point(tokens, dict.fromkeys(questions, accuracy))

    controls = {"base": point(100, 0.4), "greedy": point(100, 0.5), "vote": point(500, 0.7)}
    result = against_best_control(point(200, 0.6), {**controls, "subset": point(100, 1, "a")})
    assert result["control"] == {"greedy": 0.75, "vote": 0.25}
    assert result["delta"]["mean"] == pytest.approx(0.05)


def test_a_strategy_is_met_at_equal_tokens_only_between_two_of_its_settings():
    places = {"force@max_tokens=100": (100, 0.4), "force": (500, 0.8), "thinking_off": (90, 0.9)}
    places |= {"vote@samples=2": (300, 0.7), "vote": (600, 0.9)}
    rivals = {name: Point(x, dict.fromkeys("ab", y)) for name, (x, y) in places.items()}
    [(name, result)] = against_each_curve(Point(200, {"a": 1, "b": 0.2}), rivals).items()
    assert (name, result["control"]) == ("force", {"force@max_tokens=100": 0.75, "force": 0.25})
    assert result["delta"]["mean"] == pytest.approx(0.1)


def test_the_interval_of_a_ratio_covers_the_true_one_about_as_often_as_it_says():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        theirs = rng.uniform(200, 3000, 60)
        found = ratio_interval(theirs * rng.uniform(0, 1, 60), theirs)
        covered += found["low"] <= 0.5 <= found["high"]
    assert 0.91 < covered / 400 < 0.98
    assert ratio_interval([1], [2]) is ratio_interval([1, 2], [0, 0]) is None
