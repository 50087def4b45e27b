"""From a response to a verdict, by kind of answer. Near misses stand beside each."""

import itertools
import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from upturn.answers.extract import extract
from upturn.answers.groups import Groups
from upturn.answers.verify import Verifier
from upturn.lab.questions.cells import gold_of
from upturn.lab.questions.reading import read_questions
from upturn.lab.questions.tables import Row

# A response, the gold answers that it meets, and those that it must not.
KINDS = {
    "identities": [
        (r"\boxed{(y-2)(y+2)}", ["y^2-4"], ["y^2+4", "x^2-4"]),
        (r"\boxed{\sec^2 x - 1}", [r"\tan^2 x"], [r"\cot^2 x"]),
        (r"\boxed{2\sin t\cos t}", [r"\sin(2t)"], [r"\cos(2t)"]),
        (r"\boxed{\frac{1}{a}-\frac{1}{b}}", [r"\frac{b-a}{ab}"], [r"\frac{a-b}{ab}"]),
        (r"\boxed{\sqrt{x^2}}", ["|x|"], ["x"]),
        (r"\boxed{yx}", ["xy"], ["xz"]),
        (r"\boxed{0.5x}", [r"\frac{x}{2}"], [r"\frac{x}{3}"]),
        (r"\boxed{y = 2x + 1}", ["4x-2y+2=0", "2x+1"], ["4x-2y+1=0", "1"]),
    ],
    "stated formulas": [
        ("The answer is 2√5.", [r"2\sqrt{5}", r"\sqrt{20}"], ["2", "5"]),
        ("Answer: 3*sqrt(2)/2", [r"\frac{3\sqrt2}{2}"], ["3"]),
        ("So the answer is 2^10.", ["1024"], ["2", "10"]),
        ("The answer is 3π/4 radians.", [r"\frac{3\pi}{4}"], ["3", "0.75"]),
        ("The answer is x² + 2x + 1, by expanding.", ["(x+1)^2"], ["1", "2"]),
        ("The answer is 2n + 1 because each step adds 2.", ["1+2n"], ["2", "1"]),
        ("The answer is 1.5 x 10^3.", ["1500"], ["1.5"]),
        ("The answer is 6.02×10²³.", ["6.02e23"], ["6.02"]),
        ("The answer is 3 + 4i.", ["4i+3"], ["3"]),
        ("The answer is 5!.", ["120"], ["5"]),
        ("The answer is 2½.", ["2.5"], ["2"]),
        ("The answer is 2 1/2 cups.", ["2.5"], ["2"]),
        ("The answer is 2x + y = 7.", ["y = 7 - 2x"], ["2x+y=8", "2"]),
        (r"The answer is \(x - y + 1 = 0\).", ["y=x+1"], ["0", "1"]),
        ("The answer is x = 5.", ["5", "x=5"], ["y=5", "6"]),
        ("The answer is x > 3.", [r"x > 3"], ["3", "x < 3"]),
        ("The answer is 3:4.", ["3:4"], ["3", "4:3"]),
        ("So it is 6√3.", [r"6\sqrt{3}"], ["3", "6"]),
        (r"\boxed{2\sqrt(x+1)}", [r"2\sqrt{1+x}"], [r"2\sqrt{x}+1"]),
    ],
    "stated numbers": [
        ("The answer is **72** (48 + 24).", ["72"], ["48"]),
        ("The answer is 72, since 48 + 24 = 72.", ["72"], ["48"]),
        ("The answer is 48 clips + 24 clips = 72 clips.", ["72"], ["48"]),
        ("30 * 4 = 120.\nFinal answer: In 4 weeks he earns $120.", ["120"], ["4"]),
        ("The answer is 72, 48 in April and 24 in May.", ["72"], ["72, 48"]),
        ("Answer: 1/2 or 0.5", ["0.5"], ["1"]),
        ("The answer is 5 a day.", ["5"], ["5a"]),
        ("The answer is 5. This answer is consistent with step 2.", ["5"], ["2"]),
        ("The answer is as follows.\nShe has 9.", ["9"], ["as follows"]),
        ("**Final Answer**\n\n42\n\nIt took 3 steps.", ["42"], ["3"]),
        ("The answer is -$7.50.", ["-7.5"], ["7.5"]),
        ("The answer is 4:30 PM.", ["4:30"], ["4", "4:30 am"]),
        ("#### 30 pencils\n" + "It holds in 2 ways. " * 300, ["30"], ["2"]),
    ],
    "lists and pairs": [
        ("The answer is (-1, 1/2).", [r"(-1,\frac12)"], ["-1", r"(\frac12,-1)", "[-1,1/2]"]),
        ("The answer is 2, 3, and 5.", ["5, 3, 2"], ["2", "2, 3"]),
        ("The answer is x = 1 or x = -1.", ["-1, 1", r"\pm 1"], ["1", "-1"]),
        ("The answer is $2$ and $3$.", ["3,2"], ["2"]),
        ("The answer is [0, 5).", ["[0,5)"], ["(0,5)", "0"]),
        ("The answer is 1,250.", ["1250"], ["1, 250"]),
        (r"\boxed{[1, 2, 3]}", [[1, 2, 3]], [[3, 2, 1], [1, 2]]),
        (r"\boxed{(2, 9)}", [[2, 9]], [[9, 2], "[2, 9]"]),
        (r"\boxed{2, 9}", [[2, 9], ["9", "2"]], [[9, 2]]),
        (r"\boxed{[[1, 2], [3, 4]]}", [[[1, 2], [3, 4]]], [[[1, 3], [2, 4]]]),
    ],
    "letters": [
        ("The answer is D since the rest float.", ["D", "(D)"], ["A"]),
        ("The answer is A because it is light.", ["A"], ["B"]),
        ("The answer is b.", ["B"], ["C"]),
        ("Answer: **(c)** 12", ["C"], ["12"]),
        (r"The answer is $\text{E}$.", ["E"], ["A"]),
        ("The correct option is B - the otter.", ["B"], ["A"]),
        ("The answer is option C.", ["C"], ["A"]),
        ("b", ["B"], ["A"]),
        ("**A.**", ["A"], ["B"]),
        ("B) 12 legs", ["B"], ["12"]),
        ("C, because 2 of them sink.", ["C"], ["2"]),
        ("Only 1 is a mammal.\n\nB", ["B"], ["1"]),
        ("So option B is correct.", ["B"], ["A"]),
        ("The answer is A and C.", ["AC", "C, A"], ["A", "C"]),
        ("The answer is (a) and (c).", ["A, C"], ["A"]),
        ("Of 3, one is.\n#### B", ["B"], ["3"]),
        ("The answer is B or C.", [], ["B", "C"]),
        ("A. Mix it.\nB. Bake it.", [], ["A", "B"]),
    ],
    "tags": [
        ("<answer>\n42\n</answer> in 3 steps", ["42"], ["3"]),
        ("<answer>1</answer> No. <ANSWER>New York</ANSWER>", ["new york"], ["1", "York"]),
        (r"<answer>The answer is $\frac12$.</answer>", ["0.5"], ["1"]),
        ("Step 2 gives it. <answer>(a)", ["A"], ["2"]),
        ("<|begin_of_box|>7<|end_of_box|> of 9", ["7"], ["9"]),
    ],
    "languages": [
        ("La réponse est 12, en 3 étapes.", ["12"], ["3"]),
        ("Respuesta final: C", ["C"], ["A"]),
        ("Die Antwort lautet 7. Das waren 2 Schritte.", ["7"], ["2"]),
        ("Ответ: 15\nЗа 2 шага.", ["15"], ["2"]),
        ("答案是B。共3步。", ["B"], ["3"]),
        ("答案：-6度", ["-6"], ["6"]),
        ("答えは12です。", ["12"], ["1"]),
        ("정답은 D입니다.", ["D"], ["A"]),
        ("Tak 2 z nich.\nAtsakymas: A", ["A"], ["2"]),
    ],
    "words": [
        ("The answer is the Pacific Ocean, as it is largest.", ["Pacific Ocean"], ["Pacific"]),
        ("Answer: pear apple", ["pear apple"], ["apple pear", "pear"]),
        ("The answer is Apollo 11.", ["Apollo 11"], ["Apollo 13"]),
        ("The answer is Mrs. Hilt.", ["Mrs. Hilt"], ["Mrs"]),
        ("Step 1 fails. So the answer is invalid.", ["invalid"], ["valid", "1"]),
        ("The answer is **Zürich**.", ["Zurich"], ["Munich"]),
        ("The answer is five.", ["5"], ["4"]),
        (r"\boxed{\text{listen}}", ["Listen"], ["silent"]),
        ("The answer is no, it is not.", [False], [True]),
        ("No.", [False, "no"], [True, "on"]),
        ("The answer is true.", [True, "Yes"], [False]),
        (r"\boxed{NYC}", [{"value": "New York", "aliases": ["NYC"]}], [{"value": "NY"}]),
    ],
    "units and scales": [
        (r"\boxed{5\text{ kg}}", ["5", r"5 \text{ kilograms}"], [r"5\text{ g}"]),
        ("The answer is 5 hours.", ["5", "5 hr"], [r"5\text{ minutes}"]),
        (r"\boxed{864\text{ square inches}}", [r"864 \mbox{ inches}^2", "864"], ["864 inches"]),
        (r"\boxed{12 \text{ apples}}", ["12"], ["13"]),
        (r"\boxed{1.5\text{ billion}}", ["1500000000", "1500 million"], ["1.5"]),
        ("The answer is $3 million.", ["3000000"], ["3"]),
        (r"\boxed{50\%}", ["0.5", "50", r"\frac12"], ["5", "0.5%"]),
        ("The answer is 12.5%.", ["0.125", "12.5"], ["1.25"]),
        (r"\boxed{90^\circ}", ["90", r"90\text{ degrees}"], ["45"]),
        (r"\boxed{2e-1}", ["0.2", "-1 + 2e"], ["2"]),
        (r"\boxed{2e - 1}", ["2e-1"], ["0.2"]),
    ],
    "float noise": [
        (r"\boxed{3.3}", ["3.3000000000000003", 3.3000000000000003], ["3.3000003"]),
        (r"\boxed{58}", ["57.99999999999999"], ["57.9999"]),
        (r"\boxed{100000000000000}", [], ["100000000000001"]),
    ],
}


