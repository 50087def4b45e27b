r"""Whether thinking could stop as soon as the model is sure of its tool call.

    python benchmarks/call_probes.py requests/ http://127.0.0.1:8080 --rows validation \
        --replies replies.jsonl --output probes.jsonl

`--replies` is from `rescue.py --arm alone`. Those that were cut off go on, to full thinking. A
probe closes a beginning of the thinking, and takes the likeliest reply. The output has no text, and
the same command goes on from it.
"""

import argparse
import json
import operator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

from rescue import (
    after_thinking,
    ask,
    body_of,
    chosen_rows,
    outcome_of,
    replies_alone,
    token_ids,
    tool_requests,
)

from upturn.core.episode import Probe
from upturn.core.files import JsonLines
from upturn.core.hashing import digest
from upturn.lab.statistics import mean_interval, ratio_interval
from upturn.strategies.evidence import Evidence
from upturn.strategies.thresholds import THRESHOLDS

PLACES = (48, 96, 192, 384, 768)
FULL_TOKENS, CALL_TOKENS = 1536, 128


def call_in(message):
    """A name for its one whole call, however that is spelled, or None."""
    with suppress(ValueError):
        [call] = (each["function"] for each in message.get("tool_calls") or ())
        spelled = json.dumps([call["name"], json.loads(call["arguments"])], sort_keys=True)
        return digest(spelled)[:8]


def in_full(upstream, request, alone):
    name, fields, is_right = request
    if not alone["cut_off"] or alone["tokens"] >= FULL_TOKENS:
        return alone
    thinking = alone["message"]["reasoning_content"]
    spent = len(token_ids(upstream, thinking))
    body = body_of(name, after_thinking(fields, thinking), FULL_TOKENS - spent)
    if alone["empty"]:  # the thinking may not have ended
        body["messages"][-1]["reasoning_content"] = thinking
        body["continue_final_message"] = "reasoning_content"
    reply = ask(upstream, "v1/chat/completions", **body)
    outcome, message = outcome_of(reply, is_right), reply["choices"][0]["message"]
    return outcome | {"tokens": spent + outcome["tokens"], "message": message}


def watch(upstream, request, alone):
    name, fields, is_right = request
    alone = in_full(upstream, request, alone)
    thinking = alone["message"].get("reasoning_content", "")
    ids, probes = token_ids(upstream, thinking), []
    for place in (each for each in PLACES if each < len(ids)):
        begun = ask(upstream, "detokenize", tokens=ids[:place])["content"]
        options = {"max_tokens": CALL_TOKENS, "temperature": 0, "logprobs": True, "top_logprobs": 1}
        reply = ask(upstream, "v1/chat/completions", **after_thinking(fields, begun), **options)
        [choice] = reply["choices"]
        scored = choice["logprobs"]["content"]
        # The model is never sure of the markup, which says nothing of the call.
        opened = next((i for i, each in enumerate(scored) if "{" in each["token"]), 0)
        closed = max((i for i, each in enumerate(scored) if "}" in each["token"]), default=0)
        probes.append(
            {
                "place": place,
                "tokens": reply["usage"]["completion_tokens"],
                "call": call_in(choice["message"]),
                "logprob": round(sum(each["logprob"] for each in scored[opened : closed + 1]), 6),
                "right": is_right(choice["message"]),
            }
        )
    full = {"call": call_in(alone["message"]), "right": alone["right"], "tokens": alone["tokens"]}
    return {"id": name, **full, "probes": probes}


def end_of(row, threshold):
    """A probe that stops the thinking is the reply. One that does not is spent for nothing."""
    evidence = Evidence(operator.eq)
    for probe in row["probes"]:
        said = Probe(
            SimpleNamespace(answer=probe["call"]), (probe["logprob"],), "", probe["tokens"]
        )
        if evidence.add(said) >= threshold:
            return probe | {"tokens": probe["place"] + evidence.spent, "stopped": True}
    return row | {"tokens": row["tokens"] + evidence.spent, "stopped": False}


def report(rows):
    for threshold in THRESHOLDS[::4]:
        ends = [(end_of(row, threshold), row) for row in rows]
        figures = {
            "stopped": sum(end["stopped"] for end, _ in ends),
            "changed": mean_interval([end["call"] != row["call"] for end, row in ends], (0, 1)),
            "gain": mean_interval([end["right"] - row["right"] for end, row in ends], (-1, 1)),
            "tokens": ratio_interval(
                [end["tokens"] for end, _ in ends], [r["tokens"] for r in rows]
            ),
        }
        print(json.dumps({"threshold": threshold, "requests": len(rows), **figures}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=Path)
    parser.add_argument("upstream")
    parser.add_argument("--rows", choices=["validation", "test"], required=True)
    parser.add_argument("--replies", type=Path, help="needed for rows that the output lacks")
    parser.add_argument("--first", type=int, help="only so many rows")
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    chosen = chosen_rows(tool_requests(args.requests), "tools", args.rows)[: args.first]
    alone = replies_alone(args.replies) if args.replies else {}

    def row_of(request):
        if (name := request[0]) not in known:
            known[name] = watch(args.upstream, request, alone[name])
            output.append(known[name])
        return known[name]

    with closing(JsonLines(args.output)) as output, ThreadPoolExecutor(args.at_once) as pool:
        known = {row["id"]: row for row in map(json.loads, output.lines(b'{"id": '))}
        report(list(pool.map(row_of, chosen)))


if __name__ == "__main__":
    main()
