"""A model as transformers reads it: its full settings, and its weights."""

import logging
from functools import cached_property
from typing import Any, Self

import safetensors
import torch
import transformers

from upturn.core.errors import InputError
from upturn.engines.checkpoint import Checkpoint, NoBar

log = logging.getLogger(__name__)


class LocalCheckpoint(Checkpoint):
    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        local = cls(checkpoint.name, checkpoint.revision, checkpoint.path)
        vars(local).update(vars(checkpoint))  # with all that it has read
        return local

    @cached_property
    def whole_config(self) -> Any:
        return self._read(transformers.AutoConfig)

    @cached_property
    def config(self) -> Any:
        """Of the part that writes text."""
        return self.whole_config.get_text_config()

    def converted_tokenizer(self) -> Any:
        # With mistral-common installed, it would otherwise pick a kind that has no such backend.
        return self._read(transformers.AutoTokenizer, mistral_format=False).backend_tokenizer

    @property
    def can_end_early(self) -> bool:
        """Gemma 3n and 4 have weights that span all their layers."""
        return not hasattr(self.config, "hidden_size_per_layer_input")

    def config_of_first(self, layers: int) -> Any:
        """The settings of a model that ends after so many layers."""
        whole = self._read(transformers.AutoConfig)
        config = whole.get_text_config()
        available, config.num_hidden_layers = config.num_hidden_layers, layers
        if len(getattr(config, "layer_types", None) or ()) == available > layers:
            config.layer_types = config.layer_types[:layers]
        return whole

    @property
    def context(self) -> int:
        return int(self.config.max_position_embeddings)

    @property
    def unstated_context(self) -> int | None:
        """The context, where only transformers knows it. An engine passes that on."""
        return None if super().context == self.context else self.context

    @property
    def cached_context(self) -> int:
        """The part of the context in which transformers' cached keys stay valid.

        Past its original length, `longrope` turns every position by other angles.
        """
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        return self.context

    def kv_values_per_token(self) -> int:
        count = self.config.num_hidden_layers
        by_layer = getattr(self.config, "per_layer_config", None) or [self.config] * count
        return sum(
            2 * (getattr(own, "num_key_value_heads", 0) or own.num_attention_heads) * head_size(own)
            for own in (by_layer[index] for index in range(count))
        )

    def generator_class(self) -> Any:
        """Some families, such as Mistral 3, write text only as a model that also takes images."""
        whole = self.whole_config
        if self.trust_remote_code or type(whole) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(whole) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        raise InputError(f"{self.name} is a {whole.model_type} model, which continues no text.")

    def load(self, model_class: Any, **options: Any) -> Any:
        """The frozen model."""
        folder = self.weight_files[0].parent
        log.info("Loading %s.", self.name)
        # cuDNN's attention builds a plan for each new shape, and a growing cache never repeats one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        # Its own bar would break into ours.
        hook = transformers.logging.set_tqdm_hook(lambda _, args, named: NoBar(*args, **named))
        try:
            model = model_class.from_pretrained(
                folder, trust_remote_code=self.trust_remote_code, **options
            )
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(
                f"The weights in {folder} are damaged: {_first_line(error)}"
            ) from error
        finally:
            transformers.logging.set_tqdm_hook(hook)
        return model.eval().requires_grad_(False)

    def _read(self, reader: Any, **options: Any) -> Any:
        try:
            return reader.from_pretrained(
                self.path, trust_remote_code=self.trust_remote_code, **options
            )
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self.name} has code of its own, which runs only with --trust-remote-code."
                ) from error
            raise InputError(f"Cannot read the model {self.name}: {_first_line(error)}") from error


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
