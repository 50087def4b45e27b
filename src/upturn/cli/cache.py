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

    converted, parts = cache_dir() / "openvino", prune or []
    if Part.models in parts:
        shutil.rmtree(converted, ignore_errors=True)
    model_bytes = sum(file.stat().st_size for file in converted.glob("*/*"))
    usage = {}
    names: tuple[Table, ...] = ("generations", "features")
    with closing(Store()) as store:
        for name in names:
            if name in parts:
                store.clear(name)
            usage[str(name)] = store.usage(name)
    usage["models"] = len(list(converted.glob("*/*.xml"))), model_bytes
    rows = [[name, f"{count:,}", f"{size / 1e6:,.1f}"] for name, (count, size) in usage.items()]
    print(f"{cache_dir()}\n\n{table(['Part', 'Entries', 'MB'], rows)}")
