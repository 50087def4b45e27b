"""What stands in for a heavy library in the base install, against that library; and files."""

from contextlib import closing
from datetime import date

import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from support import tiny

from upturn import InputError
from upturn.core.beta import beta_cdf, beta_quantile
from upturn.core.files import JsonLines

SHAPES = st.floats(0.1, 5000)


@given(SHAPES, SHAPES, st.floats(0, 1))
def test_the_beta_distribution_is_scipys(a, b, x):
    assert beta_cdf(a, b, x) == pytest.approx(scipy.stats.beta.cdf(x, a, b), abs=1e-9)
    assert beta_quantile(a, b, 0.8) == pytest.approx(scipy.stats.beta.ppf(0.8, a, b), abs=1e-9)


def test_every_published_template_renders_and_encodes_as_in_transformers(shared):
    messages = [
        {"role": "user", "content": "Is 1 < 2? 数学 🦆"},
        {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."},
        {"role": "user", "content": "Why?"},
    ]
    for file in sorted((shared / "data/chat_templates").glob("*.jinja")):
        theirs = tiny.make_tokenizer(file.read_text(), markers=["<think>"], bos="<s>")
        ours = tiny.saved(theirs)
        for options in ({}, {"enable_thinking": False}):
            text = ours.render(ours.chat_template, messages, date.today(), options)
            assert text == theirs.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **options
            )
            assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
            assert ours.decode(ours.encode(text)) == text


def test_a_file_of_lines_has_one_writer_at_a_time(tmp_path):
    with closing(JsonLines(path := tmp_path / "a.jsonl")) as first:
        first.append({"a": 1})
        with pytest.raises(InputError, match="Another command is writing"):
            JsonLines(path, fresh=True)
    with closing(JsonLines(path)) as second:
        second.append({"a": 2})
    assert path.read_text() == '{"a": 1}\n{"a": 2}\n'


@pytest.mark.parametrize(
    ("last", "kept"), [('{"a": 2}', '{"a": 2}\n'), ("a note", "a note\n"), ('{"a": [2', "")]
)
def test_only_a_torn_line_of_its_own_is_replaced(tmp_path, last, kept):
    (path := tmp_path / "a.jsonl").write_text('{"a": 1}\n' + last)
    with closing(JsonLines(path)) as file:
        list(file.lines(b'{"a": '))
        file.append({"a": 3})
    assert path.read_text() == '{"a": 1}\n' + kept + '{"a": 3}\n'
