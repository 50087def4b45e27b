"""Release b04aa08 recorded what `release/programs.py` sees. Never edit its fixtures."""

import json
from pathlib import Path

import pytest
from release.record import observe

FIXTURES = Path(__file__).parent / "fixtures/b04aa08"
RELEASED = json.loads((FIXTURES / "seen.json").read_text())
# These come from the encoder, which runs in bfloat16 on some processors.
SCORES = ("gate_score", "value")


def differences(released, now, path=()):
    """An object may gain fields. All else must stay as it was."""
    if isinstance(released, dict) and isinstance(now, dict):
        for name, value in released.items():
            yield from differences(value, now.get(name, "MISSING"), (*path, name))
    elif isinstance(released, list) and isinstance(now, list) and len(released) == len(now):
        for index, pair in enumerate(zip(released, now, strict=True)):
            yield from differences(*pair, (*path, index))
    elif released == {}:
        if now == "MISSING":
            yield path, released, now
    elif isinstance(released, float):
        if now != pytest.approx(released, abs=0.05 if path[-1] in SCORES else 1e-6):
            yield path, released, now
    elif released != now:
        yield path, released, now


@pytest.fixture(scope="module")
def seen():
    return observe(FIXTURES)


@pytest.mark.parametrize("program", RELEASED)
def test_a_program_sees_what_it_saw_in_the_release(seen, program):
    assert not list(differences(RELEASED[program], seen[program]))


def test_the_comparison_notices_a_lost_field_and_a_changed_value():
    released = {"kept": {"a": [1, 0.5]}, "lost": {}}
    assert not list(differences(released, {**released, "new": 1}))
    found = differences(released, {"kept": {"a": [1, 0.51]}})
    assert [path for path, _, _ in found] == [("kept", "a", 1), ("lost",)]
