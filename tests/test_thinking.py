"""One description of a model's thinking, as cuts, glue, extraction and the server use it."""

import json
import re
from contextlib import contextmanager
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.live import serving
from support.scripted import ScriptedEngine
from support.untrained import corrector_of, reading
from test_serve import create, streamed

import upturn
from upturn.answers.extract import extract
from upturn.core.config import Recipe
from upturn.core.thinking import HARMONY, THINK, Sorter, Thinking
from upturn.corrector.corrector import Corrector
from upturn.engines.chat import Chat
from upturn.engines.decoding import Decoder
from upturn.paper.controls import control
from upturn.server.tokens.channels import REASONING

HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"]
PLAIN = (
    *("qwen2_5", "qwen3_instruct_2507", "llama3_1", "llama3_2", "gemma", "gemma3", "phi3"),
    *("phi3_5", "mistralai-Mistral-Nemo-Instruct-2407"),
)
# Its markers, who opens the block, its switch, and how its prompt ends with thinking off.
THINKERS = {
    "qwen3": (THINK, "model", "enable_thinking", "assistant\n<think>\n\n</think>\n\n"),
    "qwen3_5_think": (THINK, "prompt", "enable_thinking", "assistant\n<think>\n\n</think>\n\n"),
    "HuggingFaceTB-SmolLM3-3B": (THINK, "model", "enable_thinking", "<think>\n\n</think>\n"),
    "Qwen-QwQ-32B": (THINK, "prompt", None, "assistant\n<think>\n\n</think>\n\n"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": (THINK, "prompt", None, "<think>\n\n</think>\n\n"),
    "gptoss": (HARMONY, "model", None, "<|start|>assistant<|channel|>final<|message|>"),
}
SMOLLM3 = "HuggingFaceTB-SmolLM3-3B"
QUESTION = [{"role": "user", "content": "Why?"}]


def tokenizer_of(shared, name):
    template = (shared / f"data/chat_templates/{name}.jinja").read_text()
    markers = HARMONY_TOKENS if name == "gptoss" else []
    if name != "gptoss" and (name in THINKERS or name.startswith("qwen3")):
        markers = ["<think>", "</think>"]
    return tiny.make_tokenizer(template, markers=markers, bos="<s>")


@contextmanager
def corrector_for(folder, tokenizer, first, ending="", **settings):
    """Untrained heads on a model with this tokenizer, whose replies are scripted."""
    model = tiny.save_model(folder / "model", tokenizer=tokenizer, max_position_embeddings=4096)
    engine = ScriptedEngine(
        lambda prompt, _: ending if re.search("Resolve this|answer is:$", prompt) else first,
        tokenizer=tokenizer,
    )
    recipe = Recipe(model=str(model), **{"threshold": 1, "max_tokens": 200, **settings})
    backend, reader = reading(recipe)
    with backend.connect(engine, use_store=False):
        yield corrector_of(backend, reader).but(short_answer=True)


def sent(client, **options):
    """(reasoning, content), which a stream and a whole reply must agree on."""
    message = create(client, **options).choices[0].message
    chunks = list(create(client, stream=True, **options))
    whole = getattr(message, REASONING, ""), message.content
    assert whole == (streamed(chunks, REASONING), streamed(chunks))
    return whole


def test_every_template_is_described(shared):
    assert {*PLAIN, *THINKERS} == {p.stem for p in (shared / "data/chat_templates").iterdir()}


@pytest.mark.parametrize("name", PLAIN)
def test_a_model_that_does_not_think(shared, name):
    tokenizer = tokenizer_of(shared, name)
    chats = [Chat(tiny.saved(tokenizer), think=think) for think in (None, True, False)]
    assert (chats[0].thinking.opened_by, chats[0].thinking.switch) == (None, None)
    assert len({(chat.prompt_ids(QUESTION), chat.turn("U")) for chat in chats}) == 1


@pytest.mark.parametrize("name", THINKERS)
def test_a_model_that_thinks(shared, name):
    markers, opened_by, switch, off_ending = THINKERS[name]
    on, off = (Chat(tiny.saved(tokenizer_of(shared, name)), think=think) for think in (True, False))
    assert on.thinking == Thinking(markers, True, opened_by, switch)
    assert on.opens_think(on.prompt_ids(QUESTION)) == (opened_by == "prompt")
    assert on.turn("U").opens_think == (opened_by == "prompt")
    for ids in (off.prompt_ids(QUESTION), off.turn("U").ids):
        assert off.decode(ids).endswith(off_ending) and not off.opens_think(ids)


@pytest.mark.parametrize(
    ("system", "thinking", "turn_ends"),
    [
        ("/no_think", None, "assistant\n<think>\n\n</think>\n"),
        ("/think", False, "<|im_start|>assistant\n"),
        ("Be kind.", False, "assistant\n<think>\n\n</think>\n"),
        ("Be kind.", None, "<|im_start|>assistant\n"),
    ],
)
def test_glue_follows_the_conversations_mode(shared, tmp_path, system, thinking, turn_ends):
    tokenizer = tokenizer_of(shared, SMOLLM3)
    with corrector_for(tmp_path, tokenizer, "A.\n\nIt is 1.", thinking=thinking) as corrector:
        response = corrector.ask([{"role": "system", "content": system}, *QUESTION])
    assert response.rounds[0].turn_text.endswith(turn_ends)


@pytest.mark.parametrize(
    ("opening", "closing", "tokens", "inserted"),
    [
        ("<think>", "</think>", None, "\n</think>\n\n"),
        ("[THINK]", "[/THINK]", None, "[/THINK]"),
        ("<mm:think>", "</mm:think>", None, "\n</mm:think>\n\n"),
        ("<|channel>thought\n", "<channel|>", ["<|channel>", "<channel|>"], "<channel|>"),
    ],
)
def test_a_models_own_markers_serve_the_glue_the_grader_and_the_server(
    tmp_path, opening, closing, tokens, inserted
):
    tokenizer = tiny.make_tokenizer(markers=tokens or [opening, closing])
    first = f"{opening}Maybe \\boxed{{12}}.\n\nNo.{closing}She has 15."
    with corrector_for(tmp_path, tokenizer, first, "It is 2.") as corrector:
        response = corrector.ask("Why?")
        assert (response.original_answer, response.answer) == ("15", "2")
        assert response.rounds[0].turn_text.startswith(inserted + "<|im_end|>")
        with serving(corrector) as client:
            assert sent(client, upturn={"enabled": False}) == (
                "Maybe \\boxed{12}.\n\nNo.",
                "She has 15.",
            )
            assert sent(client)[1] == "It is 2."
    assert extract(first).text == "15"
    assert extract(first.partition(closing)[0]) is None


def test_markers_that_a_reply_only_mentions_stay_in_it(tmp_path):
    prose = "Use <think> and </think>, or <|start|> and <|im_end|>: 4 tags."
    spelled = Chat(tiny.saved()).inline(prose)
    with corrector_for(tmp_path, tiny.TOKENIZER, spelled, threshold=0) as corrector:
        assert corrector.ask("Why?").answer == "4"
        with serving(corrector) as client:
            assert sent(client) == sent(client, upturn={"enabled": False}) == ("", prose)


ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("rest", "reasoning", "content"),
    [
        ("<|channel|>final<|message|>It is 7.", "So 1.", "It is 7."),
        ('<|channel|>final <|constrain|>json<|message|>{"a": 7}', "So 1.", '{"a": 7}'),
        (
            f"<|channel|>commentary<|message|> Or 2.{NEXT}<|channel|>final<|message|>7",
            "So 1. Or 2.",
            "7",
        ),
    ],
)
def test_each_gpt_oss_message_goes_to_its_channel(shared, tmp_path, rest, reasoning, content):
    first = f"{ANALYSIS}So 1.{NEXT}{rest}"
    with corrector_for(tmp_path, tokenizer_of(shared, "gptoss"), first, threshold=0) as corrector:
        assert corrector.ask("Why?").answer == extract(first).text == "7"
        with serving(corrector) as client:
            assert sent(client) == (reasoning, content)