@pytest.fixture(scope="module")
def verify():
    with closing(Verifier(time_limit=60)) as verifier:
        yield verifier


def is_right(verify, response, gold):
    answer = extract(response)
    return verify(answer and answer.text, gold_of(gold, Row("a test", {})))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_and_its_near_misses(verify, kind):
    verify.undecided.clear()
    mistakes = [
        (response[:80], extract(response), gold)
        for response, right, wrong in KINDS[kind]
        for gold in [*right, *wrong]
        if is_right(verify, response, gold) != (gold in right)
    ]
    assert not mistakes
    assert not verify.undecided


@pytest.mark.parametrize("name", ["grading", "grading_more", "grading_formats"])
def test_the_shared_cases(shared, upturn_command, name):
    path = shared / f"cases/{name}.jsonl"
    cases = map(json.loads, path.read_text().splitlines())
    verdicts = map(json.loads, upturn_command("grade", path, "--json")[1].splitlines())
    assert not [
        (case["why"], verdict)
        for case, verdict in zip(cases, verdicts, strict=True)
        if verdict["correct"] != case["correct"]
        or bool(verdict["undecided"]) != ("huge power" in case["why"])
    ]


@pytest.mark.parametrize(
    ("response", "source"),
    [
        (r"So \boxed{4}.", "boxed"),
        ("The answer is 4.", "stated"),
        ("4", "stated"),
        ("<answer>4</answer>", "tagged"),
        ("She has 4 left.", "guessed"),
    ],
)
def test_an_answer_says_how_it_was_found(response, source):
    answer = extract(response)
    assert (answer.text, answer.source) == ("4", source)


