import json
import logging
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny
from support.scripted import ScriptedEngine
from support.untrained import corrector_of, reading

from upturn import Corrector, InputError
from upturn.answers.verify import Verifier
from upturn.core.config import CONTROLS, Config, Recipe
from upturn.engines.protocol import Chunk
from upturn.engines.tokens.episode import REVISION_NOTE
from upturn.engines.tokens.trace import draft_of
from upturn.lab.runs.comparison import compare
from upturn.lab.runs.plan import make_plan
from upturn.lab.runs.summary import summarize
from upturn.paper.cuts import Rollout

TURN = "<|im_end|>\n<|im_start|>user\nResolve this concisely.<|im_end|>\n<|im_start|>assistant\n"


def answer(heads, first, ending="The answer is 2.", **changes):
    engine = ScriptedEngine(lambda prompt, _: ending if "Resolve" in prompt else first)
    with Corrector.from_pretrained(
        heads, engine=engine, **{"threshold": 1, **changes}
    ) as corrector:
        return corrector.ask("Why?"), engine


def test_a_correction_keeps_the_ids_inserts_the_turn_and_spends_the_rest_of_the_budget(tiny_heads):
    # Spelt in a way that encoding the text again would not reproduce.
    kept = tiny.encode("It is 5.") + tiny.encode("\n") * 2
    first = kept + tiny.encode("The answer is 1.")
    response, engine = answer(tiny_heads, first)
    assert (response.original_answer, response.answer) == ("1", "2")
    assert (response.corrected, response.action, response.cut) == (True, "turn", len(kept))
    assert response.text == "It is 5.\n\nThe answer is 2."
    assert response.rounds[0].dropped_text == "The answer is 1."
    assert engine.requests[1].prompt_ids == (*response.prompt_ids, *kept, *tiny.encode(TURN))
    assert engine.requests[1].max_tokens == 120 - len(kept)
    assert response.usage.generated_tokens == len(first) + 1 + len(response.suffix_ids)
    assert response.usage.prompt_tokens == len(response.prompt_ids) + len(response.turn_ids)


def test_the_kept_text_does_not_answer_for_the_new_turn(tiny_heads):
    response, _ = answer(tiny_heads, "The answer is 1.\n\nReally.", ending="Quite so.")
    assert (response.corrected, response.answer) == (True, None)
    assert response.text == f"The answer is 1.\n\n{REVISION_NOTE}Quite so."


def test_a_cut_in_thinking_closes_the_block_and_an_unfinished_trace_scores_zero(tiny_heads):
    response, _ = answer(tiny_heads, "<think>Is it 4?\n\n" + "no " * 99, threshold=0.4)
    assert (response.original_finish_reason, response.gate_score) == ("length", 0)
    assert tiny.decode(response.turn_ids) == "\n</think>\n\n" + TURN
    assert response.text == "<think>Is it 4?\n\n\n</think>\n\nThe answer is 2."


@pytest.mark.parametrize(
    ("first", "changes", "reason"),
    [
        ("A.\n\nThe answer is 1.", {"threshold": 0}, "gate_passed"),
        ("The answer is 1.", {}, "no_paragraph_break"),
        ("", {}, "no_paragraph_break"),
        ("A.\n\nThe answer is 1.", {"max_tokens": 480}, "no_room_for_turn"),
        ((9999, *tiny.encode("A.\n\nThe answer is 1.")), {}, "unknown_token"),
    ],
)
def test_the_original_stands_and_the_record_says_why(tiny_heads, first, changes, reason):
    response, engine = answer(tiny_heads, first, **changes)
    assert (response.corrected, response.reason, len(engine.requests)) == (False, reason, 1)
    assert response.answer == response.original_answer


def test_cuts_come_before_a_padding_id(tiny_heads):
    first = (*tiny.encode("A.\n\nB"), 9999, *tiny.encode("!\n\nThe answer is 1."))
    response, engine = answer(tiny_heads, first)
    assert [option["cut"] for option in response.options] == [2]
    assert 9999 not in engine.requests[1].prompt_ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_tokens": 600}, r"600 tokens.*512-token context"),
        ({"max_tokens": 500}, r"budget of 500.*512-token context"),
        ({"gate": "linear"}, "needs new heads"),
        ({"token_price": 1}, "needs policy"),
        ({"treshold": 0.5}, "treshold: no such setting"),
    ],
)
def test_bad_settings_are_named(tiny_heads, changes, message):
    with pytest.raises(InputError, match=message):
        answer(tiny_heads, "", **changes)


def test_another_encoder_is_refused_and_another_reasoner_warned_of(tiny_heads, tmp_path, caplog):
    other = str(tiny.save_model(tmp_path / "other", seed=1))
    with pytest.raises(InputError, match="trained on the encoder"):
        answer(tiny_heads, "", encoder=other)
    with caplog.at_level(logging.WARNING):
        assert answer(tiny_heads, "The answer is 1.", model=other)[0].answer == "1"
    assert "may not transfer" in caplog.text


