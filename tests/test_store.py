import signal
import sqlite3
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import tiny
from support.scripted import ScriptedEngine

from upturn.core.errors import InputError, UpturnError
from upturn.engines.protocol import Chunk, EngineInfo, Request, Sampling
from upturn.engines.store.database import Store, generation_keys
from upturn.engines.store.samples import Samples
from upturn.engines.tokens.stream import Source

INFO = EngineInfo("scripted", "scripted", "exact")
REQUEST = Request((1, 2, 3), 50, range(4), stop_ids=(tiny.EOS,))

KILLED_AFTER_TWO = f"""
import os, signal
from upturn.engines.protocol import *
from upturn.engines.store.database import Store
from upturn.engines.store.samples import Samples
from upturn.engines.tokens.stream import Source

class Doomed:
    info = {INFO!r}
    def submit(self, request, listener):
        [sample] = request.samples
        logprobs = (-0.5,) if sample == 3 else None
        listener(Chunk(sample, (10 + sample,), logprobs, "stop" if sample % 2 else None))
        if sample == 3:
            os.kill(os.getpid(), signal.SIGKILL)

Source(Doomed(), Samples(Doomed.info, Store())).wholes([{REQUEST!r}])
"""


def test_killed_after_two_of_four_samples_then_resumed():
    assert subprocess.run([sys.executable, "-c", KILLED_AFTER_TWO]).returncode == -signal.SIGKILL
    engine = ScriptedEngine(lambda prompt, rng: str(rng.random()))
    [samples] = Source(engine, Samples(INFO, Store())).wholes([REQUEST])
    assert [sample for _, sample in engine.generated] == [0, 2]
    assert len({whole.token_ids for whole in samples}) == 4
    assert (samples[1], samples[3]) == (
        Chunk(1, (11,), None, "stop"),
        Chunk(3, (13,), (-0.5,), "stop"),
    )


def test_a_key_holds_all_that_decides_a_sample_and_nothing_else():
    def key(info=INFO, **changes):
        return generation_keys(info, replace(REQUEST, **changes))[0]

    different = [
        key(),
        key(replace(INFO, identity="revised")),
        key(replace(INFO, precision="int8")),
        key(prompt_ids=(1, 2)),
        key(max_tokens=51),
        key(seed=1),
        key(stop_ids=()),
        *(key(sampling=Sampling(**{name: 1})) for name in ("temperature", "top_k", "top_p")),
    ]
    assert len(set(different)) == len(different)
    assert key() == key(replace(INFO, name="ray:scripted"), samples=[0], group="another")


def test_two_runs_that_make_one_sample_agree_on_the_first():
    first, second = Chunk(0, (1,), None, "stop"), Chunk(0, (2,), None, "stop")
    assert Store().add_generation("key", first) == Store().add_generation("key", second) == first


def test_a_damaged_or_newer_store_is_refused_and_left_alone(tmp_path: Path):
    (tmp_path / "damaged").write_bytes(b"not a database" * 99)
    with pytest.raises(UpturnError, match="move the file away"):
        Store(tmp_path / "damaged")
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="Upgrade"):
        Store(tmp_path / "newer")
