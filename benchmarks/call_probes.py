r"""Whether thinking could stop as soon as the model is sure of its tool call.

    python benchmarks/call_probes.py requests/ http://127.0.0.1:8080 --rows validation \
        --output results/rescue/probes.jsonl

The upstream is llama.cpp, with a template that writes `<tool_call>`. Each request thinks to its
end. A probe then closes a beginning of that thinking, and takes the likeliest reply. The output has
no text, and the same command goes on from it.
"""

import argparse
import json
import operator
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
from rescue import SAMPLING, chosen_rows, tool_requests

from upturn.core.episode import Probe
from upturn.core.files import JsonLines
from upturn.core.hashing import digest
from upturn.lab.statistics import mean_interval, ratio_interval
from upturn.strategies.evidence import Evidence
from upturn.strategies.thresholds import THRESHOLDS

PLACES = (48, 96, 192, 384, 768, 1536)
MAX_TOKENS, CALL_TOKENS = 3072, 96


def call_in(reply):
    """In one spelling, or None."""
    with suppress(ValueError):
        [call] = re.findall(r"<tool_call>(.*?)</tool_call>", reply, re.S)
        return json.dumps(json.loads(call), sort_keys=True)


def watch(upstream, name, fields, is_right):
    def ask(route, **body):
        return httpx.post(f"{upstream}/{route}", json=body, timeout=None).raise_for_status().json()

    def tokens(text):
        return ask("tokenize", content=text, parse_special=True)["tokens"]

    def graded(call):
        stated = json.loads(call or "{}")
        function = {"name": stated.get("name"), "arguments": json.dumps(stated.get("arguments"))}
        return is_right({"tool_calls": [{"function": function}]})

    prompt, [closing_id] = tokens(ask("apply-template", **fields)["prompt"]), tokens("</think>")
    options = {"return_tokens": True, "seed": int(digest(name)[:7], 16), **SAMPLING}
    ids = ask("completion", prompt=prompt, n_predict=MAX_TOKENS, **options)["tokens"]
    thinking = ids.index(closing_id) if closing_id in ids else len(ids)
    final = call_in(ask("detokenize", tokens=ids[thinking:])["content"])
    evidence, probes = Evidence(operator.eq), []
    for place in (each for each in PLACES if each < thinking):
        closed = prompt + ids[:place] + tokens("\n</think>\n\n")
        options = {"return_tokens": True, "n_probs": 1, "temperature": 0}
        reply = ask("completion", prompt=closed, n_predict=CALL_TOKENS, **options)
        call = call_in(ask("detokenize", tokens=reply["tokens"])["content"])
        logprobs = tuple(each["logprob"] for each in reply["completion_probabilities"])
        total = evidence.add(
            Probe(SimpleNamespace(answer=call), logprobs, "", len(reply["tokens"]))
        )
        outcome = {"changed": call != final, "right": graded(call)}
        probes.append({"evidence": total, "tokens": place + evidence.spent, **outcome})
    # A probe that stops the thinking is the reply. One that does not is spent for nothing.
    unstopped = {"tokens": len(ids) + evidence.spent, "changed": False, "right": graded(final)}
    return {"id": name, "full_tokens": len(ids), "unstopped": unstopped, "probes": probes}


def report(rows):
    for threshold in THRESHOLDS[::4]:
        ends = [
            next((p for p in row["probes"] if p["evidence"] >= threshold), row["unstopped"])
            for row in rows
        ]
        gains = [e["right"] - row["unstopped"]["right"] for e, row in zip(ends, rows, strict=True)]
        figures = {
            "changed": mean_interval([end["changed"] for end in ends], (0, 1)),
            "gain": mean_interval(gains, (-1, 1)),
            "tokens": ratio_interval([e["tokens"] for e in ends], [r["full_tokens"] for r in rows]),
        }
        print(json.dumps({"threshold": threshold, "requests": len(rows), **figures}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=Path)
    parser.add_argument("upstream")
    parser.add_argument("--rows", choices=["validation", "test"], required=True)
    parser.add_argument("--first", type=int, help="only so many rows")
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    chosen = chosen_rows(tool_requests(args.requests), "tools", args.rows)[: args.first]

    def row_of(request):
        if request[0] not in known:
            known[request[0]] = watch(args.upstream, *request)
            output.append(known[request[0]])
        return known[request[0]]

    with closing(JsonLines(args.output)) as output, ThreadPoolExecutor(args.at_once) as pool:
        known = {row["id"]: row for row in map(json.loads, output.lines(b'{"id": '))}
        report(list(pool.map(row_of, chosen)))


if __name__ == "__main__":
    main()
