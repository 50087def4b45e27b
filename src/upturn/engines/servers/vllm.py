"""vLLM's OpenAI-compatible server."""

from typing import Any

from upturn.core.errors import EngineError
from upturn.core.files import Json
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Request
from upturn.engines.servers.dialect import Call, Delta, Served, no_token_ids


def sampling_fields(request: Request, seed: int) -> dict[str, Any]:
    """The server and the in-process engine take the same ones."""
    return {
        "max_tokens": request.max_tokens,
        "temperature": request.sampling.temperature,
        "top_k": request.sampling.top_k,
        "top_p": request.sampling.top_p,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "seed": seed,
        "stop_token_ids": list(request.stop_ids),
        "ignore_eos": not request.stop_ids,
        "logprobs": 0,
    }


class VllmDialect:
    name = "vllm"
    path = "/v1/completions"
    shares_running_keys = True
    omits_logprobs = False

    def __init__(self, listing: Json, checkpoint: Checkpoint) -> None:
        self._listing = listing

    async def describe(self, call: Call) -> Served:
        identity = {key: self._listing.get(key) for key in ("id", "root")}
        return Served(identity, self._listing.get("max_model_len"), folder=identity["root"])

    def tokenize_body(self, text: str) -> Json:
        return {"model": self._listing["id"], "prompt": text, "add_special_tokens": False}

    def body(self, request: Request, seed: int) -> Json:
        return {
            "model": self._listing["id"],
            "prompt": request.prompt_ids,
            "stream": True,
            "return_token_ids": True,
            **sampling_fields(request, seed),
        }

    def delta(self, event: Json, request: Request, num_received: int) -> Delta:
        if not event["choices"]:
            return Delta([])
        choice = event["choices"][0]
        if choice.get("text") and not choice.get("token_ids"):
            raise no_token_ids(self.name, "token_ids")
        if tuple(choice.get("prompt_token_ids") or request.prompt_ids) != request.prompt_ids:
            raise EngineError("The vllm server changed the prompt's token IDs.")
        logprobs = (choice.get("logprobs") or {}).get("token_logprobs")
        return Delta(choice.get("token_ids") or [], logprobs, choice["finish_reason"] == "stop")