def test_every_benchmarks_gold_equals_itself_when_boxed(shared, verify):
    verify.undecided.clear()
    for path in (shared / "data/benchmarks").rglob("*.*"):
        golds = {question.gold for question in read_questions(str(path)).questions} - {""}
        # One is published with a brace missing, so no box can hold it.
        unequal = [g for g in golds if not is_right(verify, f"\\boxed{{{g}}}", g)]
        assert [g.count("{") - g.count("}") for g in unequal] == [1] * ("deepscaler" in path.name)
    assert not verify.undecided


def test_equal_answers_are_one_vote_in_either_order_and_are_judged_once(verify, monkeypatch):
    groups = [["1/2", "0.5", r"\frac{1}{2}", r"\frac{\sqrt{4}}{4}"], ["1<x<2", "(1,2)"], ["B", "b"]]
    pairs = [(a, b, one is other) for one in groups for other in groups for a in one for b in other]
    assert not [(a, b) for a, b, together in pairs if verify.same(a, b) != together]
    monkeypatch.setattr(verify._judge, "_ask", None)
    assert all(verify.same(a, b) == together for a, b, together in pairs)


def term(coefficient, power):
    return f"{coefficient:+}" + ["", "x", "x^2", "x^{3}"][power]


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(-9, 9)), min_size=1, max_size=3), st.data()
)
def test_a_polynomial_is_itself_in_any_form_and_no_other(verify, factors, data):
    coefficients = [1]
    for slope, constant in factors:
        shifted = zip([*coefficients, 0], [0, *coefficients], strict=True)
        coefficients = [constant * same + slope * lower for same, lower in shifted]
    order = data.draw(st.permutations(range(len(coefficients))))

    def written(values):
        return "".join(term(values[power], power) for power in order).lstrip("+")

    factored = "".join(f"({slope}x{constant:+})" for slope, constant in factors)
    expanded = "".join(term(c, power) for power, c in enumerate(coefficients)).lstrip("+")
    changed = coefficients.copy()
    changed[data.draw(st.sampled_from(order))] += data.draw(st.sampled_from([-2, -1, 1, 3]))
    verify.undecided.clear()
    assert verify(factored, expanded) and verify(written(coefficients), factored)
    assert not verify(written(changed), factored) and not verify.undecided


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("The answer is 6</s>", "6", "7"),
        ("The answer is (B)<｜end▁of▁sentence｜>\n", "B", "C"),
        ('```json\n{"steps": "2 + 3 = 5, so 9", "finalAnswer": 0.50}\n```', "1/2", "9"),
        ('Here: {"result": {"value": "x^2+1"}, "confidence": 1}', "1+x^2", "1"),
        ('{"reasoning": "not \\\\boxed{3}", "answer": ["2", "9"]}', "9, 2", "3"),
        ('{"answer": "\\frac{1}{2}"}', "0.5", "2"),
        ('{"answer": "Paris", "confidence": 0.9}', "paris", "0.9"),
        ('{"answer": "She has 12 apples left."}', "12", "13"),
        ('{"total": 42}', "42", "4"),
        ("So $x = \\boxed{-1}$, $x = \\boxed{2}$, or $x = \\boxed{5}$.", "5, 2, -1", "5"),
        ("\\[\\boxed{3} \\quad \\text{and} \\quad \\boxed{4}\\]", "3, 4", "4"),
        ("It is \\boxed{4}, or rather \\boxed{5}.", "5", "4, 5"),
        ("So x is \\boxed{2}, and thus the area is \\boxed{9}.", "9", "2, 9"),
        ("It is \\boxed{0.5} or \\boxed{\\frac12}.", "1/2", "2"),
        ("\\boxed{-2 \\le x < 7}", "[-2,7)", "(-2,7)"),
        ("\\boxed{\\text{She earns \\$}360\\text{ in all}}", "360", "36"),
        ("\\boxed{\\text{It is not } 12}", None, "12"),
        ("\\boxed{\\text{Any multiple of } 3}", None, "3"),
        ("It is \\boxed{7}, in the \\boxed{...} format.", "7", "8"),
        ("\\boxed{\\text{B) } \\frac{3}{4}}", "0.75", "3"),
    ],
)
def test_answers_as_served_models_give_them(verify, response, right, wrong):
    assert not is_right(verify, response, wrong)
    assert right is None or is_right(verify, response, right)


