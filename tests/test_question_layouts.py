"""The ways in which public data sets lay out a question, its options and its answer."""

import json

import pytest
from test_questions import read

from upturn.core.errors import InputError
from upturn.lab.questions.reading import Question, read_questions

# For each file, how its questions end, and its gold answers.
SHARED_FILES = {
    "option_columns.csv": ("?\nA) trout\nB) otter\nC) frog\nD) wasp", ["B"]),
    "passage.jsonl": (".\n\nWhich boat wins?\nA) red\nB) blue\nC) green", ["A", "B"]),
    "instruction_input.jsonl": ("numbers.\n\n6, 9", ["54"]),
    "ordered_list.json": ("list.", ["[3, 2, 1]"]),
    "gold_is_option_text.jsonl": ("B) plum\nC) kale", ["B"]),
    "float_noise.jsonl": ("?", ["7203570"]),
    "picture.json": ("?", ["6"]),
    "label_null_answer.jsonl": ("?\nA) 9\nB) 11\nC) 15", ["B"]),
    "index_answer.jsonl": ("", ["A", "D"]),
    "nested_stem.jsonl": ("cold?\nA) oven\nB) fridge", ["B"]),
    "options_object.jsonl": ("?\nA) 36\nB) 42\nC) 48", ["B"]),
    "wrapped.json": ("?", ["13", "7"]),
    "no_header.tsv": ("?", ["4", "21"]),
}
WARNINGS = {"picture.json": "1 of 1 rows need an image", "no_header.tsv": "no header"}


def rows(tmp_path, *objects):
    return read(tmp_path, "\n".join(map(json.dumps, objects)))


def test_every_shared_file_is_listed(shared):
    assert {path.name for path in (shared / "cases/files").iterdir()} == set(SHARED_FILES)


@pytest.mark.parametrize("name", SHARED_FILES)
def test_the_shared_files(shared, name, caplog):
    ending, golds = SHARED_FILES[name]
    questions = read_questions(str(shared / "cases/files" / name)).questions
    assert [question.gold for question in questions] == golds
    assert all(question.text.endswith(ending) for question in questions)
    assert len({question.id for question in questions}) == len(golds)
    assert WARNINGS.get(name, "") in caplog.text


