"""An error in the judge is never a verdict."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from support.live import eventually
from support.scripted import ScriptedEngine, one_cut_rescues
from test_workflow import lines, run

from upturn.answers import judge
from upturn.answers.verify import Verifier

ENDLESS = "2025^{2025^{2025}}"


def judges(parent):
    return [c for c in psutil.Process(parent).children() if "upturn.answers.judge" in c.cmdline()]


def test_a_judge_killed_while_idle_starts_again():
    with closing(Verifier()) as verify:
        assert verify("(x+3)^2", "x^2+6x+9")
        verify._judge._idle[0]._process.kill()
        assert verify(r"\sqrt{8}", r"2\sqrt{2}") and not verify.undecided


def test_a_timeout_is_counted_and_never_cached():
    pair = r"\sin^2 x", r"1-\cos^2 x"
    with closing(Verifier(time_limit=1)) as verify:
        assert verify(r"\sqrt{4}", "2")
        psutil.Process(verify._judge._idle[0]._process.pid).suspend()
        assert not verify(*pair)
        assert verify.undecided == {pair: "timeout"}
        verify._judge._time_limit = 60
        assert verify(*pair) and not verify.undecided


def test_an_exception_is_a_failure_and_not_false(monkeypatch):
    assert judge._verdict(r"\frac{1}{", "x") == "unreadable"
    assert judge._verdict(r"\sqrt{2}", "3") is False
    monkeypatch.setattr("math_verify.grader.sympy_expr_eq", None)
    assert judge._verdict(r"\sqrt{2}", "3") == "failure"


def test_sympy_may_import_its_own_parts_behind_the_guard():
    code = (
        "import sympy, upturn.answers.judge as judge; judge.refuse_to_evaluate_text();"
        "import sympy.physics.units; print(len(judge._refused))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"0"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it ends at its time limit")
def test_the_judge_ends_with_its_parent():
    code = (
        "import sys; from upturn.answers.verify import Verifier; verify = Verifier(time_limit=999);"
        "verify('x+x', '2x'); print(flush=True); verify(sys.argv[1], '1')"
    )
    with subprocess.Popen([sys.executable, "-c", code, ENDLESS], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        [child] = judges(parent.pid)
        spent = child.cpu_times().user
        eventually(lambda: child.cpu_times().user > spent + 0.5)
        parent.terminate()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended)


def test_a_run_shows_what_had_no_verdict_and_how_answers_were_found(config):
    engine = ScriptedEngine(lambda *a: one_cut_rescues(*a).replace("1000", r"\boxed{\frac{1}}"))
    result = run(config, engine)
    base = [r for r in lines(config["output"] / "records.jsonl") if r["strategy"] == "base"]
    unread = sum(record["undecided"] == "unreadable" for record in base)
    figures = result["strategies"]["base"]
    assert 0 < unread == figures["undecided"] == figures["answer_sources"]["boxed"]
    assert figures["answer_sources"]["stated"] == len(base) - unread
    assert result["undecided"]["unreadable"] >= 4
    assert "gave no verdict" in (config["output"] / "report.md").read_text()


def test_grade_counts_answers_with_no_verdict(upturn_command, tmp_path):
    rows = [
        {"response": r"\boxed{\frac{1}}", "answer": 1},
        {"response": "So 1 is left.", "answer": 1},
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    output = upturn_command("grade", tmp_path / "rows.json")[1]
    assert "1 boxed, 1 guessed" in output and "not counted as right: 1 unreadable" in output


def test_a_slow_comparison_holds_up_no_other():
    with closing(Verifier(time_limit=999)) as verify, ThreadPoolExecutor() as pool:
        assert verify("x+x", "2x")
        [first] = verify._judge._idle
        slow = pool.submit(verify.same, ENDLESS, r"\sqrt{2}")
        eventually(lambda: not verify._judge._idle)
        assert verify.same("(x+3)^2", "x^2+6x+9") and not slow.done()
        verify._judge._time_limit = 0.1
        first._process.kill()
        assert slow.result() is False and not verify.undecided
