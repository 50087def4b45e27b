"""llama.cpp's server."""

from urllib.parse import urlencode

from upturn.core.errors import EngineError
from upturn.core.files import Json
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Request
from upturn.engines.servers.dialect import Call, Delta, Served, no_token_ids
from upturn.engines.servers.spelling import Spelling

# Its stream leaves out a token that ends in the middle of a character. Up to this many tokens are
# asked for in one piece, which is also how those that a stream ended on are made up.
UNSTREAMED_TOKENS = 4


class LlamaCppDialect:
    name = "llama.cpp"
    path = "/completion"
    shares_running_keys = False
    omits_logprobs = True

    def __init__(self, listing: Json, checkpoint: Checkpoint) -> None:
        self._listing = listing
        self._spelling = Spelling(checkpoint.tokenizer)

    async def describe(self, call: Call) -> Served:
        meta = self._listing.get("meta") or {}
        identity = {"id": self._listing["id"], **{k: meta.get(k) for k in ("n_params", "size")}}
        # In router mode, every route needs the model's name.
        properties = await call(f"/props?{urlencode({'model': self._listing['id']})}", None)
        context = properties["default_generation_settings"]["n_ctx"]
        # It does not say whether its slots share that context, as by default they do.
        return Served(
            identity,
            context,
            slots=properties.get("total_slots"),
            shared_context=context,
            folder=properties.get("model_path"),
        )

    def tokenize_body(self, text: str) -> Json:
        return {
            "model": self._listing["id"],
            "content": text,
            "add_special": False,
            "parse_special": True,
        }

    def body(self, request: Request, seed: int) -> Json:
        return {
            "model": self._listing["id"],
            "prompt": request.prompt_ids,
            "stream": request.max_tokens > UNSTREAMED_TOKENS,
            "return_tokens": True,
            "n_probs": 1,
            "cache_prompt": True,
            "n_predict": request.max_tokens,
            "samplers": ["temperature", "top_k", "top_p"],
            "temperature": request.sampling.temperature,
            "top_k": request.sampling.top_k,
            "top_p": request.sampling.top_p,
            "seed": seed,
            "ignore_eos": not request.stop_ids,
        }

    def delta(self, event: Json, request: Request, num_received: int) -> Delta:
        token_ids, ending = event.get("tokens") or [], event.get("stop_type")
        if event["content"] and not token_ids:
            raise no_token_ids(self.name, "tokens")
        if event.get("truncated") and event["tokens_predicted"] < request.max_tokens:
            raise EngineError("The llama.cpp server ran out of context. Start it with a larger -c.")
        scored = event.get("completion_probabilities") or []
        is_whole = [each["id"] for each in scored] == token_ids
        if (
            event["content"]
            and self._spelling.text_of(token_ids).startswith("\ufffd")
            and not ending
        ):
            # The tokens that began this character were left out, and its text is all we have.
            token_ids, is_whole = self._spelling.ids_of(event["content"]), False
        logprobs = [each["logprob"] for each in scored] if is_whole else None
        return Delta(token_ids, logprobs, stopped=ending == "eos", at_limit=ending == "limit")
