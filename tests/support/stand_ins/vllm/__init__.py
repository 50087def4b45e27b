"""A double of vLLM's offline engine, written from the source of 0.36.0, refusals included.

Its GPU has room for VLLM_DOUBLE_TOKENS tokens. What it is told goes to the file VLLM_DOUBLE_LOG.
"""

import json
import multiprocessing
import os
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from upturn.engines.local.transformers.engine import draw
from upturn.engines.protocol import Sampling

SamplingParams, TokensPrompt = SimpleNamespace, dict
sampling_params = SimpleNamespace(RequestOutputKind=SimpleNamespace(DELTA="delta"))


def note(**event):
    with Path(os.environ.get("VLLM_DOUBLE_LOG", os.devnull)).open("a") as log:
        print(json.dumps(event), file=log)


class LLM:
    def __init__(self, model, dtype, max_model_len=None, **options):
        print("INFO: vLLM logs to stdout")
        note(dtype=dtype, max_model_len=max_model_len, **options)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        config = self._model.config
        if dtype == "float16" and config.model_type in ("gemma2", "gemma3", "gemma3_text", "glm4"):
            raise ValueError(f"The model type {config.model_type!r} does not support float16.")
        whole, room = config.max_position_embeddings, int(os.getenv("VLLM_DOUBLE_TOKENS", "9999"))
        context = min(whole, room) if max_model_len == -1 else max_model_len or whole
        if context > min(whole, room):
            raise ValueError(f"To serve a request of the max seq len ({context}), more is needed")
        # As once CUDA has started. A spawned process imports the main module again.
        core = multiprocessing.get_context("spawn").Process()
        core.start()
        core.join()
        if core.exitcode:
            raise RuntimeError("Engine core initialization failed.")
        self.llm_engine = self.engine_core = self
        self.model_config, self._requests = SimpleNamespace(max_model_len=context), {}

    def add_request(self, request_id, prompt, params):
        ids = prompt["prompt_token_ids"]
        if len(ids) >= self.model_config.max_model_len:
            raise ValueError("The decoder prompt is longer than the maximum model length.")
        end = min(len(ids) + params.max_tokens, self.model_config.max_model_len)
        self._requests[request_id] = ids, end, params, torch.Generator().manual_seed(params.seed)

    def abort_request(self, request_ids):
        note(aborted=[each for each in request_ids if self._requests.pop(each, None)])

    def has_unfinished_requests(self):
        return bool(self._requests)

    def step(self):
        assert self._requests, "The real one would wait for ever."
        return [self._advance(key, *request) for key, request in list(self._requests.items())]

    def shutdown(self):
        note(shut_down=True)

    @torch.inference_mode()
    def _advance(self, request_id, ids, end, params, generator):
        logprobs = self._model(torch.tensor([ids])).logits[:, -1].log_softmax(-1)
        sampling = Sampling(params.temperature, params.top_k, params.top_p)
        ids.append(token := int(draw(logprobs, sampling, torch.rand(1, generator=generator))))
        stops = params.stop_token_ids + [self._model.config.eos_token_id] * (not params.ignore_eos)
        reason = "stop" if token in stops else "length" if len(ids) == end else None
        if reason:
            del self._requests[request_id]
        choices = {token: SimpleNamespace(logprob=float(logprobs[0, token]))}
        output = SimpleNamespace(token_ids=[token], logprobs=[choices], finish_reason=reason)
        return SimpleNamespace(request_id=request_id, outputs=[output], num_cached_tokens=None)
