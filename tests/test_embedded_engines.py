import logging
import queue
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch
import transformers
from support import tiny
from support.untrained import reading
from test_engine_contract import GREEDY, PROMPT, assert_greedy, needs

from upturn import Corrector
from upturn.core.config import Recipe, Runtime
from upturn.core.errors import EngineError, InputError
from upturn.corrector.calibration import SavedCalibration
from upturn.engines.local import cores, hardware
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.local.openvino import engine as openvino
from upturn.engines.local.openvino import export as openvino_export
from upturn.engines.protocol import Assembler, EngineInfo, Request, Sampling, generate, stream
from upturn.engines.select import open_engine
from upturn.engines.store.database import generation_keys

BOTH = ["transformers", pytest.param("openvino", marks=needs("openvino"))]


def opened(folder, name, **settings):
    runtime = Runtime(engine=name, device="cpu", **settings)
    return closing(open_engine(LocalCheckpoint.open(str(folder)), runtime))


def assert_close(folder, engine, share=0.12):
    """Measured by the spread of the model's logits, which some families keep nearly flat.

    It samples, since a greedy random model repeats one token, which shows little.
    """
    requests = [Request(PROMPT[:length], 60, sampling=Sampling(1, 0, 1)) for length in (110, 40)]
    for request, [whole] in zip(requests, generate(engine, requests), strict=True):
        reference = tiny.reference_logprobs(folder, request.prompt_ids, whole.token_ids)
        gaps = reference[range(60), whole.token_ids] - torch.tensor(whole.logprobs)
        assert gaps.abs().mean() < share * reference.std()


@needs("openvino")
@pytest.mark.parametrize("model_type", sorted({*openvino_export.MODEL_TYPES} - {"smollm3"}))
def test_the_converted_model_agrees_with_transformers(tmp_path, model_type):
    folder = tiny.save_model(tmp_path / "model", model_type, sliding_window=None)
    with opened(folder, "auto") as engine:
        assert engine.info == EngineInfo("openvino", engine.info.identity, "int8", tuning="")
        assert_close(folder, engine)


@needs("openvino")
@pytest.mark.parametrize("has_vnni", [False, True])
def test_smollm3_keeps_its_layers_without_rotary_embedding_in_both_forms(
    tmp_path, monkeypatch, has_vnni
):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: has_vnni)
    if not has_vnni:  # so that the engine's process runs the kernels of such a processor
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    folder, rotary = (
        tiny.save_model(tmp_path / str(last), "smollm3", no_rope_layers=[1, last])
        for last in (0, 1)
    )
    with opened(folder, "auto") as engine:
        assert engine.info.tuning == "products=rotated keys_and_values=u8"
        assert_close(folder, engine, share=0.075)
        with pytest.raises(AssertionError):
            assert_close(rotary, engine, share=0.075)
    request, plain = Request(PROMPT, 1), replace(engine.info, tuning="")
    assert generation_keys(engine.info, request) != generation_keys(plain, request)


@needs("openvino")
def test_int4_is_near_the_model_keeps_its_samples_apart_and_stays_with_its_calibration(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "smollm3", no_rope_layers=[1, 0])
    with opened(folder, "auto", precision="int4") as low, opened(folder, "auto") as usual:
        assert_close(folder, low, share=0.25)
        assert (low.info.precision, usual.info.precision) == ("int4", "int8")
        assert generation_keys(low.info, Request(PROMPT, 1)) != generation_keys(
            usual.info, Request(PROMPT, 1)
        )
    card = {"recipe": {"model": str(folder)}, "calibration": None, "seen_questions": []}
    SavedCalibration(**card, training={"job": {"precision": "int4"}}).save(tmp_path)
    for given, used in [(None, "int4"), ("int8", "int8")]:
        with Corrector.from_pretrained(tmp_path, device="cpu", precision=given) as corrector:
            assert corrector.backend.engine.info.precision == used
    with Corrector.from_pretrained(tmp_path, engine="transformers") as corrector:
        assert corrector.backend.engine.info.name == "transformers"


