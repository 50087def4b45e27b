"""End to end on SmolLM2-135M-Instruct, with the default engine."""

import sys
from functools import partial

import openai
import pytest
from support.servers import real_server
from test_serve import streamed
from test_workflow import lines, write_rows

import upturn
from upturn.corrector.opening import default_heads
from upturn.engines.checkpoint import Checkpoint
from upturn.paper.saved import SavedHeads
from upturn.strategies.choose import Choice

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.real
def test_train_evaluate_ask_and_serve(tmp_path):
    rows = [
        {"question": f"What is {a} + {b}?", "answer": a + b}
        for a in (2, 3, 47, 68)
        for b in (1, 2, 5, 859)
    ]
    settings = {
        "data": write_rows(tmp_path / "sums.jsonl", rows),
        "model": MODEL,
        "train_examples": 10,
        "eval_examples": 2,
        "max_tokens": 64,
        "cut_unit": "line",
        "policy": "actions",
        "rescue_rollouts": 4,
        "controls": ["best_by_logprob", "turn_after"],
        "threshold": 1,
    }
    result = upturn.run({**settings, "output": tmp_path / "run"})
    assert result["provenance"]["work"]["new_tokens"] > 0
    assert len(result["provenance"]["reasoner"]["revision"]) == 40
    assert result["strategies"]["turn_after"]["corrections"] == 4
    assert any(record["correct"] for record in lines(tmp_path / "run/rollouts.jsonl"))

    again = upturn.run({**settings, "output": tmp_path / "again"})
    assert again["provenance"]["work"]["new_tokens"] == 0
    assert again["strategies"] == result["strategies"]

    with upturn.Corrector.from_pretrained(
        tmp_path / "run", temperature=0, threshold=0
    ) as corrector:
        response = corrector.ask("What is the capital of France?")
    assert "Paris" in response.text

    command = [sys.executable, "-m", "upturn", "serve", "--heads", tmp_path / "run"]
    with real_server(command, tmp_path / "log") as url:
        create = partial(
            openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create,
            model=MODEL,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
        )
        reply = create()
        assert "Paris" in reply.choices[0].message.content
        chunks = list(
            create(stream=True, max_completion_tokens=3, extra_body={"upturn": {"enabled": False}})
        )
        assert reply.choices[0].message.content.startswith(streamed(chunks))
        assert streamed(chunks) and chunks[-1].choices[0].finish_reason == "length"
    assert "France" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("name", "model", "weights"),
    [
        ("default", "SmolLM2-1.7B-Instruct", "model.safetensors"),
        ("paper", "SmolLM2-1.7B-Instruct", "model.safetensors"),
        ("thinking-paper", "SmolLM3-3B", "model-00001-of-00002.safetensors"),
    ],
)
def test_built_in_heads_load_and_name_their_pinned_models(name, model, weights):
    card = SavedHeads.load(name).card
    assert card.recipe.model.startswith(f"HuggingFaceTB/{model}@")
    assert card.training["provenance"]["reasoner"]["files_sha256"][weights]


@pytest.mark.real
def test_the_default_heads_are_used_only_when_correct_is_named(tiny_model):
    relative = "HuggingFaceTB/SmolLM2-135M-Instruct"
    correct, vote = Choice.of("correct"), Choice.of("vote")
    assert default_heads([vote, correct], relative, False) == "default"
    assert default_heads([vote], relative, False) is None
    assert default_heads([correct], tiny_model, False) is None


@pytest.mark.real
def test_a_probe_ends_soon_after_its_box_however_that_is_closed():
    checkpoint = Checkpoint.open("HuggingFaceTB/SmolLM2-135M-Instruct")
    ends = set(checkpoint.formula_end_ids)
    for pieces, stops in ((["}$"], True), (["}", "$."], True), (["\\$", "3.5", "}"], False)):
        ids = {token for piece in pieces for token in checkpoint.tokenizer.encode(piece)}
        assert bool(ends & ids) == stops
