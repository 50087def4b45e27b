import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from upturn.answers.extract import extract
from upturn.answers.verify import Verifier


@pytest.fixture(scope="module")
def verify():
    with closing(Verifier(time_limit=3)) as verifier:
        yield verifier


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("30 * 4 = 120.\n\nSo he earns $120 in 4 weeks.", "120"),
        ("She has 3 left, and he has 1,200.50 dollars.", "1200.50"),
        ("It falls by 10-3 degrees, to -7.", "-7"),
        ("The answer is 48 + 24 = 72 clips in 2 months.", "72"),
        ("The answer is $5 and not $6.", "5"),
        ("Final Answer: The final answer is $\\frac{\\pi}{2}$. I hope so.", "\\frac{\\pi}{2}"),
        ("**Answer:**\n\n\\[ x = 2\\sqrt{3} \\]", "2\\sqrt{3}"),
        ("\\boxed{4}. No: the answer is 5.", "5"),
        ("The answer is 4. No: \\boxed{5}. The answer is correct.", "5"),
        ("\\boxed{\\{1, 2\\}}", "\\{1, 2\\}"),
        ("The answer is (B) 12.", "B"),
        ("The answer is A total of 9.", "9"),
        ("#### 2. Add them\nThat makes 9.", "9"),
        ("<|channel|>analysis<|message|>\\boxed{3}", None),
        ("\\boxed{4}, or rather \\boxed{5", None),
        ("No idea.", None),
    ],
)
def test_extraction(response, expected):
    answer = extract(response)
    assert (answer and answer.text) == expected


@pytest.mark.parametrize("gold", ["1 200", "1'200", "１２００", "€1,200.00", "1.2E+03", "1200%"])
def test_gold_as_a_spreadsheet_formats_it(verify, gold):
    assert verify("1200", gold)
    assert not verify("200", gold)


def test_the_answers_position_is_its_last_character():
    assert extract("So \\boxed{12}. Done", "box").end == len("So \\boxed{12}")
    assert extract("So it is 12 apples.").end == len("So it is 12")
    assert extract("So it is 12 apples.", "box") is None


PARTS = [
    "\\boxed{",
    "}",
    "{",
    "$",
    "\\",
    "answer is ",
    "####",
    "\n",
    "1",
    ",000",
    ".",
    "=",
    "</think>",
    "x ",
]


@given(st.lists(st.sampled_from(PARTS)).map("".join), st.integers(0, 10**6))
def test_any_text_is_safe_and_a_later_box_wins(text, value):
    answer = extract(text)
    assert answer is None or 0 < answer.end <= len(text)
    assert extract(f"{text}</think>\\boxed{{{value}}}").text == str(value)


def test_the_time_limit_holds_in_a_worker_thread_and_grading_goes_on(verify, caplog):
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(verify, "9^{9^{9^{9^{9}}}} + 1", "2").result(timeout=120)
        assert pool.submit(verify, "\\sqrt{8}", "2\\sqrt{2}").result(timeout=120)
    assert "No verdict" in caplog.text


@pytest.mark.parametrize(
    ("answer", "gold", "same"),
    [
        ("5\\text{ m}", "5\\text{ cm}", False),
        ("5\\text{ cm}", "5", True),
        ("4:30 \\text{ p.m.}", "04:30", True),
        ("4:30 am", "4:30 PM", False),
        ("336", "336^\\circ", True),
        ("\\$1{,}250.00", "1250", True),
        ("2.5e-7", "2.5 \\times 10^{-7}", True),
        ("2.5e-7", "2.6 \\times 10^{-7}", False),
        ("0.33", "\\frac13", False),
        ("101_2", "101_{2}", True),
        ("B) 12", "B", True),
        ("A", "(B)", False),
        ("4, 1", "1, 4", True),
        ("7654321", r"7,\! 654,\! 321", True),
        ("7654321", "7{,} 654{,} 321", True),
        ("7654321", "7, 654, 321", False),
        ("(5, -1, 0.5)", r"\begin{pmatrix} 5 \\ -1 \\ \frac12 \end{pmatrix}", True),
        (r"\begin{bmatrix}5\\[2pt]-1\\3\\\end{bmatrix}", "[5, -1, 3]", True),
        (r"\begin{bmatrix} 5 \\ 1 \end{bmatrix}", r"\begin{pmatrix} 5 \\ 1 \end{pmatrix}", True),
        ("(1, 5)", r"\begin{pmatrix} 5 \\ 1 \end{pmatrix}", False),
        ("(5, 1)", r"\begin{pmatrix} 5 \\ 1 \\ 0 \end{pmatrix}", False),
        ("(5, 1)", r"\begin{pmatrix} 5 & 0 \\ 1 & 0 \end{pmatrix}", False),
        ("\\text{yes}", "Yes", True),
        (r"12^{\text{th}}", "12", True),
        (r"12^\text{th}\text{ grade}", "12", True),
        ("2", "2nd", True),
        ("3rd", "2nd", False),
        ("n^{th}", "n", False),
    ],
)
def test_other_spellings(verify, answer, gold, same):
    assert verify(answer, gold) == same


def test_a_models_text_is_never_run_as_code(verify, tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for answer in (code, f"\\text{{{code}}}", f"\\{{{code}, 1\\}}", f"\\variable{{{code}}}"):
        assert not verify(answer, "\\sqrt{2}")
    handed_to_sympy = (
        "import sys, sympy, upturn.answers.judge as judge; judge.refuse_to_evaluate_text();"
        "print(sympy.sympify('1.5')); sympy.sympify(sys.argv[1])"
    )
    child = subprocess.run([sys.executable, "-c", handed_to_sympy, code], capture_output=True)
    assert child.stdout.startswith(b"1.5") and b"not code" in child.stderr
    assert not (tmp_path / "ran").exists()


def test_a_script_in_the_working_folder_is_not_taken_for_a_library(tmp_path, monkeypatch):
    (tmp_path / "sympy.py").write_text("raise SystemExit('a script of the user ran')")
    monkeypatch.chdir(tmp_path)
    with closing(Verifier()) as verifier:
        assert verifier(r"\sqrt{8}", r"2\sqrt{2}")
