"""How `tests/fixtures/b04aa08` was made. From the repository's root, with the release's source:

git archive b04aa08 src | tar -x -C RELEASE
PYTHONPATH=RELEASE/src:tests python -m release.record NEW_FOLDER
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support import tiny


def run_programs(folder, *arguments):
    paths = [str(Path(path).resolve()) for path in sys.path if path]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HUB_OFFLINE": "1",
        "UPTURN_CACHE": str(folder / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "release.programs", *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment)


def observe(fixtures):
    with tempfile.TemporaryDirectory() as scratch:
        return json.loads(run_programs(shutil.copytree(fixtures, Path(scratch, "copy"))))


def main():
    folder = Path(sys.argv[1]).resolve()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 3}
    tiny.save_model(folder / "hub/models--example--tiny/snapshots" / ("0" * 40), **sizes)
    run_programs(folder, "write")
    shutil.rmtree(folder / "cache/hashes")
    for derived in [*folder.rglob("*.lock"), *folder.glob("run/report.*")]:
        derived.unlink()
    lines = (f"{json.dumps(name)}: {json.dumps(seen)}" for name, seen in observe(folder).items())
    (folder / "seen.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
