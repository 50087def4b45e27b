"""Starts `upturn serve` on loopback and loads it: one client, 32 clients, then overload.

    UPTURN_KV_CACHE_GB=1 python benchmarks/overload.py --heads default

Other flags go to the server. Every phase is bounded in its number of requests. The engine keeps old
prompts until its room for keys and values is full, which looks like a leak. A small room is full
before the overload begins.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections import Counter

import httpx
import psutil
from served import served

from upturn.lab.statistics import mean_interval

CLIENTS = 32
PAIRS = 8
WAVES = 6


async def ask(http, number, tokens, **upturn):
    """The reply's trace has its prompt's IDs, which show whose question it answers."""
    body = {
        "messages": [{"role": "user", "content": f"Write a long story about ship {number}."}],
        "max_tokens": tokens,
        "seed": number,
        "upturn": {"threshold": 0, "trace": True, **upturn},
    }
    started = time.perf_counter()
    reply = await http.post("/v1/chat/completions", json=body)
    return reply, time.perf_counter() - started


async def throughput(http, clients, each, tokens, first):
    async def client(index):
        numbers = range(first + index * each, first + (index + 1) * each)
        return {n: (await ask(http, n, tokens))[0].raise_for_status().json() for n in numbers}

    started = time.perf_counter()
    replies = {
        n: r for own in await asyncio.gather(*map(client, range(clients))) for n, r in own.items()
    }
    generated = sum(reply["usage"]["completion_tokens"] for reply in replies.values())
    return generated / (time.perf_counter() - started), replies


async def measure(url, server, tokens):
    from upturn.engines.checkpoint import Checkpoint

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=1800, limits=limits) as http:
        model = (await http.get("/v1/models")).json()["data"][0]["id"]
        tokenizer = Checkpoint.open(model).tokenizer

        alone, _ = await throughput(http, 1, 3, tokens, first=1000)
        together, replies = await throughput(http, CLIENTS, 1, tokens, first=2000)
        own_text = sum(
            f"ship {number}." in tokenizer.decode(reply["upturn"]["prompt_ids"])
            and reply["choices"][0]["message"]["content"]
            == tokenizer.decode(reply["upturn"]["original_ids"], skip_special_tokens=True)
            for number, reply in replies.items()
        )

        # The same samples with and without the gate. Each goes first half of the time.
        seconds = {True: [], False: []}
        for number in range(3000, 3000 + PAIRS):
            for enabled in (number % 2 == 0, number % 2 == 1):
                seconds[enabled].append((await ask(http, number, tokens, enabled=enabled))[1])
        added = [gated - bare for gated, bare in zip(seconds[True], seconds[False], strict=True)]

        statuses, memory = Counter(), []
        for wave in range(WAVES):
            numbers = range(4000 + 256 * wave, 4000 + 256 * (wave + 1))
            results = await asyncio.gather(*(ask(http, number, 8) for number in numbers))
            statuses.update(reply.status_code for reply, _ in results)
            process = psutil.Process(server.pid)
            family = [process, *process.children(recursive=True)]
            memory.append(round(sum(each.memory_info().rss for each in family) / 1e6))
    return {
        "model": model,
        "tokens_per_second": {"1": alone, str(CLIENTS): together},
        "speedup": together / alone,
        "replies_with_their_own_text": f"{own_text} of {CLIENTS}",
        "seconds_without_the_gate": statistics.fmean(seconds[False]),
        "seconds_added_by_the_gate": mean_interval(added, (-1e9, 1e9)),
        "overload_statuses": statuses,
        "megabytes_after_each_wave": memory,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tokens", type=int, default=128)
    args, server_flags = parser.parse_known_args()
    with served([*server_flags, "--max-in-flight", str(CLIENTS)]) as (url, server):
        result = asyncio.run(measure(url, server, args.tokens))
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
