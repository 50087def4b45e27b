"""Uses the public surface as users do, and prints what it saw as JSON.

It runs in a folder that holds a copy of `tests/fixtures/b04aa08`, whose `hub` stands in for the
Hub's cache. With the argument `write`, it first makes that folder's stored work.
"""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import httpx
from support import processor
from support.servers import Double, real_server

import upturn
from release.engines import OwnEngine, sums
from release.seeing import command, fields, figures, flags, json_lines, parameters
from upturn.engines import protocol

MODEL = f"example/tiny@{'0' * 40}"
RUN = {
    "data": "sums.jsonl",
    "model": MODEL,
    "train_examples": 12,
    "eval_examples": 3,
    "steps": 8,
    "gate_epochs": 60,
    "max_tokens": 120,
    "threshold": 1,  # so that no decision hangs on the last digits of a score
    "rescue_rollouts": 8,
    "controls": ["majority", "restart"],
    "variants": {"upturn_actions": {"gate": "linear", "policy": "actions"}},
}
QUESTION = "Add 100 and 7."


def write_stored_work():
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sums(24)))
    upturn.run({**RUN, "output": "run", "archive": "archive.jsonl"}, engine=OwnEngine())
    evaluate("first", OwnEngine(), archive="archive.jsonl")
    shutil.rmtree("first")


def evaluate(output, engine, **settings):
    settings = {"heads": "run", "data": "sums.jsonl", "eval_examples": 4, **settings}
    return upturn.evaluate({**settings, "output": output}, engine=engine)


def python_surface():
    methods = "from_pretrained save_pretrained ask ask_many correct close"
    named = {
        **{f"Corrector.{name}": getattr(upturn.Corrector, name) for name in methods.split()},
        **{name: getattr(upturn, name) for name in ("train", "evaluate", "run", "RunFailed")},
        **{name: getattr(protocol, name) for name in ("Request", "Sampling", "Chunk", "stream")},
        **{name: getattr(protocol, name) for name in ("EngineInfo", "generate", "shared_length")},
    }
    errors = ("UpturnError", "InputError", "EngineError", "RunFailed")
    return {
        "names": {name: hasattr(upturn, name) for name in upturn.__all__},
        "protocol": {
            n: hasattr(protocol, n) for n in ("Engine", "Assembler", "Listener", "Cancel")
        },
        "parameters": {name: parameters(function) for name, function in named.items()},
        "response": dict.fromkeys((f.name for f in dataclasses.fields(upturn.Response)), True),
        "errors": {e: {base.__name__: True for base in getattr(upturn, e).__mro__} for e in errors},
        "presets": {
            name: upturn.Config(preset=name).model_dump(mode="json")
            for name in ("small", "paper", "reproduction")
        },
        "seed": protocol.Request((1, 2), 3, seed=4).seed_of(5),
    }


def stored_heads():
    seen = {}
    for heads in ("run", "run/heads-upturn_actions"):
        with upturn.Corrector.from_pretrained(heads, engine=OwnEngine(), store=False) as corrector:
            asked = corrector.ask(QUESTION).to_dict()
            given = corrector.correct(QUESTION, "Read.\n\nLook!\n\nThe answer is 3.").to_dict()
            corrector.save_pretrained("saved")
        with upturn.Corrector.from_pretrained("saved", engine=OwnEngine(), threshold=0) as saved:
            chat = [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": QUESTION},
            ]
            kept = [response.to_dict() for response in saved.ask_many([QUESTION, chat])]
        # The action head's values lie close together, so its choice may differ by processor.
        seen[heads] = [asked, given, *kept] if heads == "run" else kept
    return seen


def stored_generations():
    """The store, and then the archive in an empty store, serve a whole evaluation."""
    engine = OwnEngine()
    from_store = evaluate("from-store", engine)
    shutil.rmtree("cache")
    from_archive = evaluate("from-archive", engine, archive="archive.jsonl")
    return {"new": engine.samples, "store": figures(from_store), "archive": figures(from_archive)}


def stored_run():
    engine = OwnEngine()
    again = upturn.run({**RUN, "output": "run"}, engine=engine)
    return {"new": engine.samples, "same": again == json.loads(Path("run/result.json").read_text())}


