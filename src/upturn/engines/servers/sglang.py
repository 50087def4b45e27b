"""SGLang's native API."""

import logging
import os

from upturn.core.errors import UpstreamError
from upturn.core.files import Json
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Request
from upturn.engines.servers.dialect import Call, Delta, Served, no_token_ids

log = logging.getLogger(__name__)

# The server does not say whether it has this set, so the user sets it for us too.
RAW_LOGPROBS_VARIABLE = "SGLANG_RETURN_ORIGINAL_LOGPROB"


class SglangDialect:
    name = "sglang"
    path = "/generate"
    shares_running_keys = False
    omits_logprobs = True

    def __init__(self, listing: Json, checkpoint: Checkpoint) -> None:
        self._listing = listing
        name = listing["id"] if listing.get("parent") else listing["id"].partition(":")[2]
        self._adapter = {"lora_path": name} if name else {}
        self._is_raw = os.environ.get(RAW_LOGPROBS_VARIABLE, "").lower() in ("1", "true")
        if not self._is_raw:
            log.info(
                "SGLang's log-probabilities come after the temperature, so sampled traces have "
                "none here. Set %s=1 for both it and upturn to get them.",
                RAW_LOGPROBS_VARIABLE,
            )

    async def describe(self, call: Call) -> Served:
        info = await call("/server_info", None)
        identity = {key: info.get(key) for key in ("model_path", "revision")}
        precision = info.get("quantization") or info.get("dtype") or "as served"
        # Its cache may hold less than the model's context.
        limits = (
            self._listing.get("max_model_len"),
            *map(info.get, ("max_req_len", "max_req_input_len")),
        )
        context = min(filter(None, limits), default=None)
        return Served(identity | self._adapter, context, precision, folder=identity["model_path"])

    def tokenize_body(self, text: str) -> Json:
        return {"model": self._listing["id"], "prompt": text, "add_special_tokens": False}

    def body(self, request: Request, seed: int) -> Json:
        return {
            **self._adapter,
            "input_ids": request.prompt_ids,
            "stream": True,
            "return_logprob": True,
            "sampling_params": {
                "max_new_tokens": request.max_tokens,
                "temperature": request.sampling.temperature,
                "top_k": request.sampling.top_k or -1,
                "top_p": request.sampling.top_p,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
                "presence_penalty": 0.0,
                "frequency_penalty": 0.0,
                "sampling_seed": seed,
                "stop_token_ids": request.stop_ids,
                "ignore_eos": not request.stop_ids,
            },
        }

    def delta(self, event: Json, request: Request, num_received: int) -> Delta:
        meta = event["meta_info"]
        ending = meta["finish_reason"] or {}
        if ending.get("type") == "abort":  # such an event repeats the last token
            status, said = ending.get("status_code") or 503, ending.get("message") or "Aborted."
            raise UpstreamError(f"SGLang ended a sample: {said}", status, said)
        if "output_ids" not in event:
            raise no_token_ids(self.name, "output_ids")
        total, token_ids = meta["completion_tokens"], event["output_ids"]
        # An event holds all the tokens so far or only the new ones, by a flag of the server's.
        new = slice(num_received, total) if len(token_ids) >= total else slice(None)
        logprobs = [entry[0] for entry in meta.get("output_token_logprobs", [])[new]]
        # It takes a temperature of 0 as 1, with the likeliest token alone.
        is_raw = self._is_raw or request.sampling.temperature in (0, 1)
        return Delta(token_ids[new], logprobs if is_raw else None, ending.get("type") == "stop")