@pytest.mark.parametrize(
    "layout",
    [
        {"choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
        {"choices": [{"label": "B", "text": "y"}, {"label": "A", "text": "x"}], "answer": "B"},
        {"options": {"a": "x", "b": "y", "c": None}, "answer": "y"},
        {"option_a": "x", "option_b": "y", "option_c": "", "label": 2},
        {"choice1": "x", "choice2": "y", "Answer": "Y"},
    ],
)
def test_other_layouts_of_options(tmp_path, layout):
    assert rows(tmp_path, {"question": "Q", **layout}) == [Question("Q\nA) x\nB) y", "B")]


def test_columns_a_and_b_are_no_options_where_gold_names_neither(tmp_path):
    assert read(tmp_path, "question,a,b,answer\nAdd.,2,3,5", "csv") == [Question("Add.", "5")]


@pytest.mark.parametrize(
    ("options", "answers", "flag", "letters"),
    [
        ("xyz", [1, 0], None, "BA"),
        ("xyz", [1, 3], None, "AC"),
        ("789", [8, 9], None, "BC"),
        ("xyz", [1, 2], "0", "BC"),
        ("xyz", [1, 2], "1", "AB"),
        ("210", [0, 1], "text", "CB"),
        ("xyz", [1, 2], None, None),
        ("210", [0, 1], None, None),
        ("xyz", [0, 3], None, None),
    ],
)
def test_a_number_as_gold_is_read_one_way_for_a_whole_file(
    tmp_path, options, answers, flag, letters
):
    path = tmp_path / "rows.json"
    path.write_text(
        json.dumps([{"question": "Q", "choices": [*options], "answer": a} for a in answers])
    )
    if letters:
        questions = read_questions(str(path), named=(None, None, flag)).questions
        assert "".join(question.gold for question in questions) == letters
    else:
        with pytest.raises(InputError, match=r"item \d.*--answer-index"):
            read_questions(str(path))


def test_gpqas_options_lie_in_an_order_that_gold_does_not_move(tmp_path):
    def question(text, right, *wrong):
        columns = {f"Incorrect Answer {n}": each for n, each in enumerate(wrong, 1)}
        return rows(tmp_path, {"Question": text, "Correct Answer": right, **columns})[0]

    asked = [question(f"Q{n}", "w", "x", "y", "z") for n in range(20)]
    assert all(f"\n{each.gold}) w" in each.text for each in asked)
    assert {each.gold for each in asked} == set("ABCD")
    assert question("Q0", "z", "w", "x", "y").text == asked[0].text


def test_a_header_in_other_words_is_not_taken_for_a_question(tmp_path):
    with pytest.raises(InputError, match="no header"):
        read(tmp_path, "Frage\tAntwort\nWie viel?\t4\n", "tsv")


def test_several_lists_of_rows_are_refused(tmp_path):
    row = [{"question": "Q", "answer": 1}]
    with pytest.raises(InputError, match="train and test"):
        read(tmp_path, json.dumps({"train": row, "test": row}, indent=1), "json")


def test_unused_columns_are_named_and_gold_is_needed_only_to_train(upturn_command, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("question,hint\nWhy?,Think.\n")
    status, output, _ = upturn_command("data", path)
    assert status == 0 and "from the columns question. Not used: hint." in output
    status, _, errors = upturn_command("train", "--data", path)
    assert status == 2 and "no answer column" in errors


def test_numbers_as_other_programs_save_them(tmp_path, caplog):
    [question] = rows(tmp_path, {"question": "Q", "choices": ["x", "y"], "answer": 0.0})
    assert question.gold == "A"
    assert read(tmp_path, "```csv\nquestion,answer\nQ,1\n```\n", "csv") == [Question("Q", "1")]
    read(tmp_path, "question\tanswer\nQ\t2,5\n", "tsv")
    assert "2,5 are read as lists" in caplog.text
    assert read(tmp_path, "question;answer\nQ;1 250,5\n", "csv") == [Question("Q", "1250.5")]


MORE_FILES = {
    "python_list_options.csv": ("?\nA) iron\nB) steam\nC) salt", ["B", "A"]),
    "numpy_list_options.csv": ("?\nA) iron\nB) steam\nC) salt\nD) oil", ["B", "A"]),
    "scored_options.jsonl": ("?\nA) Honey\nB) Milk", ["A"]),
    "other_passage_name.jsonl": ("drawer.\n\nWhere is the key?", ["drawer"]),
    "other_question_name.jsonl": ("it\nA) warms\nB) cools", ["A"]),
    "messages_column.jsonl": ("What is 2 plus 5?", ["7"]),
    "hidden_labels.jsonl": ("cold?", ["", ""]),
    "error_cell.csv": ("?", ["", "-15"]),
    "decimal_comma.csv": ("?", ["7.5"]),
}


def test_the_further_shared_files(shared, caplog):
    for path in (shared / "cases/more_files").iterdir():
        ending, golds = MORE_FILES[path.name]
        questions = read_questions(str(path)).questions
        assert [question.gold for question in questions] == golds
        assert all(question.text.endswith(ending) for question in questions)
    assert "error_cell.csv: 0 rows repeat an earlier question, and 1 have no answer" in caplog.text


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("""["it's", 'a, b']""", "A) it's\nB) a, b"),
        ("['x y'\n 'array(1)']", "A) x y\nB) array(1)"),
        ("[10 20]", "A) 10\nB) 20"),
        (
            "{'text': array(['x', 'y'], dtype=object), 'label': array(['A', 'B'], dtype=object)}",
            "A) x\nB) y",
        ),
        ("[a] x [b] y", "[a] x [b] y"),
    ],
)
def test_options_as_pandas_saves_them(tmp_path, cell, options):
    quoted = cell.replace('"', '""')
    assert read(tmp_path, f'question,choices,answer\nQ,"{quoted}",B', "csv") == [
        Question(f"Q\n{options}", "B")
    ]


@pytest.mark.parametrize(
    "cell", ["#N/A", "#REF!", "#NAME?", "#WERT!", "#¡VALOR!", "Err:502", "#####"]
)
def test_a_spreadsheets_error_is_never_gold(tmp_path, cell):
    assert [each.gold for each in read(tmp_path, f"question,answer\nQ,{cell}\nR,#1", "csv")] == [
        "",
        "#1",
    ]


def test_decimal_commas_are_read_where_they_can_mean_nothing_else(tmp_path):
    questions = read(tmp_path, "question;answer\nQ;-0,125\nR;1.234,5\nS;12,5 %", "csv")
    assert [each.gold for each in questions] == ["-0.125", "1234.5", "12.5 %"]
    with pytest.raises(InputError, match=r"line 3.*may mark thousands"):
        read(tmp_path, "question;answer\nQ;7,5\nR;1.250", "csv")


def test_text_that_is_left_out_of_a_question_is_named(tmp_path, caplog):
    rows(
        tmp_path,
        {
            "id": "a1",
            "memo": "Ivo has a key.",
            "question": "Who?",
            "answer": "Ivo",
            "solution": "It says so.",
        },
    )
    assert caplog.text.rstrip().endswith("text that is in no question: memo.")
    assert rows(tmp_path, {"question": "1 - 2?", "answer": -1}) == [Question("1 - 2?", "-1")]
