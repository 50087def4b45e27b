"""vLLM, in a child process.

Once CUDA has started, vLLM spawns its workers, and each imports the main module again. Here that
is this one, and not a user's script, which need have no `__main__` guard.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from upturn.core.child import serve
from upturn.core.files import Json


class Progress(NamedTuple):
    """Of one request, in one step."""

    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str | None
    cached_tokens: int = 0
    context: int | None = None  # vLLM's, if the request was refused as too long for it


def _steps(orders: Iterator[Any], model: str, options: Json) -> Iterator[dict[int, Progress]]:
    import vllm

    engine = vllm.LLM(model, **options).llm_engine
    context, reply = engine.model_config.max_model_len, {}
    try:
        for added, cancelled in orders:
            for request in added:
                prompt_ids, config = request["prompt_ids"], request["config"]
                # vLLM would end it early, as if its budget had run out.
                if len(prompt_ids) + config["max_tokens"] > context:
                    reply[request["id"]] = Progress([], [], None, context=context)
                    continue
                deltas = vllm.sampling_params.RequestOutputKind.DELTA
                engine.add_request(
                    str(request["id"]),
                    vllm.TokensPrompt(prompt_token_ids=prompt_ids),
                    vllm.SamplingParams(**config, output_kind=deltas),
                )
            if cancelled:
                engine.abort_request(list(map(str, cancelled)))
            for result in engine.step() if engine.has_unfinished_requests() else ():
                [output] = result.outputs
                pairs = zip(output.token_ids, output.logprobs or (), strict=True)
                reply[int(result.request_id)] = Progress(
                    list(output.token_ids),
                    [choices[token].logprob for token, choices in pairs],
                    output.finish_reason,
                    result.num_cached_tokens or 0,
                )
            yield reply
            reply = {}
    finally:
        engine.engine_core.shutdown()


if __name__ == "__main__":
    serve(_steps)
