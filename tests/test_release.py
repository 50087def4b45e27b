"""Each release recorded what its programs in `release/` see. Never edit the fixtures."""

import json
from functools import cache
from pathlib import Path

import pytest
from release.record import observe

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = {
    commit: json.loads((FIXTURES / commit / "seen.json").read_text())
    for commit in ("b04aa08", "ccaad33")
}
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


# The changelog gives these their upgrade steps.
CHANGED = [("parameters", "Corrector.from_pretrained", "store", "default")]


@cache
def seen(commit):
    return observe(FIXTURES / commit)


@pytest.mark.parametrize(("commit", "program"), [(c, p) for c in RELEASED for p in RELEASED[c]])
def test_a_program_sees_what_it_saw_in_the_release(commit, program):
    found = differences(RELEASED[commit][program], seen(commit)[program])
    assert not [difference for difference in found if difference[0] not in CHANGED]


def test_the_comparison_notices_a_lost_field_and_a_changed_value():
    released = {"kept": {"a": [1, 0.5]}, "lost": {}}
    assert not list(differences(released, {**released, "new": 1}))
    found = differences(released, {"kept": {"a": [1, 0.51]}})
    assert [path for path, _, _ in found] == [("kept", "a", 1), ("lost",)]
