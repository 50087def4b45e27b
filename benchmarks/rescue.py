r"""Whether tool calls and code survive a `max_tokens` that cuts off about half of the requests.

    python benchmarks/rescue.py requests/ http://127.0.0.1:8080 --set tools --rows validation \
        --max-tokens 4096 --arm alone --arm own=200 --arm upturn --output results/rescue/rows.jsonl

The upstream is llama.cpp. `own=N` is its own reasoning budget with a closing message. `requests/`
holds BFCL's "multiple" and HumanEval. The output has no text, and the same command goes on from it.
"""

import argparse
import gzip
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
from served import served

from upturn.core.episode import CLOSING_LINE
from upturn.core.files import JsonLines
from upturn.core.hashing import digest
from upturn.lab.statistics import mean_interval

TEST_ROWS, VALIDATION_ROWS = {"tools": 100, "code": 60}, 30
TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 0, "min_p": 0}
# No network, 10 seconds of CPU, 1 GB of memory, and small files.
CONFINED = [
    "unshare",
    "--user",
    "--net",
    "prlimit",
    "--cpu=10",
    "--as=1000000000",
    "--fsize=100000",
]


def lines(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return list(map(json.loads, file))


def as_schema(value):
    if isinstance(value, dict):
        return {
            k: TYPES.get(v, v) if k == "type" and isinstance(v, str) else as_schema(v)
            for k, v in value.items()
        }
    return value


def is_accepted(given, accepted):
    """BFCL lists each argument's accepted values, and "" if it may be left out."""
    if isinstance(accepted, dict) and isinstance(given, dict):
        return given.keys() <= accepted.keys() and all(
            any(is_accepted(given.get(name, ""), each) for each in values)
            for name, values in accepted.items()
        )
    if isinstance(accepted, list) and isinstance(given, list):
        return len(given) == len(accepted) and all(map(is_accepted, given, accepted))
    if isinstance(accepted, str) and isinstance(given, str):
        return len({re.sub(r"[ ,./_*^-]", "", each.lower()) for each in (given, accepted)}) == 1
    return given == accepted


def tool_requests(folder):
    """(id, the request's fields, whether a message is right)"""
    truths = {
        row["id"]: row["ground_truth"][0] for row in lines(folder / "bfcl_multiple_answers.jsonl")
    }
    for row in lines(folder / "bfcl_multiple.jsonl"):
        [(name, accepted)] = truths[row["id"]].items()

        def is_right(message, name=name, accepted=accepted):
            with suppress(ValueError):
                [call] = (each["function"] for each in message.get("tool_calls") or ())
                is_named = call["name"] == name.replace(".", "_")
                return is_named and is_accepted(json.loads(call["arguments"]), accepted)
            return False

        functions = [{**as_schema(f), "name": f["name"].replace(".", "_")} for f in row["function"]]
        tools = [{"type": "function", "function": function} for function in functions]
        yield row["id"], {"messages": row["question"][0], "tools": tools}, is_right


def code_requests(folder):
    for row in lines(folder / "humaneval.jsonl.gz"):

        def is_right(message, row=row):
            blocks = re.findall(r"```\w*\n(.*?)```", message["content"] or "", re.S)
            code = [block for block in blocks if f"def {row['entry_point']}" in block][-1:]
            program = "\n".join([row["prompt"], *code, row["test"], f"check({row['entry_point']})"])
            return bool(code) and passes(program)

        asking = "Complete this function. Reply with the whole function in a code block.\n\n"
        asking += row["prompt"]
        yield row["task_id"], {"messages": [{"role": "user", "content": asking}]}, is_right


def passes(program):
    with tempfile.TemporaryDirectory() as folder, suppress(subprocess.TimeoutExpired):
        command = [*CONFINED, sys.executable, "-I", "-"]
        options = {"capture_output": True, "text": True, "cwd": folder, "env": {"PATH": "/usr/bin"}}
        return not subprocess.run(command, input=program, timeout=30, **options).returncode
    return False


def requests_of(kind, folder):
    if kind == "tools":
        return tool_requests(folder)
    assert passes("pass"), f"Cannot confine a program with {CONFINED}."
    return code_requests(folder)


def chosen_rows(requests, kind, rows):
    ordered, size = sorted(requests, key=lambda each: digest(each[0])), TEST_ROWS[kind]
    return ordered[:size] if rows == "test" else ordered[size:][:VALIDATION_ROWS]


def ask(server, route, **body):
    return httpx.post(f"{server}/{route}", json=body, timeout=None).raise_for_status().json()


def token_ids(server, text):
    return ask(server, "tokenize", content=text)["tokens"]


def replies_alone(path):
    return {row["id"]: row for row in lines(path) if row["arm"] == "alone"}


def body_of(name, fields, max_tokens):
    return {**fields, **SAMPLING, "max_tokens": max_tokens, "seed": int(digest(name)[:7], 16)}


def after_thinking(fields, thinking):
    """The request that goes on to the reply, as the relay sends it."""
    begun = {"role": "assistant", "reasoning_content": f"\n{thinking.strip()}\n", "content": ""}
    flags = {"continue_final_message": "content", "add_generation_prompt": False}
    return {**fields, "messages": [*fields["messages"], begun], **flags}


def outcome_of(reply, is_right):
    [choice] = reply["choices"]
    message = choice["message"]
    return {
        "right": is_right(message),
        "empty": not (message["content"].strip() or message.get("tool_calls")),
        "cut_off": choice["finish_reason"] == "length",
        "tokens": reply["usage"]["completion_tokens"],
    }


def report(rows, arms):
    last = {row["id"]: row for row in rows if row["arm"] == arms[-1]}
    for arm in arms:
        own = {row["id"]: row for row in rows if row["arm"] == arm}
        figures = {
            name: mean_interval([row[name] for row in own.values()], (0, top))
            for name, top in (("right", 1), ("empty", 1), ("cut_off", 1), ("tokens", 10**6))
        }
        figures[f"{arms[-1]}_against_it"] = mean_interval(
            [last[key]["right"] - row["right"] for key, row in own.items()], (-1, 1)
        )
        print(json.dumps({"arm": arm, "requests": len(own), **figures}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=Path)
    parser.add_argument("upstream")
    parser.add_argument("--set", choices=TEST_ROWS, required=True)
    parser.add_argument("--rows", choices=["validation", "test"], required=True)
    parser.add_argument("--max-tokens", type=int, required=True)
    parser.add_argument("--arm", action="append", required=True, help="alone, own=N or upturn")
    parser.add_argument("--closing", default=CLOSING_LINE, help="the message of own=N")
    parser.add_argument("--first", type=int, help="only so many rows")
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--replies", type=Path, help="keep each reply here, to read")
    args = parser.parse_args()
    chosen = chosen_rows(requests_of(args.set, args.requests), args.set, args.rows)[: args.first]

    def answer(request, arm):
        name, fields, is_right = request
        key = {"id": name, "arm": arm, "max_tokens": args.max_tokens}
        body = body_of(name, fields, args.max_tokens)
        if budget := arm.partition("=")[2]:
            key["closing"] = args.closing
            body |= {
                "thinking_budget_tokens": int(budget),
                "reasoning_budget_message": f"\n\n{args.closing}\n",
            }
        if row := next((row for row in known if row.items() >= key.items()), None):
            return row
        reply = ask(ours if arm == "upturn" else args.upstream, "v1/chat/completions", **body)
        output.append(row := key | outcome_of(reply, is_right))
        if replies:
            message = reply["choices"][0]["message"]
            replies.append({**row, "message": message, "upturn": reply.get("upturn")})
        return row

    replies = args.replies and JsonLines(args.replies)
    with (
        closing(JsonLines(args.output)) as output,
        served(["--engine", args.upstream, "--holdout", "0", "--timeout", "3600"]) as (ours, _),
        ThreadPoolExecutor(args.at_once) as pool,
    ):
        known = list(map(json.loads, output.lines(b'{"id": ')))
        # A request's arms run in turn, so that the upstream reads its prompt once.
        rows = pool.map(lambda request: [answer(request, arm) for arm in args.arm], chosen)
        report([row for each in rows for row in each], args.arm)


if __name__ == "__main__":
    main()
