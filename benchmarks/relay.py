"""What the relay itself costs, in front of a mock upstream: python benchmarks/relay.py

The client, the relay and the mock are three processes on this machine. It takes about two minutes.
"""

import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import aiohttp
import mock_upstream
import psutil
from served import served

from upturn.core.machine import processor
from upturn.lab.statistics import mean_interval


async def stream(http, url, name, tokens, seconds=0):
    """The seconds to its first token. Every token must arrive, once and in its place."""
    body = {"messages": [{"role": "user", "content": f"{name} {tokens} {seconds}"}], "stream": True}
    started, first, text = time.perf_counter(), None, []
    async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                delta = json.loads(line[6:])["choices"][0]["delta"]
                text.append(delta.get("reasoning") or delta.get("content") or "")
                first = first or time.perf_counter() - started
    assert "".join(text) == "".join(mock_upstream.words(name, tokens))
    return first


def report(name, values, unit):
    found = mean_interval(values, (float("-inf"), float("inf")))
    figures = "{mean:.2f} [{low:.2f}, {high:.2f}]".format(**found)
    print(f"{name}: {figures} {unit}, n = {len(values)}", flush=True)


async def load(theirs, ours, relay):
    def megabytes():
        return relay.memory_info().rss / 1e6

    async def cpu_for(streams, tokens, seconds):
        before = sum(relay.cpu_times()[:2])
        await asyncio.gather(
            *(stream(http, ours, f"s{n}", tokens, seconds) for n in range(streams))
        )
        return 1e6 * (sum(relay.cpu_times()[:2]) - before) / (streams * tokens)

    async def client(requests):
        for _ in range(requests):
            await stream(http, ours, "m", 20)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        added = [
            await stream(http, ours, "t", 2) - await stream(http, theirs, "t", 2)
            for _ in range(220)
        ]
        report("Added to the first token", [1000 * each for each in added[20:]], "ms")
        for streams, tokens, seconds in ((1, 2000, 0.001), (100, 200, 0.02), (32, 2000, 0)):
            costs = [await cpu_for(streams, tokens, seconds) for _ in range(5)]
            report(f"CPU a token, {streams} at once, {seconds} s apart", costs, "µs")
        sizes = []
        for _ in range(5):
            await asyncio.gather(*(client(125) for _ in range(16)))
            sizes.append(f"{megabytes():.1f}")
        print(f"After each 2,000 requests: {', '.join(sizes)} MB", flush=True)
        cost = await cpu_for(1000, 500, 0.04)
        print(f"1,000 streams all came whole, at {cost:.0f} µs a token and {megabytes():.0f} MB")


@contextmanager
def mock():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, mock_upstream.__file__, str(port)]) as server:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def main():
    print(processor())
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with mock() as theirs, tempfile.TemporaryDirectory() as os.environ["UPTURN_CACHE"]:
        seconds, sizes = [], []
        for _ in range(5):
            started = time.perf_counter()
            with served(["--engine", theirs]) as (_, server):
                seconds.append(time.perf_counter() - started)
                sizes.append(psutil.Process(server.pid).memory_info().rss / 1e6)
        report("Ready in", seconds, "s")
        report("Memory then", sizes, "MB")
        with served(["--engine", theirs]) as (ours, server):
            asyncio.run(load(theirs, ours, psutil.Process(server.pid)))


if __name__ == "__main__":
    main()
