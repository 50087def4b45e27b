r"""Where to end the thinking, and with which words, so that a reply fits into `max_tokens`.

    python benchmarks/closings.py requests/ http://127.0.0.1:8080 --set tools --max-tokens 400 \
        --replies replies.jsonl --arm ours=200 --arm none=200 --output rows.jsonl

`--replies` is from `rescue.py --rows validation --arm alone`. Every setting goes on from that one
thinking, so only replies are generated. The output has no text, and the same command resumes it.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from rescue import (
    after_thinking,
    ask,
    body_of,
    chosen_rows,
    outcome_of,
    replies_alone,
    report,
    requests_of,
    token_ids,
)

from upturn.core.episode import CLOSING_LINE
from upturn.core.files import JsonLines

CLOSINGS = {
    "ours": CLOSING_LINE,
    "none": "",
    "brief": "I have thought enough, and will now reply briefly, with the result first.",
}


def ended(upstream, request, thinking, cut, line, max_tokens):
    """The reply after so many tokens of the thinking. One that is no longer keeps its own end."""
    name, fields, is_right = request
    ids = token_ids(upstream, thinking)
    if len(ids) > cut:
        thinking = ask(upstream, "detokenize", tokens=ids[:cut])["content"]
        thinking += f"\n\n{line}" * bool(line)
    spent = len(token_ids(upstream, thinking)) + 1  # with the end marker
    body = body_of(name, after_thinking(fields, thinking), max(1, max_tokens - spent))
    reply = ask(upstream, "v1/chat/completions", **body)
    outcome = outcome_of(reply, is_right)
    return outcome | {"tokens": spent + outcome["tokens"]}, reply["choices"][0]["message"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=Path)
    parser.add_argument("upstream")
    parser.add_argument("--set", choices=["tools", "code"], required=True)
    parser.add_argument("--replies", type=Path, required=True, help="ours are added, to read")
    parser.add_argument("--max-tokens", type=int, required=True)
    parser.add_argument("--arm", action="append", required=True, help="a closing, =, and a cut")
    parser.add_argument("--first", type=int, help="only so many rows")
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    alone = replies_alone(args.replies)
    settings = [(int(cut), line) for line, cut in (arm.split("=") for arm in args.arm)]
    # The longest first, since a shorter one then finds its KV cache.
    settings.sort(key=lambda each: -each[0])

    def rows_of(request):
        name, rows = request[0], []
        thinking = alone[name]["message"].get("reasoning_content", "")
        length = len(token_ids(args.upstream, thinking))
        for cut, line in settings:
            key = {"id": name, "arm": f"{line}={cut}", "max_tokens": args.max_tokens}
            row = next((row for row in known if row.items() >= key.items()), None)
            is_whole = alone[name]["tokens"] <= args.max_tokens and not alone[name]["cut_off"]
            if not row and length <= cut and is_whole:
                row = {
                    field: alone[name][field] for field in ("right", "empty", "cut_off", "tokens")
                }
                output.append(row := key | row)
            if not row:
                outcome, message = ended(
                    args.upstream, request, thinking, cut, CLOSINGS[line], args.max_tokens
                )
                output.append(row := key | outcome)
                replies.append(row | {"message": message})
            rows.append(row)
        return rows

    chosen = chosen_rows(requests_of(args.set, args.requests), args.set, "validation")
    with (
        closing(JsonLines(args.output)) as output,
        closing(JsonLines(args.replies)) as replies,
        ThreadPoolExecutor(args.at_once) as pool,
    ):
        known = list(map(json.loads, output.lines(b'{"id": ')))
        rows = [row for each in pool.map(rows_of, chosen[: args.first]) for row in each]
    report(rows, args.arm)


if __name__ == "__main__":
    main()