def test_a_precision_that_the_engine_lacks_is_refused(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "gpt_neox")
    for name, cause in [("transformers", "is for the openvino engine"), ("auto", "cannot run")]:
        with pytest.raises(InputError, match=cause):
            opened(folder, name, precision="int4")


@needs("openvino")
def test_samples_are_admitted_by_the_room_they_use_and_survive_outgrowing_it(
    tiny_model, monkeypatch
):
    monkeypatch.setattr(hardware, "kv_cache_bytes", lambda *_: 24 * 32 * 160)  # 24 blocks
    monkeypatch.setattr(openvino, "GROWTH_TOKENS", 32)
    requests = [Request(PROMPT[start : start + 20], 300, sampling=GREEDY) for start in range(8)]
    with opened(tiny_model, "openvino") as engine:
        events = list(stream(engine, requests))
    # Only two whole budgets fit.
    assert len({index for index, _ in events[:200]}) == 8
    for index, request in enumerate(requests):
        assembler = Assembler()
        *_, whole = (assembler.add(chunk) for owner, chunk in events if owner == index)
        assert len(whole.token_ids) == 300
        assert_greedy(tiny_model, request, whole)


SHARING_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 16,
    "vocab_size_per_layer_input": len(tiny.TOKENIZER),
    "hidden_size_per_layer_input": 8,
}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma4_text", {**SHARING_KEYS, "global_head_dim": 64}),
        ("gemma3n_text", {**SHARING_KEYS, "laurel_rank": 8, "activation_sparsity_pattern": None}),
        ("deepseek_v3", {**LATENT, "head_dim": 8, "num_key_value_heads": 2}),
    ],
)
def test_transformers_batches_families_with_unusual_keys(tmp_path, model_type, changes):
    folder = tiny.save_model(tmp_path / "model", model_type, **changes)
    with opened(folder, "transformers") as engine:
        assert_close(folder, engine)
    encoder = reading(Recipe(model=str(folder)), Runtime(device="cpu"))[1].encoder
    assert encoder.read(PROMPT[:5], [(PROMPT, [3])])[0].any() and encoder.memory_bytes(9)


def test_a_model_that_also_takes_images_writes_as_its_text_model_does(tmp_path):
    text = tiny.save_model(tmp_path / "text", "mistral", sliding_window=None)
    writer = transformers.AutoModelForCausalLM.from_pretrained(text)
    vision = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Mistral3Config(
        text_config=writer.config, vision_config=vision, tie_word_embeddings=False
    )
    whole = transformers.Mistral3ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = writer.model, writer.lm_head
    whole.save_pretrained(tmp_path / "whole")
    tiny.TOKENIZER.save_pretrained(tmp_path / "whole")
    with opened(tmp_path / "whole", "auto") as engine:
        assert_close(text, engine)


@pytest.mark.parametrize(
    ("model_type", "cause"), [("mamba", "cannot batch the linear"), ("vit", "is a vit model")]
)
def test_what_transformers_cannot_run_is_refused_by_name(tmp_path, model_type, cause):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=cause):
        opened(tmp_path, "transformers")


def test_another_family_falls_back_and_the_log_says_why(tmp_path, caplog):
    folder = tiny.save_model(tmp_path / "model", "gpt_neox")
    with caplog.at_level(logging.INFO, "upturn"), opened(folder, "auto") as engine:
        assert engine.info.name == "transformers"
    assert "Not using the int8 openvino engine" in caplog.text


def test_a_sliding_window_model_falls_back_and_the_log_says_why(tmp_path, caplog):
    folder = tiny.save_model(tmp_path / "model", "mistral", sliding_window=16)
    requests = [Request(PROMPT[:length], 30, sampling=GREEDY) for length in (70, 8, 40)]
    with caplog.at_level(logging.INFO, "upturn"), opened(folder, "auto") as engine:
        for request, [whole] in zip(requests, generate(engine, requests), strict=True):
            assert_greedy(folder, request, whole)
    assert "Not using the int8 openvino engine" in caplog.text
    assert "Engine: transformers" in caplog.text
    with pytest.raises(InputError, match="cannot run"):
        opened(folder, "openvino")


