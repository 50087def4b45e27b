import subprocess
import sys

import pytest
import torch
import transformers
from support import tiny
from support.scripted import ScriptedEngine
from support.untrained import reading
from test_engine_contract import PROMPT

from upturn.core.config import Recipe, Runtime
from upturn.core.errors import InputError
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.lab.questions.reading import Question
from upturn.paper import encoder as encoder_module
from upturn.paper import int8 as torch_int8
from upturn.paper.encoder import Encoder
from upturn.paper.training.examples import Sampler

CPU = torch.device("cpu")
RESPONSES = [(PROMPT[40:60], [1, 20, 7, 8]), (PROMPT[5:15], [4])]


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return str(tiny.save_model(tmp_path_factory.mktemp("deep"), "smollm3", num_hidden_layers=12))


def assert_reads_as_one_plain_pass(encoder, folder, layers, middle_layer):
    model = transformers.AutoModel.from_pretrained(folder)
    features = encoder.read(PROMPT[:30], RESPONSES)
    for (ids, lengths), rows in zip(RESPONSES, features, strict=True):
        states = model(torch.tensor([PROMPT[:30] + ids]), output_hidden_states=True).hidden_states
        last, middle = model.norm(states[layers])[0, 30:], states[middle_layer][0, 30:]
        expected = torch.stack([*(last[n - 1] for n in lengths), middle[-1], middle.mean(0)])
        errors = (torch.from_numpy(rows) - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < (1e-4 if encoder.precision == "float32" else 0.08)


def test_it_gives_last_hidden_states_a_chunk_at_a_time_with_no_output_layer(
    tiny_model, monkeypatch
):
    monkeypatch.setattr(encoder_module, "CHUNK_TOKENS", 7)
    encoder = Encoder(LocalCheckpoint.open(tiny_model), CPU)
    assert_reads_as_one_plain_pass(encoder, tiny_model, 2, 1)
    assert not hasattr(encoder._model, "lm_head")


@pytest.mark.parametrize("int8", [False, True])
def test_only_the_first_layers_are_loaded(deep_model, int8):
    encoder = Encoder(LocalCheckpoint.open(deep_model), CPU, 3, int8)
    assert_reads_as_one_plain_pass(encoder, deep_model, 3, 2)
    assert len(encoder._model.layers) == 3
    assert (encoder.precision == "int8") == (int8 and torch_int8.runs_on(CPU))


def test_a_reasoner_with_no_relative_is_read_by_its_first_layers(deep_model):
    def encoder(**settings):
        return reading(Recipe(model=deep_model, **settings))[1].encoder

    # The release's heads name their encoder, and read all of it.
    chosen = [encoder(), encoder(encoder=deep_model), encoder(encoder_layers=5)]
    assert [each.layers for each in chosen] == [8, 12, 5]
    assert len({each.identity for each in chosen}) == 3
    with pytest.raises(InputError, match=r"encoder_layers is 13.*has 12"):
        encoder(encoder_layers=13)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_a_long_trace_needs_no_square_of_memory(tiny_model):
    code = """
import resource, sys, torch
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.paper.encoder import Encoder
encoder = Encoder(LocalCheckpoint.open(sys.argv[1]), torch.device("cpu"))
for length in (600, 16_000):
    encoder.read((1, 2), [((3,) * length, [length])])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)
"""
    short, long = subprocess.check_output([sys.executable, "-c", code, tiny_model]).split()
    assert float(long) - float(short) < 250  # MB; one whole mask would take 1,000


def test_training_keeps_no_cut_features_in_memory(tiny_model):
    engine = ScriptedEngine(lambda *_: "A.\n\n" * 100 + "It is 1.")
    backend, reader = reading(Recipe(model=tiny_model))
    with backend.connect(engine):
        sampler = Sampler(backend, reader, lambda *_: False)
        [example] = sampler.examples([Question("Why?", "2")], 1, repr)
        [features] = reader.read([sampler.rollout(example)])
        assert features.cuts.shape == (example.num_cuts, 64) == (100, 64)
    held = [feature.untyped_storage().nbytes() for feature in example.named_features.values()]
    assert max(held) <= 3 * 64 * 4


@pytest.mark.parametrize("engine", ["transformers", None])
def test_longrope_is_refused_past_its_original_context(tmp_path, tiny_model, engine):
    rope = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_type": "longrope"}
    phi = tiny.save_model(
        tmp_path / "phi", "phi3", original_max_position_embeddings=128, rope_parameters=rope
    )
    roles = {"model": str(phi), "encoder": tiny_model} if engine else {"model": str(phi)}
    with pytest.raises(InputError, match="128-token context"):
        backend, _ = reading(Recipe(**roles), Runtime(engine="transformers"))
        backend.connect(None if engine else ScriptedEngine())
