"""Ollama, which takes and gives only text. So it tokenizes every prefix again."""

from upturn.core.errors import EngineError
from upturn.core.files import Json
from upturn.engines.chat import Chat
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Request
from upturn.engines.servers.dialect import Call, Delta, Served
from upturn.engines.servers.spelling import Spelling

# It does not say how many it writes at once, and the others wait in silence.
SLOTS = 4
CONTROL_TOKEN = 3  # a kind of token in a GGUF file
LONGEST_CHARACTER = 4  # in tokens; it gives no part of one


class OllamaDialect:
    name = "ollama"
    path = "/api/generate"
    shares_running_keys = False
    omits_logprobs = True

    def __init__(self, listing: Json, checkpoint: Checkpoint) -> None:
        self._model, self._checkpoint = listing["id"], checkpoint
        self._spelling = Spelling(checkpoint.tokenizer)

    async def describe(self, call: Call) -> Served:
        shown = await call("/api/show", {"model": self._model, "verbose": True})
        facts, tokenizer = shown["model_info"], self._checkpoint.tokenizer
        # Ordinary words are spelled alike in both, whatever each does with bytes and padding.
        theirs = facts.get("tokenizer.ggml.tokens") or []
        ours = [(i, word) for word, i in tokenizer.vocabulary.items() if word.isalpha()]
        if theirs and any(theirs[index : index + 1] != [word] for index, word in ours):
            raise EngineError(
                f"The vocabulary of Ollama's {self._model} is not that of {self._checkpoint.name}. "
                "Name the model that it was made from with --model."
            )
        kinds = facts.get("tokenizer.ggml.token_type") or []
        closing = self._checkpoint.tokenizer.added.get(Chat(tokenizer).thinking.markers.closing)
        if closing is not None and kinds[closing : closing + 1] == [CONTROL_TOKEN]:
            raise EngineError(
                f"Ollama leaves the markers of {self._model}'s thinking out of raw text. Put "
                "upturn serve in front of it, which needs none, or use llama.cpp."
            )
        adds_start = facts.get("tokenizer.ggml.add_bos_token", True)
        self._start = (tokenizer.id_of("bos_token"),) if adds_start else None
        # Asking for another context would load the model again, under its other clients too.
        await call(self.path, {"model": self._model})
        running = {each["name"]: each for each in (await call("/api/ps", None))["models"]}
        loaded = running[self._model]
        self._context = loaded["context_length"]
        precision = loaded["details"]["quantization_level"]
        identity = {"digest": loaded["digest"]}
        return Served(identity, self._context, precision, SLOTS, as_text=True, is_hashed=True)

    def tokenize_body(self, text: str) -> None:
        return None

    def body(self, request: Request, seed: int) -> Json:
        prompt_ids = request.prompt_ids[request.prompt_ids[:1] == self._start :]
        return {
            "model": self._model,
            "prompt": self._spelling.text_of(prompt_ids),
            "raw": True,
            "stream": True,
            "logprobs": True,
            "truncate": False,
            "think": False,  # or it would take the thinking out of the text
            "options": {
                "num_ctx": self._context,
                "num_predict": max(request.max_tokens, LONGEST_CHARACTER),
                "temperature": request.sampling.temperature,
                "top_k": request.sampling.top_k,
                "top_p": request.sampling.top_p,
                "min_p": 0.0,
                "repeat_penalty": 1.0,
                "presence_penalty": 0.0,
                "frequency_penalty": 0.0,
                "seed": seed,
                "stop": [],
            },
        }

    def delta(self, event: Json, request: Request, num_received: int) -> Delta:
        token_ids = self._spelling.ids_of(event["response"]) if event["response"] else []
        scores = [each["logprob"] for each in event.get("logprobs") or ()]
        logprobs = [sum(scores) / len(token_ids) for _ in token_ids] if scores else None
        if event.get("done_reason") != "stop":
            return Delta(token_ids, logprobs, at_limit=event["done"])
        # It names neither the token that it stopped on nor that token's probability.
        last = [self._checkpoint.tokenizer.id_of("eos_token") or request.stop_ids[0]]
        return Delta(token_ids + last, [*(logprobs or ()), 0.0], stopped=True)