def test_damaged_or_newer_heads_are_refused(tiny_heads, tmp_path):
    folder = shutil.copytree(tiny_heads, tmp_path / "heads")
    (folder / "heads.safetensors").write_bytes(b"half")
    with pytest.raises(InputError, match="damaged"):
        answer(folder, "")
    (folder / "heads.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        answer(folder, "")


def test_ask_many_answers_in_order_as_ask_would(tiny_heads):
    questions = [f"Add {n} and 7." for n in range(100, 110)]
    with Corrector.from_pretrained(tiny_heads, engine=ScriptedEngine()) as corrector:
        assert corrector.ask_many(questions) == [corrector.ask(question) for question in questions]
        for bad in (" ", "x" * 10**7):
            with pytest.raises(InputError):
                corrector.ask(bad)


@pytest.fixture(scope="module", params=["tokens", "characters"])
def read(request, tiny_model, tmp_path_factory):
    encoder = tiny_model
    if request.param == "characters":
        other = tiny.make_tokenizer(merges=[("a", "b"), ("Ġ", "a"), ("Ċ", "Ċ")])
        encoder = str(tiny.save_model(tmp_path_factory.mktemp("encoder"), tokenizer=other))
        with pytest.raises(InputError, match="does not share the vocabulary"):
            reading(Recipe(model=tiny_model, encoder=encoder))
    recipe = Recipe(model=tiny_model, encoder=encoder, encoder_alignment=request.param)
    backend, reader = reading(recipe)
    with backend.connect(ScriptedEngine()):
        yield backend.reasoner, reader


texts = st.lists(
    st.sampled_from(["a", "b", " ", "é", "7", ".\n\n", "\n", "answer is 3"]), max_size=20
)


@given(texts, texts, texts)
def test_a_cuts_feature_does_not_change_when_later_text_does(read, kept, first, second):
    reasoner, reader = read
    kept_ids = tiny.encode("a" + "".join(kept) + "b.\n\n")
    rollouts = [
        Rollout(
            reasoner,
            draft_of(
                reasoner, (1, 2), Chunk(0, (*kept_ids, *tiny.encode(rest), tiny.EOS), None, "stop")
            ),
        )
        for rest in ("a" + "".join(first), "b" + "".join(second))
    ]
    shared = sum(action.cut <= len(kept_ids) for action in rollouts[0].actions)
    one, other = (features.cuts[:shared] for features in reader.read(rollouts))
    assert shared
    assert torch.allclose(one, other, atol=1e-4 if reader.encoder.precision == "float32" else 0.1)


@settings(max_examples=25)
@given(st.integers(2, 60), st.integers(1, 3), st.floats(0, 1), st.integers(0, 999))
def test_no_strategy_passes_its_allowance(tiny_model, tmp_path, budget, group, threshold, seed):
    def rambling(prompt, rng):
        return "".join(rng.choices(["so ", ".\n\n", "4 "], k=rng.randrange(40)))

    (data := tmp_path / "why.jsonl").write_text(
        "".join(f'{{"question": "Why {n}?", "answer": "4"}}\n' for n in range(3))
    )
    variants = {
        "upturn_rounds": {"rounds": 5},
        "upturn_actions": {"policy": "actions", "rounds": 5, "keep_better": True},
    }
    settings = {"model": tiny_model, "max_tokens": budget, "threshold": threshold, "data": data}
    settings |= {"train_examples": 1, "calibration_examples": 1, "evaluation_group": group}
    config = Config(**settings, sampling_seed=seed, variants=variants, controls=["all"])
    plan = make_plan("run", config)
    with plan.backend.connect(ScriptedEngine(rambling)) as backend:
        correctors = {
            name: corrector_of(backend.following(recipe), plan.reader, seed)
            for name, recipe in plan.recipes.items()
        }
        records = list(compare(plan, correctors, Verifier()))
    for record in records:
        assert record["usage"]["generated_tokens"] <= record["allowance_tokens"]
        if record["action"] == "turn":
            assert record["cut"] + len(record["suffix_ids"]) <= budget
    for figures in summarize([records], controls=CONTROLS)["strategies"].values():
        assert figures["generated_tokens"] <= figures["allowance_tokens"] <= 2 * group * budget


def test_messages_a_response_of_ones_own_and_saving(tiny_heads, tmp_path):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Add 1 and 7."},
    ]
    engine = ScriptedEngine()
    with Corrector.from_pretrained(tiny_heads, engine=engine, threshold=1) as corrector:
        asked = corrector.ask(messages)
        assert "system\nBe brief." in tiny.decode(asked.prompt_ids)
        assert corrector.correct(messages, asked.original_ids) == asked
        assert corrector.correct(messages, "Look!\n\nIt is 3.").text == "Look!\n\nThe answer is 8."
        with pytest.raises(InputError, match="end with the user"):
            corrector.ask(messages[:1])
        corrector.save_pretrained(tmp_path / "saved")
    with Corrector.from_pretrained(tmp_path / "saved", engine=engine) as loaded:
        assert loaded.ask(messages) == asked
