"""How `tests/fixtures/COMMIT` was made. From the repository's root, with that release's source:

git archive COMMIT src | tar -x -C RELEASE
PYTHONPATH=RELEASE/src:tests python -m release.record tests/fixtures/COMMIT
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support import tiny

from release.engines import THINKING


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
    command = [sys.executable, "-m", f"release.{folder.name}", *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment)


def observe(fixtures):
    with tempfile.TemporaryDirectory() as scratch:
        return json.loads(run_programs(shutil.copytree(fixtures, Path(scratch, fixtures.name))))


def main():
    folder = Path(sys.argv[1]).resolve()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 3}
    tiny.save_model(folder / "hub/models--example--tiny/snapshots" / ("0" * 40), **sizes)
    thinker = folder / "hub/models--example--thinker/snapshots" / ("0" * 40)
    tiny.save_model(thinker, tokenizer=THINKING, max_position_embeddings=2048, **sizes)
    run_programs(folder, "write")
    shutil.rmtree(folder / "cache/hashes", ignore_errors=True)
    for derived in [*folder.rglob("*.lock"), *folder.glob("run/report.*")]:
        derived.unlink()
    lines = (f"{json.dumps(name)}: {json.dumps(seen)}" for name, seen in observe(folder).items())
    (folder / "seen.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
