import shutil
from contextlib import closing
from enum import StrEnum
from typing import Annotated

from typer import Option

from upturn.core.files import cache_dir
from upturn.core.markdown import table


class Part(StrEnum):
    generations = "generations"
    features = "features"
    models = "models"


def cache(
    prune: Annotated[
        list[Part] | None, Option(help="Delete this part. Generations cost the most to make again.")
    ] = None,
) -> None:
    """Show the cache's size, and prune it."""
    from upturn.engines.store.database import Store, Table

    folders, parts = [cache_dir() / name for name in ("openvino", "gguf")], prune or []
    for folder in folders if Part.models in parts else ():
        shutil.rmtree(folder, ignore_errors=True)
    files = [file for folder in folders for file in folder.glob("*/*")]
    usage = {}
    names: tuple[Table, ...] = ("generations", "features")
    with closing(Store()) as store:
        for name in names:
            if name in parts:
                store.clear(name)
            usage[str(name)] = store.usage(name)
    models = sum(file.suffix in (".xml", ".gguf") for file in files)
    usage["models"] = models, sum(file.stat().st_size for file in files)
    rows = [[name, f"{count:,}", f"{size / 1e6:,.1f}"] for name, (count, size) in usage.items()]
    print(f"{cache_dir()}\n\n{table(['Part', 'Entries', 'MB'], rows)}")
