"""Right answers a minute from `upturn serve`, for each strategy, under many clients.

    python benchmarks/load.py --data gsm8k --model HuggingFaceTB/SmolLM3-3B --max-tokens 3072

Every strategy answers the same validation questions: those at the far end of the training file's
fixed order. A client takes the next question when it has its answer, and the clock runs until the
last is in. Other flags go to the server. `--replies FILE` keeps each reply, to read.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
from served import served

from upturn.answers.verify import Verifier
from upturn.lab.questions.reading import in_fixed_order, read_questions
from upturn.lab.statistics import mean_interval


def answers(url, strategy, questions, clients):
    def ask(question):
        body = {"messages": [{"role": "user", "content": question.text}], "seed": 0}
        asked = time.perf_counter()
        reply = httpx.post(
            f"{url}/v1/chat/completions",
            json={**body, "upturn": {"strategy": strategy}},
            timeout=None,
        )
        times = {"asked": asked - started, "answered": time.perf_counter() - started}
        return {**reply.raise_for_status().json(), **times, "gold": question.gold}

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(ask, questions))


def figures(replies):
    with closing(Verifier()) as verify:
        right = [verify(reply["upturn"]["answer"], reply["gold"]) for reply in replies]
    minutes = max(reply["answered"] for reply in replies) / 60
    tokens = [reply["usage"]["completion_tokens"] for reply in replies]
    waits = [reply["answered"] - reply["asked"] for reply in replies]
    return {
        "right": sum(right),
        "questions": len(replies),
        "minutes": minutes,
        "right_a_minute": sum(right) / minutes,
        "tokens_an_answer": mean_interval(tokens, (0, 1e9)),
        "seconds_an_answer": mean_interval(waits, (0, 1e9)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", default="gsm8k")
    parser.add_argument("--questions", type=int, default=32)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--strategies", nargs=2, default=["auto", "single"])
    parser.add_argument("--replies", type=Path)
    args, server_flags = parser.parse_known_args()

    questions = in_fixed_order(read_questions(args.data).questions)[::-1][: args.questions]
    replies, rates = {}, []
    with served(server_flags) as (url, _):
        for strategy in args.strategies:
            replies[strategy] = answers(url, strategy, questions, args.clients)
            found = figures(replies[strategy])
            rates.append(found["right_a_minute"])
            print(json.dumps({"strategy": strategy, **found}), flush=True)
            if args.replies:
                args.replies.write_text(json.dumps(replies))
    print(json.dumps({"ratio": rates[0] / rates[1]}))


if __name__ == "__main__":
    main()
