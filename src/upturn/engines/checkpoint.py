"""A model's files, from the Hub or a folder, and the hashes that identify them."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import transformers
from huggingface_hub.utils.tqdm import tqdm

from upturn.common.hashing import digest, file_digest
from upturn.common.paths import cache_dir, write_whole
from upturn.errors import InputError

log = logging.getLogger(__name__)

WEIGHT_FILES = "model*.safetensors"
# Only what loading reads: offline, every file that matches must be there.
SMALL_FILES = [
    *("config.json", "generation_config.json", "model.safetensors.index.json", "chat_template.*"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
]
# A vocabulary of bytes spells a space as Ġ and a line break as Ċ.
_FORMULA_END = re.compile(r"\}\$|^\$\.|^[$.}Ġ▁]{0,2}[Ċ\n]{2}$")


@dataclass(frozen=True)
class Checkpoint:
    """Opening one reads its settings and tokenizer. Weights are fetched when first needed."""

    name: str
    revision: str | None  # the Hub commit; None for a folder
    path: Path
    trust_remote_code: bool = False

    @classmethod
    def open(cls, model: str, trust_remote_code: bool = False) -> "Checkpoint":
        """`model` is a folder, a Hub ID, or a Hub ID followed by `@revision`."""
        if Path(model).expanduser().is_dir():
            checkpoint = cls(model, None, Path(model).expanduser().resolve(), trust_remote_code)
        else:
            name, _, revision = model.partition("@")
            patterns = [*SMALL_FILES, "*.py", "*.json"] if trust_remote_code else SMALL_FILES
            path = download(name, revision or None, patterns, kind="model")
            checkpoint = cls(name, path.name, path, trust_remote_code)
        if not (checkpoint.path / "config.json").is_file():
            raise InputError(f"{model} is not a transformers model: it has no config.json.")
        return checkpoint

    @property
    def pinned(self) -> str:
        """What opens exactly these files again."""
        return f"{self.name}@{self.revision}" if self.revision else str(self.path)

    @cached_property
    def whole_config(self) -> Any:
        return self._read(transformers.AutoConfig)

    @cached_property
    def config(self) -> Any:
        """Of the part that writes text."""
        return self.whole_config.get_text_config()

    @cached_property
    def tokenizer(self) -> Any:
        return self._read(transformers.AutoTokenizer)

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
    def cached_context(self) -> int:
        """The part of the context in which transformers' cached keys stay valid.

        Past its original length, `longrope` turns every position by other angles.
        """
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        return self.context

    @cached_property
    def vocabulary_hash(self) -> str:
        return digest(self.tokenizer.get_vocab())

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        has_defaults = (self.path / "generation_config.json").is_file()
        source = self._read(transformers.GenerationConfig) if has_defaults else self.config
        listed = source.eos_token_id
        ids = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return tuple(sorted({token for token in ids if token is not None}))

    @cached_property
    def formula_end_ids(self) -> tuple[int, ...]:
        """Tokens that close a formula or the paragraph after it. None lies inside a box."""
        vocabulary = self.tokenizer.get_vocab()
        return tuple(index for token, index in vocabulary.items() if _FORMULA_END.search(token))

    @property
    def published_sampling(self) -> dict[str, float]:
        """What its makers set, without the defaults that transformers would fill in."""
        file = self.path / "generation_config.json"
        if not (self.stop_ids and file.is_file()):  # reading the stop tokens has checked the file
            return {}
        given = json.loads(file.read_bytes())
        names = ("temperature", "top_k", "top_p")
        return {name: max(0, given[name]) for name in names if given.get(name) is not None}

    @property
    def has_weights(self) -> bool:
        """All of them: an interrupted download leaves some shards and not others."""
        index = self.path / "model.safetensors.index.json"
        if not index.is_file():
            return any(self.path.glob(WEIGHT_FILES))
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        return all((self.path / shard).is_file() for shard in shards)

    @cached_property
    def weight_files(self) -> list[Path]:
        if self.revision and not self.has_weights:
            download(self.name, self.revision, [WEIGHT_FILES], kind="model", progress=True)
        if not self.has_weights:
            raise InputError(f"The safetensors weights of {self.name} are missing or incomplete.")
        return sorted(self.path.glob(WEIGHT_FILES))

    @cached_property
    def file_hashes(self) -> dict[str, str]:
        files = [self.path / "config.json", *self.weight_files]
        return {file.name: remembered_digest(file) for file in files}

    @property
    def fingerprint(self) -> str:
        """The same for the same files, wherever they lie and whatever they are called."""
        return digest(self.file_hashes)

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
        # Its own bar would break into ours.
        hook = transformers.logging.set_tqdm_hook(lambda _, args, named: _NoBar(*args, **named))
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

    def _read(self, reader: Any) -> Any:
        try:
            return reader.from_pretrained(self.path, trust_remote_code=self.trust_remote_code)
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self.name} has code of its own, which runs only with --trust-remote-code."
                ) from error
            raise InputError(f"Cannot read the model {self.name}: {_first_line(error)}") from error


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def download(
    name: str, revision: str | None, patterns: list[str], kind: str, progress: bool = False
) -> Path:
    """The folder that holds the matching files of a Hub repository."""
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                tqdm_class=None if progress else _NoBar,
            )
        )
    except Exception as error:  # a broken connection raises the errors of the Hub's HTTP library
        raise InputError(
            f"Cannot get the {kind} {name!r}: it is no folder, and the download failed "
            f"({' '.join(str(error).split())[:600]}). Files that have arrived are kept."
        ) from error


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def remembered_digest(file: Path) -> str:
    """Hashing gigabytes takes seconds, so a hash is kept until its file changes."""
    stat = file.stat()
    state = digest(str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    with suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{64}", kept := (cache_dir() / "hashes" / state).read_bytes()):
            return kept.decode()
    found = file_digest(file)
    with suppress(OSError):  # a cache that cannot be written only costs the time
        write_whole(cache_dir() / "hashes" / state, found)
    return found
