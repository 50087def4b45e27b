"""A model's files, from the Hub or a folder, and the hashes that identify them."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import tokenizers
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from upturn.core.errors import InputError
from upturn.core.extras import require
from upturn.core.files import Json, cache_dir, write_whole
from upturn.core.hashing import digest, file_digest
from upturn.engines.tokenizer import Tokenizer

UNSTATED_CONTEXT = 2**20  # until an engine gives its own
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
    def open(cls, model: str, trust_remote_code: bool = False) -> Self:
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
    def tokenizer(self) -> Tokenizer:
        file = self.path / "tokenizer.json"
        if not file.is_file():
            require("local", f"{self.name} has no tokenizer.json, and converting its tokenizer")
            from upturn.engines.local.checkpoint import LocalCheckpoint

            return Tokenizer.of_folder(self.path, LocalCheckpoint.of(self).converted_tokenizer())
        try:
            return Tokenizer.of_folder(self.path, tokenizers.Tokenizer.from_file(str(file)))
        except Exception as error:  # the library raises no narrower kind
            raise InputError(f"Cannot read the tokenizer of {self.name}: {error}") from error

    @cached_property
    def settings(self) -> Json:
        """Of the part that writes text, as far as `config.json` states them."""
        whole = self._json("config.json")
        return whole | whole.get("text_config", {})

    @property
    def context(self) -> int:
        return int(self.settings.get("max_position_embeddings") or UNSTATED_CONTEXT)

    @cached_property
    def vocabulary_hash(self) -> str:
        return digest(self.tokenizer.vocabulary)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        listed = (self._json("generation_config.json") or self.settings).get("eos_token_id")
        ids = [
            *(listed if isinstance(listed, list) else [listed]),
            self.tokenizer.id_of("eos_token"),
        ]
        return tuple(sorted({token for token in ids if token is not None}))

    @cached_property
    def formula_end_ids(self) -> tuple[int, ...]:
        """Tokens that close a formula or the paragraph after it. None lies inside a box."""
        vocabulary = self.tokenizer.vocabulary
        return tuple(index for token, index in vocabulary.items() if _FORMULA_END.search(token))

    @property
    def published_sampling(self) -> dict[str, float]:
        """What its makers set."""
        given = self._json("generation_config.json")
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

    def _json(self, name: str) -> Json:
        file = self.path / name
        try:
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"Cannot read {name} of the model {self.name}: {error}") from error


def download(
    name: str, revision: str | None, patterns: list[str], kind: str, progress: bool = False
) -> Path:
    """The folder that holds the matching files of a Hub repository."""
    offline = huggingface_hub.constants.HF_HUB_OFFLINE
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                # Unless told, some versions ask the Hub about a commit that is in the cache.
                local_files_only=offline,
                tqdm_class=None if progress else NoBar,
            )
        )
    except Exception as error:  # a broken connection raises the errors of the Hub's HTTP library
        uncached = offline and isinstance(error, LocalEntryNotFoundError)
        cause = "HF_HUB_OFFLINE is set" if uncached else " ".join(str(error).split())[:600]
        raise InputError(
            f"Cannot get the {kind} {name!r}: it is no folder, and the download failed "
            f"({cause}). Files that have arrived are kept."
        ) from error


class NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})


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