def test_gpt_oss_is_cut_and_forced_in_its_own_channels(shared, tmp_path):
    tokenizer, first = tokenizer_of(shared, "gptoss"), f"{ANALYSIS}So.\n\n" + "no " * 99
    with corrector_for(tmp_path, tokenizer, first, " 7.") as corrector:
        assert corrector.ask("Why?").rounds[0].turn_text.startswith("<|end|><|start|>user")
        forced = control("forced", corrector, None).ask("Why?")
    assert forced.text.endswith(f"{NEXT}<|channel|>final<|message|>The answer is: 7.")
    assert forced.answer == "7"


@pytest.mark.parametrize("name", [SMOLLM3, "Qwen-QwQ-32B"])
def test_an_ending_that_stops_inside_its_thinking_has_its_answer(shared, tmp_path, name):
    opening = "<think>\n" * (name == SMOLLM3)
    first, ending = f"{opening}Say \\boxed{{1}}.\n\n" + "no " * 99, f"{opening}So \\boxed{{2}}."
    with corrector_for(tmp_path, tokenizer_of(shared, name), first, ending) as corrector:
        response = corrector.ask("Why?")
        assert (response.original_answer, response.answer) == (None, "2")
        # Whoever gives text does not say how it ended. A stop token does.
        assert corrector.correct("Why?", ending).original_answer is None
        assert corrector.correct("Why?", response.suffix_ids).original_answer == "2"
        assert corrector.correct("Why?", response.suffix_ids[:-1]).original_answer is None
        with serving(corrector) as client:
            assert sent(client)[1] == "So \\boxed{2}."
            assert sent(client, upturn={"enabled": False})[1] == ""
            assert sent(client, max_tokens=response.cut + 6)[1] == ""


def test_grade_reads_an_open_block_only_if_it_stopped(upturn_command, tmp_path):
    row = {"response": "<think>So \\boxed{2}", "answer": 2}
    rows = [{**row, "finish_reason": "stop"}, {**row, "finish_reason": "length"}, row]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    output = upturn_command("grade", tmp_path / "rows.json", "--json")[1]
    assert [json.loads(line)["correct"] for line in output.splitlines()] == [True, False, False]


