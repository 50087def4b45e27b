import csv
import io
import json
from functools import partial

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from upturn.core.errors import InputError
from upturn.lab.questions.reading import Question, in_fixed_order, read_questions


def read(tmp_path, content, suffix="jsonl"):
    path = tmp_path / f"questions.{suffix}"
    path.write_bytes(content.encode())
    return read_questions(str(path)).questions


@pytest.mark.parametrize(
    ("row", "gold"),
    [
        ({"question": "Q", "answer": "2 + 3 = <<2+3=5>>5\n#### 5"}, "5"),
        ({"Problem": "Q", "solution": "So $\\boxed{\\frac{1}{2}}$."}, "\\frac{1}{2}"),
        ({"input": "Q", "target": 1e-05}, "0.00001"),
        ({"prompt": "Q", "answer": 0}, "0"),
        ({"question": "Q", "solution": "long", "final_answer": ["7"]}, "7"),
    ],
)
def test_usual_columns(tmp_path, row, gold):
    assert read(tmp_path, "\ufeff" + json.dumps(row) + "\r\n\r\n") == [Question("Q", gold)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no questions"),
        ('{"question": "Q", "answer": 1}\n{"question"', "line 2"),
        ('{"text": "Q", "answer": 1}', "no question column.*found text"),
        ('{"question": " ", "answer": 1}', "line 1.*is empty"),
        ('{"question": "Q", "choices": ["1", "2"], "answer": 1}', "option's letter"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_name_the_place_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_the_order_ignores_row_order_gold_and_repeats():
    questions = [Question(f"Q {n}", str(n)) for n in range(20)]
    altered = [Question(question.text, "0") for question in reversed(questions)]
    ordered = in_fixed_order([*altered, Question("Q  3 ", "0")])
    assert [q.text for q in ordered] == [q.text for q in in_fixed_order(questions)]


def test_gsm8k_by_name_asks_for_the_pinned_revision(shared, tmp_path, monkeypatch):
    """The Hub is a double here, serving a local copy in the Hub's format."""
    source = shared / "data/gsm8k/train.jsonl"
    rows = [json.loads(line) for line in source.read_text().split("\n") if line]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    calls = []

    def download(*arguments, **options):
        calls.append((*arguments, options["repo_type"], len(options["revision"])))
        return tmp_path / "train.parquet"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    named = read_questions("gsm8k").questions
    assert calls == [("openai/gsm8k", "main/train-00000-of-00001.parquet", "dataset", 40)]
    assert named == read_questions(str(source)).questions
    assert len(named) == 7473
    assert all(question.gold.replace(",", "").lstrip("-").isdigit() for question in named)


def test_a_file_on_the_hub_is_read_and_its_commit_recorded(tmp_path, monkeypatch):
    commit, repository = "ab" * 20, tmp_path / "datasets--owner--sums"
    file = repository / "snapshots" / commit / "data/test.jsonl"
    file.parent.mkdir(parents=True)
    file.write_text('{"problem": "A?", "answer": 1}')
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    from_cache = partial(huggingface_hub.hf_hub_download, cache_dir=tmp_path, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", from_cache)
    for name in ("sums", f"sums@{commit}"):
        found = read_questions(f"hf://datasets/owner/{name}/data/test.jsonl")
        assert (found.questions, found.provenance["revision"]) == ([Question("A?", "1")], commit)
    with pytest.raises(InputError, match=r"Cannot download other\.jsonl of owner/sums"):
        read_questions("hf://datasets/owner/sums/other.jsonl")
    with pytest.raises(InputError, match="write hf://datasets/OWNER"):
        read_questions("hf://datasets/owner/sums")


@pytest.mark.parametrize(
    "content",
    [
        'question,answer\n"A, b; c?",1.5\nD?,2\n',
        '\ufeffMy questions;\r\n\r\nQuestion ;ANSWER\r\n"A, b; c?";1.5\r\n;\r\nD?;2',
        "Answer\tProblem\t\n1.5\tA, b; c?\t\n2\tD?\n",
    ],
)
def test_a_spreadsheet_export_reads_as_a_clean_file(tmp_path, content):
    assert read(tmp_path, content, "csv") == [Question("A, b; c?", "1.5"), Question("D?", "2")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question;answer\nQ;1,250", "line 2.*decimal comma"),
        ("question,answer\nA, b?,1", "line 2 has more cells"),
        ("question,answer,answer\nQ,1,2", "twice"),
        ("question,answer\nQ,(7)", "line 2.*negative"),
        ("question,answer\nQ,7-", "line 2.*negative"),
        ("question,answer\nQ,7\nTotal,7", "line 3.*total"),
        ('question,answer\n"Q,1\nR,2', "unexpected end"),
    ],
)
def test_an_ambiguous_spreadsheet_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, "csv")


def test_repeats_and_empty_answers_are_kept_and_reported(tmp_path, caplog):
    questions = read(tmp_path, "question,answer\nQ,1\nQ,1\nR,\n", "csv")
    assert (len(questions), in_fixed_order(questions)) == (3, [Question("Q", "1")])
    assert "1 rows repeat an earlier question, and 1 have no answer" in caplog.text


def test_every_published_benchmark_reads_whole(shared):
    read = {}
    for path in (shared / "data/benchmarks").rglob("*.*"):
        read[path.name] = read_questions(str(path)).questions
        is_table = path.suffix == ".parquet"
        rows = pyarrow.parquet.read_table(path) if is_table else path.read_bytes().splitlines()
        assert len(read[path.name]) == len(rows)
        empty = sum(not question.gold for question in read[path.name])
        assert empty == (path.name == "deepscaler_sub.parquet")  # which is published with one
    assert all("\nE) " in q.text and q.gold in "ABCDE" for q in read["aqua.jsonl"])
    assert read["asdiv.jsonl"][0].gold == "9"
    story = json.loads((shared / "data/benchmarks/svamp.jsonl").read_bytes().splitlines()[0])
    assert read["svamp.jsonl"][0].text == f"{story['Body']} {story['Question']}"


cells = st.text(st.sampled_from('ab ,;"\t\n€\u2028='), min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(cells, st.integers()), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_every_format_gives_back_the_rows_that_were_written(tmp_path, pairs, delimiter):
    expected = [Question(text, str(gold)) for text, gold in pairs]
    rows = [{"question": text, "answer": gold} for text, gold in pairs]
    sheet = io.StringIO()
    csv.writer(sheet, delimiter=delimiter).writerows([("question", "answer"), *pairs])
    assert read(tmp_path, sheet.getvalue(), "csv") == expected
    assert read(tmp_path, json.dumps(rows, indent=1), "json") == expected
    assert read(tmp_path, "\n".join(json.dumps(r, ensure_ascii=False) for r in rows)) == expected


@given(st.text(st.sampled_from('{}[]":,;\n\x00 1')), st.sampled_from(["csv", "json", "parquet"]))
def test_any_content_is_read_or_refused_with_a_message(tmp_path, noise, suffix):
    for content in (noise, f"question,answer\n{noise}", f'{{"question": "Q", "answer": {noise}}}'):
        try:
            assert all(question.text for question in read(tmp_path, content, suffix))
        except InputError as error:
            assert "questions." in str(error)
