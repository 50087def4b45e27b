"""A random model and a byte tokenizer, small enough to build in a moment."""

import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

from upturn.engines.checkpoint import Checkpoint

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Qwen's way of splitting, under which ".\n\n" can be one token.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MERGES = [("Ċ", "Ċ"), (".", "ĊĊ"), ("!", "ĊĊ")]


def make_tokenizer(template=CHATML, merges=MERGES, markers=(), bos=None, eos="<|im_end|>"):
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, list(merges))
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(SPLIT), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([eos, "<|im_start|>", *([bos] if bos else [])])
    backend.add_tokens(list(markers))
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, bos_token=bos, chat_template=template
    )


TOKENIZER = make_tokenizer()
EOS = TOKENIZER.eos_token_id


def saved(tokenizer=TOKENIZER):
    """One of transformers' tokenizers, as upturn reads its files."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return Checkpoint("tiny", None, Path(folder)).tokenizer


def encode(text):
    return tuple(TOKENIZER.backend_tokenizer.encode(text).ids)


def decode(ids):
    return TOKENIZER.backend_tokenizer.decode(list(ids), skip_special_tokens=False)


def save_model(folder, model_type="llama", seed=0, tokenizer=TOKENIZER, **changes):
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **{**sizes, **changes})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def reference_logprobs(folder, prompt_ids, response_ids):
    """(len(response), V), by one plain forward pass."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt_ids, *response_ids]])).logits[0]
    return logits[len(prompt_ids) - 1 : -1].log_softmax(-1)
