"""Input past a limit is refused by a process whose memory and processor time are capped."""

import gzip
import json
import resource
import subprocess
import sys

import pytest
from test_replay import row, sample

from upturn.lab.replay import table


def capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    command = [sys.executable, "-m", "upturn", *map(str, arguments)]
    return subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)


def many(line, count):
    """Members of a gzip file follow each other, so one is compressed for all."""
    return gzip.compress(line.encode()) * count


LONG = json.dumps(row(sample("1", 10**8, *["2"] * 200_000))) + "\n"
WIDE = json.dumps(row(*[{"answer": "1", "tokens": 1}] * 10_000)) + "\n"


@pytest.mark.parametrize(
    ("line", "count", "cause"),
    [
        ("0" * 10**6, 10_000, "line 1: a line may have"),
        (LONG, 5_000, f"a table {table.MAX_TABLE_CHARS:,}"),
        (WIDE, 900, f"line 201: a table may have {table.MAX_TABLE_SAMPLES:,} samples"),
        ("\n" * 10**6, 10_000, "lines"),
    ],
    ids=["line", "table", "samples", "blank"],
)
def test_a_table_that_is_too_large(tmp_path, line, count, cause):
    (tmp_path / "t.jsonl.gz").write_bytes(many(line, count))
    ended = capped("replay", tmp_path / "t.jsonl.gz")
    assert ended.returncode == 2 and cause in ended.stderr


def test_too_many_candidates(tmp_path):
    ended = capped("replay", tmp_path / "t.jsonl", "--samples", 10**9)
    assert ended.returncode == 2 and "1024" in ended.stderr
