import json
import re

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import tiny

from upturn.core.config import Recipe
from upturn.engines.chat import Chat
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Chunk
from upturn.engines.tokens.reasoner import Reasoner
from upturn.engines.tokens.trace import draft_of
from upturn.engines.tokens.transcript import Boundary, Transcript
from upturn.paper.cuts import Rollout

CHAT = Chat(tiny.saved())


def boundaries(chat, ids, starts_in_think=False):
    return Transcript(chat.pieces(ids), starts_in_think, chat.thinking).boundaries()


def kept_texts(chat, ids):
    return [chat.decode(ids[: boundary.index]) for boundary in boundaries(chat, ids)]


@pytest.fixture(scope="module")
def qwen(shared):
    folder = shared / "data/tokenizers/qwen3"
    return transformers.Qwen2Tokenizer.from_pretrained(folder, eos_token="<|im_end|>")


@pytest.mark.parametrize(
    "parts",
    [
        ["It is 5", ".\n\n"],
        ["It is 5", "\n", "\n"],
        ["数€", "\n\n"],
        ["a", "\r\n \r\n"],
        ["a\n\n", "\n"],
    ],
)
def test_a_break_is_found_however_it_was_tokenized(parts):
    kept = sum(map(tiny.encode, parts), ())
    assert boundaries(CHAT, kept + tiny.encode("é, then")) == [Boundary(len(kept), False)]


def test_a_break_needs_text_on_both_sides():
    assert boundaries(CHAT, tiny.encode("\n\nOne line\nand another.\n\n")) == []
    assert boundaries(CHAT, ()) == []


def test_think_blocks_are_tracked_from_the_prompt_on():
    chat = Chat(tiny.saved(tiny.make_tokenizer(markers=["<think>", "</think>"])))
    ids = tiny.encode("a\n\nb</think>\n\nc<think>d\n\ne")
    for opened in (True, False):
        # Once the reply has begun a marker is only quoted, unless a turn was inserted.
        for has_turn in (True, False):
            found = Transcript(chat.pieces(ids), opened, chat.thinking, has_turn).boundaries()
            assert [each.in_think for each in found] == [opened, False, has_turn]


def test_no_cut_falls_inside_a_channel_header():
    text = "<|channel|>analysis<|message|>a\n\nb<|end|>"
    text += "<|start|>assistant\n\n<|channel|>final<|message|>c"
    chat = Chat(tiny.saved(tiny.make_tokenizer(markers=["<|channel|>"])))
    assert kept_texts(chat, tiny.encode(text)) == ["<|channel|>analysis<|message|>a\n\n"]


def test_qwen_writes_the_break_into_the_full_stop(qwen):
    ids = qwen.encode("The sum is 5.\n\nSo 🦆 is\n\nright")
    first, second = boundaries(Chat(tiny.saved(qwen)), ids)
    assert (ids[first.index - 1], ids[second.index - 1]) == (382, 271)


def test_every_break_of_the_longest_real_traces_is_found(qwen, shared):
    traces = [
        json.loads(line)["completion"]
        for path in (shared / "data/labelled/aime25").iterdir()
        for line in path.read_text().split("\n")
        if line
    ]
    chat = Chat(tiny.saved(qwen))
    for trace in sorted(traces, key=len)[-4:]:
        encoding = qwen(trace, return_offsets_mapping=True)
        text, ends = chat.decode(encoding.input_ids), [end for _, end in encoding.offset_mapping]
        found = boundaries(chat, encoding.input_ids)
        assert len(encoding.input_ids) > 25_000
        assert len(found) == len(re.split(r"\n\s*\n", text.strip())) - 1
        for boundary in found:
            end = ends[boundary.index - 1]
            assert re.search(r"\n\s*\n$", trace[end - 40 : end] if end > 40 else trace[:end])


@pytest.fixture(scope="module")
def reasoner(tiny_model):
    return Reasoner(Checkpoint.open(tiny_model), Recipe(), 0)


token_soup = st.lists(
    st.one_of(
        st.integers(0, len(tiny.TOKENIZER) - 1), st.sampled_from(tiny.encode("\n\na.\n\nb\n"))
    ),
    max_size=80,
)


@given(token_soup, st.integers(1, 90), st.integers(1, 150))
def test_kept_ids_are_an_exact_prefix_and_every_action_fits(reasoner, ids, max_tokens, room):
    reasoner = reasoner.following(reasoner.recipe.but({"max_tokens": max_tokens}))
    turn, prompt, reasoner.context = CHAT.turn(reasoner.recipe.instruction), (1, 2, 3), 3 + room
    trace = draft_of(reasoner, prompt, Chunk(0, tuple(ids), None, "length"))
    for action in Rollout(reasoner, trace).actions:
        whole = action.request(reasoner, trace, [0]).prompt_ids
        assert whole == (*prompt, *ids[: action.cut], *turn.ids)
        assert trace.transcript.text_before(action.cut) == CHAT.decode(ids[: action.cut])
        assert action.budget == max_tokens - action.cut > 0
        assert len(whole) - len(prompt) + action.budget <= room