@pytest.mark.parametrize(
    ("rest", "reason", "answer"),
    [
        ("</think>First add 3 and", "length", "12"),
        ("</think>First add 3 and", None, "12"),
        ("</think>So it is \\boxed{1", "length", "12"),
        ("</think>The answer is 1", "length", "12"),
        ("</think>", "length", "12"),
        ("</think>No, \\boxed{13}, since 3 and", "length", "13"),
        ("</think>She has 15 left.", None, "15"),
        ("Wait, 3 and", "length", None),
    ],
)
def test_a_box_in_ended_thinking_stands_if_the_reply_is_cut_off(
    upturn_command, tmp_path, rest, reason, answer
):
    row = {"response": "<think>It is \\boxed{12}.\n" + rest, "answer": 1, "finish_reason": reason}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert (
        json.loads(upturn_command("grade", tmp_path / "a.jsonl", "--json")[1])["extracted"]
        == answer
    )


def test_votes_group_alike_in_every_order_and_no_group_holds_unequal_answers(verify):
    found = set()
    for answers in itertools.permutations(["7", "50%", "0.5", "50", "1/2"]):
        groups = Groups(verify.same)
        for answer in answers:
            groups.add(answer)
        found.add(frozenset(map(frozenset, groups.all)))
    assert found == {frozenset(map(frozenset, [["7"], ["50"], ["0.5", "1/2", "50%"]]))}