@pytest.mark.parametrize("name", ["llama3_1", "llama3_2"])
def test_the_server_gives_todays_date_and_runs_a_fixed_one(shared, tmp_path, name):
    with corrector_for(tmp_path, tokenizer_of(shared, name), "Hi.") as corrector:
        chat, requests = corrector.backend.reasoner.chat, corrector.backend.engine.requests
        assert "26 Jul 2024" in chat.decode(corrector.ask("Why?").prompt_ids)
        with serving(corrector) as client:
            days = [date.today(), create(client) and date.today()]
    assert any(f"{day:%d %b %Y}" in chat.decode(requests[-1].prompt_ids) for day in days)


def test_a_run_of_replacement_characters_decodes_whole_in_linear_work():
    chat, looked_at = Chat(tiny.saved()), []
    for text in ("\ufffd" * 3200, "a€\ufffd"):
        assert "".join(chat.pieces(tiny.encode(text))) == text
    decoder = Decoder(lambda ids: looked_at.append(len(ids)) or chat.decode(ids))
    assert len("".join(map(decoder, tiny.encode("\ufffd" * 3200)))) >= 3199
    assert max(looked_at) < 16


@given(st.lists(st.sampled_from(tiny.encode("a\ufffd€🦆é")), max_size=30))
def test_pieces_of_any_bytes_join_to_their_text(ids):
    assert "".join(Chat(tiny.saved()).pieces(ids)) == tiny.decode(ids)


@given(
    st.lists(st.sampled_from([*HARMONY_TOKENS, "<think>", "</think>", "analysis", "<", "a", " "])),
    st.sampled_from([Thinking(), Thinking(THINK, True), Thinking(HARMONY, True)]),
)
def test_sorting_loses_nothing_and_ignores_how_text_arrives(parts, thinking):
    def by_character(pieces):
        sorter = Sorter(thinking, in_think=False)
        found = [part for piece in pieces for part in sorter.feed(piece)] + sorter.feed("", True)
        return [(channel, character) for channel, text in found for character in text]

    text = "".join(parts)
    assert by_character([text]) == by_character(text)
    assert "".join(character for _, character in by_character(text)) == text


def thinker(prompt, rng):
    """Finished answers are all right. Only a cut after "Look!" rescues a truncated trace."""
    right = f"\\boxed{{{int(re.search(r'Add ([0-9]+)', prompt)[1]) + 7}}}"
    if prompt.endswith("</think>\n"):
        return right
    if "Resolve this" in prompt:
        return f"<think>\nSo {right}" if "Look!\n\n\n</think>" in prompt else "<think>" + "no " * 99
    rest = f"</think>{right}" if rng.random() < 0.5 else "no " * 99
    return f"<think>\nRead.\n\nLook!\n\nCount.\n\n{rest}"


@pytest.fixture
def thinking_run(shared, config, tmp_path):
    tokenizer = tokenizer_of(shared, SMOLLM3)
    model = tiny.save_model(
        tmp_path / "thinker",
        "smollm3",
        tokenizer=tokenizer,
        num_hidden_layers=12,
        max_position_embeddings=2048,
    )
    settings = {**config, "preset": "thinking", "model": model, "steps": 6, "group": 2}
    return settings, lambda: ScriptedEngine(thinker, tokenizer=tokenizer)


def test_the_thinking_preset_end_to_end(thinking_run, tmp_path):
    settings, engine = thinking_run
    result = upturn.run(settings, engine=engine())
    ours = result["strategies"]["upturn"]
    assert ours["accuracy"] == 1 > result["strategies"]["base"]["accuracy"]
    assert ours["corrections"] == ours["by_first_rollout"]["truncated"]["responses"] > 0
    assert result["provenance"]["encoder"]["layers"] == 8
    assert "corrects just the unanswered traces" in (tmp_path / "run/report.md").read_text()

    evaluation = {"heads": tmp_path / "run", "data": settings["data"], "eval_examples": 4}
    again = upturn.evaluate({**evaluation, "output": tmp_path / "again"}, engine=engine())
    assert again["strategies"] == result["strategies"]
    assert again["single_class_gates"] == result["single_class_gates"] == ["upturn"]

    with Corrector.from_pretrained(tmp_path / "run", engine=engine(), thinking=False) as direct:
        assert direct.ask("Add 1 and 7.").text == "\\boxed{8}"
    with pytest.raises(upturn.InputError, match="trained on 8 layers"):
        Corrector.from_pretrained(tmp_path / "run", engine=engine(), encoder_layers=4)
    with pytest.raises(upturn.RunFailed, match="gate_single_class"):
        strict = {**settings, "allow_single_class": False, "output": tmp_path / "strict"}
        upturn.run(strict, engine=engine())


def test_every_command_that_generates_takes_the_thinking_flags(upturn_command):
    for command in ("ask", "demo", "serve", "train", "eval", "run"):
        assert "--no-thinking" in upturn_command(command, "--help")[1]
