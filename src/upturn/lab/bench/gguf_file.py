"""Writes a checkpoint as llama.cpp and Ollama read it, to time or test them on the same model."""

import json
from pathlib import Path
from typing import Any

import gguf
import safetensors
import transformers

from upturn.engines.local.checkpoint import head_size

MODEL_TYPES = ("llama", "smollm3")
# llama.cpp's names for the rules that split text before it is merged, by the vocabulary's size.
SPLITTERS = {49152: "smollm", 128256: "smaug-bpe"}


def write_gguf(folder: Path, target: Path, precision: str = "F32") -> Path:
    """Every matrix gets `precision`, as with `llama-quantize --pure`."""
    config = transformers.AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(target, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, transformers.AutoTokenizer.from_pretrained(folder), config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for file in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(file, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118
                weight = weights.get_tensor(name).float()
                if "q_proj" in name or "k_proj" in name:  # llama.cpp interleaves the rotary halves
                    halves = weight.reshape(-1, 2, head_size(config) // 2, weight.shape[1])
                    weight = halves.swapaxes(1, 2).reshape(weight.shape)
                kind = gguf.GGMLQuantizationType[precision if weight.ndim == 2 else "F32"]
                theirs = names[name.removesuffix(".weight")] + ".weight"
                writer.add_tensor(theirs, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def _add_tokenizer(writer: Any, tokenizer: Any, size: int) -> None:
    all_added = tokenizer.added_tokens_decoder

    def kind(token: int) -> Any:
        if added := all_added.get(token):
            return gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
        # A random model writes invalid UTF-8, on which builds before llama.cpp's pull request
        # 29161 answer 500. An unused token can still be sampled, but adds no text.
        is_safe = size in SPLITTERS or tokenizer.decode([token]).isascii()
        return gguf.TokenType.NORMAL if is_safe else gguf.TokenType.UNUSED

    state = json.loads(tokenizer.backend_tokenizer.to_str())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(SPLITTERS.get(size, "qwen2"))
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(size))))
    writer.add_token_types(list(map(kind, range(size))))
    writer.add_token_merges([" ".join(pair) for pair in state["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_bos_token_id(tokenizer.bos_token_id or tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
