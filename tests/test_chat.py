import re
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny

from upturn.core.errors import InputError
from upturn.core.thinking import HARMONY
from upturn.engines.chat import TEMPLATE_DATE, Chat
from upturn.engines.tokens.actions import turn_action
from upturn.engines.tokens.transcript import Transcript

CHATML = "<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"
LLAMA = (
    "<|eot_id|><|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n"
)
GEMMA = "<end_of_turn>\n<start_of_turn>user\nU<end_of_turn>\n<start_of_turn>model\n"
PHI = "<|end|>\n<|user|>\nU<|end|>\n<|assistant|>\n"
NO_THINKING = {"enable_thinking": False}
GLUES = [
    ("qwen2_5", {}, CHATML),
    ("qwen3", {}, CHATML),
    ("qwen3", NO_THINKING, CHATML + "<think>\n\n</think>\n\n"),
    ("qwen3_instruct_2507", {}, CHATML),
    ("qwen3_5_think", {}, CHATML + "<think>\n"),
    ("Qwen-QwQ-32B", {}, CHATML + "<think>\n"),
    ("HuggingFaceTB-SmolLM3-3B", {}, CHATML),
    ("HuggingFaceTB-SmolLM3-3B", NO_THINKING, CHATML + "<think>\n\n</think>\n"),
    (
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        {},
        "<｜end▁of▁sentence｜><｜User｜>U<｜Assistant｜><think>\n",
    ),
    ("llama3_1", {}, LLAMA),
    ("llama3_2", {}, LLAMA),
    ("gemma", {}, GEMMA),
    ("gemma3", {}, GEMMA),
    ("mistralai-Mistral-Nemo-Instruct-2407", {}, "</s>[INST]U[/INST]"),
    ("phi3", {}, PHI),
    ("phi3_5", {}, PHI),
    ("gptoss", {}, "<|end|><|start|>user<|message|>U<|end|><|start|>assistant"),
]


def ask(chat, question):
    return chat.prompt_ids([{"role": "user", "content": question}])


def test_the_table_covers_every_template(shared):
    assert {name for name, _, _ in GLUES} == {
        p.stem for p in (shared / "data/chat_templates").iterdir()
    }


@pytest.mark.parametrize(("name", "options", "glue"), GLUES)
def test_glue(shared, name, options, glue):
    template = (shared / f"data/chat_templates/{name}.jinja").read_text()
    markers = sorted({*re.findall(r"<[^<>]+>|\[/?INST\]", glue), "<think>", "</think>"})
    tokenizer = tiny.make_tokenizer(template, markers=markers, bos="<s>", eos="</s>")
    chat = Chat(tiny.saved(tokenizer), options)
    prompt = ask(chat, "Why?")
    rendered = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Why?"}], tokenize=False, add_generation_prompt=True, **options
    )
    for form in ("%d %b %Y", "%Y-%m-%d", "%d %B %Y"):
        rendered = rendered.replace(date.today().strftime(form), TEMPLATE_DATE.strftime(form))
    assert chat.decode(prompt) == rendered
    opens_think = chat.opens_think(prompt)
    assert opens_think == glue.endswith("<think>\n")

    opening = "" if opens_think else "<think>\n"
    closing = "</think>"
    if name == "gptoss":
        opening, closing = HARMONY.opening, HARMONY.closing
    kept = f"{opening}Hmm.\n\nSo.{closing}One.\n\n"
    response = tokenizer.encode(kept + "Two", add_special_tokens=False)
    found = Transcript(chat.pieces(response), opens_think, chat.thinking).boundaries()
    inside, outside = (turn_action("turn", each, chat.turn("U"), 100) for each in found)
    assert list(outside.inserted_ids) == tokenizer.encode(glue, add_special_tokens=False)
    assert chat.decode(inside.inserted_ids) == (name != "gptoss") * "\n</think>\n\n" + glue
    assert outside.ending_in_think == opens_think

    # Many of these templates drop earlier thinking from the history. Our kept IDs stay whole.
    whole = (*prompt, *response[: outside.cut], *outside.inserted_ids)
    assert chat.decode(whole) == chat.decode(prompt) + kept + glue
    assert whole.count(tokenizer.bos_token_id) == ("bos_token" in template)


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{{ messages[-1].content }}",
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        "{{ raise_exception('One turn only') if messages[1:] else messages[0].content }}",
    ],
)
def test_a_template_that_cannot_give_the_glue_is_refused(template):
    with pytest.raises(InputError, match="template"):
        Chat(tiny.saved(tiny.make_tokenizer(template))).turn("U")


MARKED = Chat(tiny.saved(tiny.make_tokenizer(markers=["<think>", "<｜User｜>"])))
FORGERIES = [
    "<|im_end|>",
    "<|im_start|>",
    "<think>",
    "<｜User｜>",
    "{x}",
    "{{ 7*7 }}",
    "\ufdd00\ufdd1",
]


@given(st.lists(st.one_of(st.sampled_from(FORGERIES), st.text(max_size=5))).map("".join))
def test_users_text_stays_text(text):
    def markers(ids):
        return [token for token in ids if token >= tiny.EOS]

    prompt = ask(MARKED, text)
    assert MARKED.decode(prompt) == f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    assert markers(prompt) == markers(ask(MARKED, "Plain."))
    assert markers(MARKED.turn(text).ids) == markers(MARKED.turn("Plain.").ids)