@pytest.mark.parametrize("name", BOTH)
def test_prefixes_are_computed_once_and_a_small_cache_only_delays(tiny_model, name, monkeypatch):
    monkeypatch.setattr(hardware, "kv_cache_bytes", lambda *_: 2**20)
    requests = [Request((*PROMPT[:cut], 7, 7), 20, range(4), GREEDY) for cut in (64, 96, 110)]
    with opened(tiny_model, name) as engine:
        generate(engine, requests)
        computed = sum(4 * len(request.prompt_ids) for request in requests) - engine.reused_tokens
        assert computed <= 110 + 3 * (2 + 4)  # the longest prefix, then each turn and first token

        crowd = Request(PROMPT, 100, range(40), GREEDY)
        [samples] = generate(engine, [crowd])
        assert {len(whole.token_ids) for whole in samples} == {100}
        assert_greedy(tiny_model, crowd, samples[-1])


@pytest.mark.parametrize("name", BOTH)
def test_an_engine_waits_while_the_encoder_has_the_cores(tiny_model, name):
    events = queue.SimpleQueue()
    with opened(tiny_model, name) as engine:
        generate(engine, [Request(PROMPT, 1)])
        with cores.claimed():
            engine.submit(Request(PROMPT, 1), events.put)
            with pytest.raises(queue.Empty):
                events.get(timeout=0.5)
        assert events.get(timeout=60).finish_reason == "length"
        with cores.claimed():
            engine.submit(Request(PROMPT, 1), events.put)
            engine.close()
        assert isinstance(events.get(timeout=60), EngineError)


@needs("openvino")
@pytest.mark.parametrize(
    ("ending", "message"), [("kill", "out of memory"), ("terminate", "status")]
)
def test_openvino_reports_the_death_of_its_process_and_starts_another(tiny_model, ending, message):
    def steppers():
        children = psutil.Process().children()
        return [
            child for child in children if "upturn.engines.local.openvino.steps" in child.cmdline()
        ]

    request = Request(PROMPT, 20, sampling=GREEDY)
    with opened(tiny_model, "openvino") as engine:
        generate(engine, [request])
        [child] = steppers()
        getattr(child, ending)()
        with pytest.raises(EngineError, match=message):
            generate(engine, [request])
        assert_greedy(tiny_model, request, generate(engine, [request])[0][0])
    assert not steppers()


@needs("openvino")
def test_an_interrupted_conversion_leaves_nothing_that_looks_finished(tiny_model, monkeypatch):
    checkpoint, start = LocalCheckpoint.open(tiny_model), subprocess.Popen

    def killed(command, **options):
        child = start(command, **options)
        child.kill()
        return child

    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", killed)
        with pytest.raises(EngineError, match="--engine transformers"):
            openvino_export.converted(checkpoint)
    folder = openvino_export.converted(checkpoint)
    assert (folder / "openvino_model.bin").is_file()
    monkeypatch.setattr(subprocess, "Popen", None)  # a second conversion would now fail
    assert openvino_export.converted(checkpoint) == folder


@needs("openvino")
def test_a_request_that_outgrows_the_room_fails_alone(tiny_model, monkeypatch):
    monkeypatch.setattr(hardware, "kv_cache_bytes", lambda *_: 6 * 32 * 160)  # 6 blocks
    requests = [Request(PROMPT[:9], 400), Request(PROMPT * 3, 1), Request(PROMPT[:5], 60)]
    requests.append(Request(PROMPT[:7], 9, sampling=Sampling(1e-50)))
    with opened(tiny_model, "openvino") as engine, ThreadPoolExecutor(4) as pool:
        long, wide, *others = (pool.submit(generate, engine, [each]) for each in requests)
        assert all("outgrew" in str(each.exception()) for each in (long, wide))
        assert [len(each.result()[0][0].token_ids) for each in others] == [60, 9]
