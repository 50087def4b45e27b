"""Checks a CUDA machine in under 10 minutes, with no download. With no GPU it checks the CPU.

    python benchmarks/gpu.py

On random models, and on vLLM too if it is installed, it runs the engines' contract suite, reads
with the encoder while the engine writes, and times upturn against the bare engine. It needs
upturn's `dev` extra.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import torch

from upturn.core.config import Recipe, Runtime
from upturn.corrector.corrector import Corrector
from upturn.engines.local import hardware
from upturn.engines.protocol import generate
from upturn.engines.servers.vllm import sampling_fields
from upturn.engines.tokens.backend import Backend
from upturn.paper.encoder import Encoder
from upturn.paper.reader import Reader
from upturn.strategies.single import Single

ROOT = Path(__file__).parents[1]
DEVICE = hardware.choose_device("auto")
# The model's width and layers, and a round's questions and their budget.
WIDTH, LAYERS, QUESTIONS, BUDGET = (
    (1024, 16, 128, 256) if DEVICE.type == "cuda" else (512, 4, 32, 64)
)
ROUNDS = 3
LEAST_COSINE = 0.99


def contract(engine):
    name = "cuda" if (engine, DEVICE.type) == ("transformers", "cuda") else engine
    chosen = f"{name} and not double and not server and not ray"
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_engine_contract.py", "-k", chosen]
    return subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode == 0


def random_model(folder):
    sys.path.append(str(ROOT / "tests"))
    from support import tiny

    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": LAYERS}
    sizes |= {"num_attention_heads": WIDTH // 64, "num_key_value_heads": 4, "head_dim": 64}
    return str(
        tiny.save_model(folder, **sizes, max_position_embeddings=4096, initializer_range=0.02)
    )


def questions(kind, number):
    """No two rounds share a prompt, which a cache would favour."""
    return [f"{kind}{number}-{index}: what is {index} + 7?" for index in range(QUESTIONS)]


def requests(backend, texts):
    return [backend.reasoner.request(backend.reasoner.prompt_ids(t), [0]) for t in texts]


def rates(write, kind):
    """Tokens a second in each round but the first, which warms up."""
    found = []
    for number in range(ROUNDS + 1):
        started = time.perf_counter()
        tokens = write(questions(kind, number))
        found.append(round(tokens / (time.perf_counter() - started)))
    return found[1:]


def cosine_beside_the_engine(backend, encoder):
    """The least, between features read during generation and those read on the CPU alone."""
    prompt, response = tuple(range(20)), [(tuple(range(250)) * 4, [1, 500, 1000])]
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(generate, backend.engine, requests(backend, questions("e", 0)))
        [features] = encoder.read(prompt, response)
        writing.result()
    on_cpu = Encoder(encoder.checkpoint, torch.device("cpu"), encoder.layers)
    with closing(on_cpu):
        [expected] = on_cpu.read(prompt, response)
    return float(torch.cosine_similarity(torch.tensor(features), torch.tensor(expected)).min())


def bare_vllm(backend):
    import vllm

    settings = {"dtype": backend.engine.info.precision, "max_model_len": backend.longest_sequence}
    llm = vllm.LLM(backend.recipe.model, **settings, gpu_memory_utilization=0.5)

    def write(texts):
        asked = requests(backend, texts)
        prompts = [{"prompt_token_ids": list(each.prompt_ids)} for each in asked]
        sampling = [vllm.SamplingParams(**sampling_fields(r, r.seed_of(0))) for r in asked]
        return sum(len(each.outputs[0].token_ids) for each in llm.generate(prompts, sampling))

    return write


def check(engine, model):
    passed = contract(engine)
    os.environ["UPTURN_CACHE"] = f"{model}-{engine}"  # or one engine's samples would serve the next
    backend = Backend(recipe := Recipe(model=model, max_tokens=BUDGET), Runtime(engine=engine))
    reader = Reader(backend, recipe)
    with backend.connect():
        corrector = Corrector(backend, strategy=Single(), name="single")

        def through_upturn(texts):
            return sum(each.usage.generated_tokens for each in corrector.ask_many(texts))

        def directly(texts):
            return sum(
                len(w.token_ids) for [w] in generate(backend.engine, requests(backend, texts))
            )

        ours = rates(through_upturn, "u")
        bare = None if engine == "vllm" else rates(directly, "b")
        cosine = cosine_beside_the_engine(backend, reader.encoder)
    bare = bare or rates(bare_vllm(backend), "b")
    return {
        "engine": engine,
        "precision": backend.engine.info.precision,
        "passed": passed and cosine >= LEAST_COSINE,
        "contract_passed": passed,
        "encoder_cosine": cosine,
        "upturn_tokens_per_second": ours,
        "bare_tokens_per_second": bare,
        "share_of_bare": sum(ours) / sum(bare),
    }


def main():
    started, engines = time.perf_counter(), ["transformers"]
    engines += ["vllm"] * bool(importlib.util.find_spec("vllm"))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        model = random_model(Path(folder, "model"))
        results = [check(engine, model) for engine in engines]
    about = {"hardware": hardware.describe(DEVICE), "ran_on_a_gpu": DEVICE.type == "cuda"}
    print(json.dumps({**about, "seconds": time.perf_counter() - started, "engines": results}))
    sys.exit(not all(result["passed"] for result in results))


if __name__ == "__main__":
    main()