def new_run():
    settings = {**RUN, "output": "new", "steps": 2}
    result = upturn.run(settings, engine=OwnEngine(), verifier=lambda answer, gold: answer == gold)
    del result["provenance"]["software"]
    for strategy in result["strategies"].values():
        del strategy["actions"]
    first_lines = {
        path.name: json.loads(path.read_text().splitlines()[0])
        for path in Path("new").glob("*.jsonl")
    }
    card = json.loads(Path("new/heads/heads.json").read_text())
    return {
        "result": fields(result),
        "base": figures(result)["base"],
        "lines": fields(first_lines),
        "card": fields({**card, "training": None}),
        "files": {path.name: True for path in Path("new").glob("[!.]*")},
    }


def commands(url):
    heads = ["--heads", "run", "--engine", url]
    Path("graded.csv").write_text("response,answer\nSo \\boxed{4}.,4\nIt is 6.,5\nNo idea,5\n")
    training = ["--data", "sums.jsonl", "--model", MODEL, "--engine", url, "--max-tokens", 4]
    return {
        "ask": json_lines("ask", QUESTION, *heads, "--json", "--seed", 1),
        "ask as text": command("ask", QUESTION, *heads, "--threshold", 0),
        "ask a file": json_lines("ask", "--file", "sums.jsonl", *heads, "--threshold", 0)["lines"][
            0
        ],
        "data": json_lines("data", "sums.jsonl", "--json"),
        "grade": json_lines("grade", "graded.csv", "--json"),
        "grade boxes": json_lines("grade", "graded.csv", "--json", "--box-only"),
        "report": command("report", "run", "--publish", "published")[0],
        "report again": command("report", "published")[0],
        "dry run": command("train", *training, "--train-examples", 4, "--dry-run")[0],
        "named failure": command("train", *training, "--train-examples", 4, "--output", "x")[0],
        "bad input": command("run", "--data", "absent.jsonl")[0],
        "cache": command("cache")[0],
    }


def routes(engine_url):
    serve = [sys.executable, "-m", "upturn", "serve", "--heads", "run", "--engine", engine_url]
    with real_server(serve, Path("serve.log")) as url, httpx.Client(base_url=url) as client:

        def post(text=QUESTION, **body):
            body = {"messages": [{"role": "user", "content": text}], "seed": 3, **body}
            return client.post("/v1/chat/completions", json=body, timeout=60)

        def complete(*text, **body):
            reply = post(*text, **body).json()
            return {**reply, "id": reply["id"][:9], "created": reply["created"] > 0}

        events = post(stream=True, stream_options={"include_usage": True}).text.split("\n\n")
        *chunks, last = (event[6:] for event in events if event.startswith("data: "))
        *deltas, ending, usage = map(json.loads, chunks)
        draft = complete(upturn={"trace": True})["upturn"]
        cut = {"draft_ids": draft["original_ids"], "cut": draft["options"][0]["cut"]}
        refusal = post(n=0)
        return {
            "corrected": complete(),
            "traced": draft,
            "two": complete(n=2, upturn={"threshold": 0}),
            "disabled": complete(upturn={"enabled": False}, max_completion_tokens=9),
            "stopped": complete(upturn={"enabled": False}, stop="Look"),
            "cut": complete(upturn=cut)["choices"],
            "chat": complete("Hello")["choices"],
            "stream": {
                "content": "".join(d["choices"][0]["delta"].get("content", "") for d in deltas),
                "first": deltas[0]["choices"],
                "ending": ending["choices"],
                "usage": usage["usage"],
                "last": last,
            },
            "refusal": [refusal.status_code, fields(refusal.json())],
            "models": client.get("/v1/models").json(),
            "health": client.get("/health").json()["status"],
            "page": client.get("/").headers["content-type"],
            "metrics": {
                line.split()[2]: line.split()[3]
                for line in client.get("/metrics").text.splitlines()
                if line.startswith("# TYPE upturn_")
            },
        }


def main():
    processor.pretend()
    if sys.argv[1:] == ["write"]:
        return write_stored_work()
    seen = {
        program.__name__: program()
        for program in (
            python_surface,
            flags,
            stored_run,
            stored_generations,
            stored_heads,
            new_run,
        )
    }
    with Double("vllm", OwnEngine()) as server:
        seen |= {"commands": commands(server.url), "routes": routes(server.url)}
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
