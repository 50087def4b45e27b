"""Strategies that stop traces, `calibrate` and `replay` are killed, and then run again."""

import json
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.scripted import sums
from support.thinker import Thinker
from test_replay import invented, saved
from test_workflow import write_rows

import upturn
from upturn import cli
from upturn.core.config import Config
from upturn.engines.store.database import Store
from upturn.lab.replay.calibrate import calibrate

TRAITS = {"steps": 16, "sure_after": 6, "wrong": 0.3, "wrong_at_once": 0.6, "in_segments": True}
STORING, REPLACING = (Store, "add_generation"), (Path, "replace")


def evaluating(model, folder):
    strategies = ["confident_answer", "stable_answer", "adaptive_vote", "auto"]
    config = {"model": model, "test_data": folder.parent / "sums.jsonl", "eval_examples": 3}
    config |= {"strategies": strategies, "output": folder / "out", "archive": folder / "a.jsonl"}
    upturn.evaluate(config, engine=(engine := Thinker(**TRAITS)))
    return engine.produced, [(folder / "out/records.jsonl").read_text()]


def calibrating(model, folder):
    config = Config(
        data=folder.parent / "sums.jsonl", model=model, samples=1, output=folder / "out"
    )
    calibrate(config, engine=(engine := Thinker(**TRAITS)))
    return engine.produced, [
        (folder / "out" / n).read_text() for n in ("heads.json", "traces.jsonl")
    ]


def replaying(_, folder):
    table, plot = folder.parent / "table.jsonl", folder / "plot.svg"
    flags = ["--strategy", "auto", "--orders", 1, "--plot", plot, "--overwrite"]
    sys.argv = ["upturn", "replay", *map(str, [table, *flags])]
    with suppress(SystemExit):
        cli.main()
    return 0, [plot.read_text()]


def in_child(work, model, folder, kill_point, results):
    os.environ["UPTURN_CACHE"] = str(folder / "cache")
    if kill_point:
        (owner, name), calls = kill_point[0], iter(range(1, 10**6))
        original = getattr(owner, name)

        def fatal(*arguments, **options):
            if next(calls) == kill_point[1]:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **options)

        setattr(owner, name, fatal)
    results.write_text(json.dumps(work(model, folder)))


@pytest.mark.parametrize(
    ("work", "points"),
    [
        (evaluating, [(STORING, 9), (STORING, 70), (REPLACING, 5)]),
        (calibrating, [(STORING, 20), (STORING, 55), (REPLACING, 2), (REPLACING, 3)]),
        (replaying, [(REPLACING, 1)]),
    ],
)
def test_after_a_kill_the_same_command_gives_the_same_files_for_fewer_tokens(
    model, tmp_path, work, points
):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["upturn.lab.runs.workflow", "upturn.lab.replay.calibrate"])
    write_rows(tmp_path / "sums.jsonl", sums(20))
    saved(tmp_path / "table.jsonl", invented(3))

    def run(folder, kill_point=None):
        child = context.Process(target=in_child, args=[work, model, folder, kill_point, results])
        child.start()
        child.join()
        assert child.exitcode == (-signal.SIGKILL if kill_point else 0), kill_point
        return None if kill_point else json.loads(results.read_text())

    results = tmp_path / "results.json"
    all_tokens, expected = run(tmp_path / "whole")
    for number, point in enumerate(points):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "plot.svg").write_text("an earlier plot")
        run(folder, point)
        assert (folder / "plot.svg").read_text() == "an earlier plot"
        tokens, files = run(folder)
        assert files == expected, point
        assert tokens < max(all_tokens, 1), point
