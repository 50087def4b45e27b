"""What `upturn serve` adds to the time of ordinary chat's first token.

    python benchmarks/chat.py --engine http://127.0.0.1:8080 --model HuggingFaceTB/SmolLM3-3B

The engine is a server, so that it can be asked directly too. Each side goes first half of the time,
and another request comes between them, so that neither finds its own prompt in a cache.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean

import httpx
from served import served

from upturn.lab.statistics import mean_interval

PROMPTS = Path(__file__).with_name("chat_prompts.txt").read_text(encoding="utf-8").splitlines()


def first_token(http, url, text, tokens):
    """The seconds until any text."""
    body = {"messages": [{"role": "user", "content": text}], "stream": True, "temperature": 0}
    body |= {"max_tokens": tokens, "chat_template_kwargs": {"enable_thinking": False}}
    seconds, started = None, time.perf_counter()
    with http.stream("POST", f"{url}/v1/chat/completions", json=body) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line[6:])
                if any(choice["delta"].get("content") for choice in event["choices"]):
                    seconds = seconds or time.perf_counter() - started
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--engine", required=True)
    parser.add_argument("--tokens", type=int, default=6)
    args, server_flags = parser.parse_known_args()

    seconds = {"upturn": [], "bare": []}
    # llama.cpp closes a connection after a stream, without saying so.
    http = httpx.Client(timeout=None, limits=httpx.Limits(max_keepalive_connections=0))
    with served(["--engine", args.engine, *server_flags]) as (url, _), http:
        sides = [("upturn", url), ("bare", args.engine)]
        for number, text in enumerate(PROMPTS):
            for side, address in sides[:: 1 if number % 2 else -1]:
                first_token(http, address, "Go", 1)
                seconds[side].append(first_token(http, address, text, args.tokens))
    bare = fmean(seconds["bare"])
    added = [(ours - theirs) / bare for ours, theirs in zip(*seconds.values(), strict=True)]
    result = {"prompts": len(PROMPTS), "bare_seconds": bare}
    print(json.dumps({**result, "added_share": mean_interval(added, (-1, 1e9))}))


if __name__ == "__main__":
    main()
