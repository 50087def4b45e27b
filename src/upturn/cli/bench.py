import json
from typing import Annotated, Any

from typer import Option

from upturn.cli import options
from upturn.core.errors import InputError
from upturn.core.extras import require
from upturn.core.markdown import table


@options.taking("model", "device")
def bench(
    workload: Annotated[
        str | None,
        Option(help="rescue, of short answers (the default); thinking; or lone, one at a time."),
    ] = None,
    thinking: Annotated[
        bool | None, Option("--thinking/--no-thinking", help="Another way to name the workload.")
    ] = None,
    engine: Annotated[
        list[str] | None, Option(help="Time these, not the embedded engines. Repeatable.")
    ] = None,
    precision: Annotated[
        list[str] | None, Option(help="Of the openvino engine: int8 or int4. Repeatable.")
    ] = None,
    rollouts: Annotated[
        int | None, Option(min=1, help="Failed rollouts to rescue, or lone questions.")
    ] = None,
    cuts: Annotated[int | None, Option(min=1, help="Cuts of each, G.")] = None,
    suffixes: Annotated[int | None, Option(min=1, help="Endings at each cut, M.")] = None,
    as_json: options.AsJson = False,
    **flags: Any,
) -> None:
    """Time a workload on each engine, beside plain transformers generate.

    The lone and thinking workloads time llama.cpp too, if llama-server is on the path. Unless you
    give its size, a workload takes about 20 minutes, or up to 45 for thinking with llama.cpp.
    """
    require("local", "upturn bench")
    from upturn.lab.bench.llamacpp import PEER
    from upturn.lab.bench.measure import benchmark

    implied = "thinking" if thinking else "rescue"
    if thinking is not None and workload not in (None, implied):
        raise InputError(f"The thinking flag asks for the {implied} workload, not {workload}.")
    shape = rollouts, cuts, suffixes
    model, device = flags.get("model"), flags.get("device", "auto")
    rows = benchmark(model, device, engine or [], shape, workload or implied, precision or [])
    if as_json:
        print(*map(json.dumps, rows), sep="\n")
        return
    header = [
        "Engine",
        "Precision",
        "Tokens/s",
        "Speed-up",
        "Peak GB",
        "Prompt tokens reused",
        "Of ceiling",
        "Of bandwidth",
        "Work done",
    ]
    cells = [
        [
            row["engine"],
            row["precision"],
            f"{row['tokens_per_second']:.1f}",
            f"{row['speedup']:.1f}×",
            f"{row['peak_memory_gb']:.1f}",
            "unknown"
            if row["reused_prompt_tokens"] is None
            else f"{row['reused_prompt_tokens']:,}",
            f"{row['share_of_ceiling']:.0%}",
            f"{row['share_of_bandwidth']:.0%}" if row["share_of_bandwidth"] else "",
            f"{row['share_of_work']:.1%}",
        ]
        for row in rows
    ]
    baseline = rows[0]
    rates = ", ".join(f"{name} {rate:.0f}" for name, rate in baseline["matrix_gops"].items())
    print(table(header, cells))
    print(
        f"\n{baseline['model']} on {baseline['hardware']}. {baseline['sequences']} sequences: "
        f"{baseline['prompt_tokens']:,} prompt tokens and {baseline['suffix_tokens']:,} to "
        f"generate, at a mean context of {baseline['mean_context']:,.0f}. "
        f"generate ran in batches of {baseline['batch_size']}. The ceiling is "
        f"{baseline['ceiling_tokens_per_second']:.0f} tokens/s (GOPS: {rates}). "
        f"Memory gives {baseline['memory_gb_per_second']:.0f} GB/s."
    )
    if baseline["share_of_work"] < 1:
        print("generate did its share on evenly spaced batches, at their full contexts.")
    for row in rows[1:]:
        name = f"{row['engine']} in {row['precision']}"
        for theirs, ratio in row["over_llama_cpp"].items() if row["engine"] != PEER else ():
            print(f"{name} is {ratio:.2f} times as fast as {PEER} in {theirs}.")
        if row["share_of_work"] < 1:
            print(f"{name} was stopped at its time limit.")
