"""What release ccaad33 added to the manual, used as it shows. It runs as `b04aa08.py` does.

`auto` is left out, since the changelog lists it as changed.
"""

import json
import shutil
import sys
from pathlib import Path

from support import processor
from support.servers import Double

import upturn
from release.engines import THINKING, OwnEngine, ThinkingEngine, sums
from release.seeing import command, fields, figures, flags, json_lines, parameters
from upturn import Decision
from upturn.engines import protocol

MODEL, THINKER = (f"example/{name}@{'0' * 40}" for name in ("tiny", "thinker"))
QUESTION = "Add 99 and 7."
RIVALS = ("force", "thinking_off", "confident_answer", "stable_answer", "vote", "adaptive_vote")
EVALUATION = {
    "model": THINKER,
    "data": "sums.jsonl",
    "eval_examples": 3,
    "max_tokens": 700,
    "strategies": [*RIVALS, "force@max_tokens=200"],
}


def upstream():
    server = Double("vllm", ThinkingEngine())
    server.context, server.encode = 2048, lambda text: THINKING.encode(text)
    return server


def asking(url):
    return ["--model", THINKER, "--engine", url, "--max-tokens", 700]


def write_stored_work():
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sums(24)))
    sizes = {"train_examples": 12, "gate_epochs": 60, "max_tokens": 120, "encoder_layers": 2}
    training = {"data": "sums.jsonl", "model": MODEL, "output": "trained", **sizes}
    upturn.train(training, engine=OwnEngine())
    shutil.move("trained/heads", "heads")
    shutil.rmtree("trained")
    with upstream() as server:
        command("calibrate", "sums.jsonl", *asking(server.url), "--samples", 2, "--output", "mine")
        command("ask", QUESTION, *asking(server.url), "--strategy", "force", "--output", "a.jsonl")
    shutil.rmtree("cache")
    settings = {**EVALUATION, "output": "run", "archive": "archive.jsonl"}
    upturn.evaluate(settings, engine=ThinkingEngine())


def python_surface():
    named = {"for_model": upturn.Corrector.for_model}
    named |= {name: getattr(protocol, name) for name in ("Request", "EngineInfo")}
    return {
        "names": {name: hasattr(upturn, name) for name in upturn.__all__},
        "parameters": {
            name: {key: each["place"] for key, each in parameters(function).items()}
            for name, function in named.items()
        },
    }


def second_opinion(episode):
    quick = episode.draft(thinking=False).finish()
    writing = episode.draft()
    for trace in writing.checkpoints(every=160):
        probe = episode.probe(trace)
        if episode.same(probe.answer, quick.answer):
            return Decision(quick, "a probe agreed", probe.confidence)
    return Decision(episode.answered(writing.finish()), "it thought to the end")


def every_call(episode):
    writing = episode.draft(thinking=True, sampling=None)
    begun = next(writing.checkpoints(160))
    closed, turned = episode.close_thinking(begun).finish(), episode.insert_turn(begun).finish()
    traces = writing.stop(), closed, turned, episode.probe(begun).trace
    seen = [(t.answer, t.text, t.tokens, t.ending, t.mean_logprob) for t in traces]
    yes = episode.check(episode.draft(thinking=False).finish())
    return Decision(closed, json.dumps([seen, round(yes, 4), episode.can_draft()]))


def strategies():
    def ask(strategy, budget):
        settings = {"engine": ThinkingEngine(), "max_tokens": budget, "store": False}
        with upturn.Corrector.for_model(THINKER, strategy, **settings) as corrector:
            response = corrector.ask(QUESTION).to_dict()
        return {name: value for name, value in response.items() if name != "rounds"}

    named = {name: name for name in ("single", *RIVALS)}
    named |= {each.__name__: each for each in (second_opinion, every_call)}
    return {name: ask(each, 300 if name == "force" else 700) for name, each in named.items()}


def stored_run():
    engine = ThinkingEngine()
    again = upturn.evaluate({**EVALUATION, "output": "run"}, engine=engine)
    from_store = upturn.evaluate({**EVALUATION, "output": "from-store"}, engine=engine)
    shutil.rmtree("cache")
    settings = {**EVALUATION, "output": "from-archive", "archive": "archive.jsonl"}
    from_archive = upturn.evaluate(settings, engine=engine)
    del from_archive["provenance"]["software"]
    return {
        "new": engine.samples,
        "figures": list(map(figures, (again, from_store, from_archive))),
        "fields": fields(from_archive),
        "report": command("report", "run", "--publish", "published")[0],
    }


def stored_heads():
    with upturn.Corrector.from_pretrained("heads", engine=OwnEngine(), threshold=1) as corrector:
        return corrector.ask(QUESTION).to_dict()


def stored_calibration():
    settings = {"engine": ThinkingEngine(), "store": False}
    with upturn.Corrector.from_pretrained("mine", **settings) as corrector:
        response = corrector.ask(QUESTION)
    replayed = ["--strategy=force", "--strategy=confident_answer", "--strategy=vote", "--json"]
    return {
        "answer": [response.strategy, response.answer],
        "table": json_lines("replay", "mine/traces.jsonl", *replayed),
    }


def commands():
    with upstream() as server:
        asked = ["ask", QUESTION, *asking(server.url), "--strategy"]
        before = Path("a.jsonl").read_bytes()
        return {
            "ask": json_lines(*asked, "vote", "--samples", 2, "--json"),
            "as text": command(*asked, "single", "--no-thinking"),
            "resumed": command(*asked, "force", "--output", "a.jsonl")[0],
            "other work": command(*asked, "vote", "--output", "a.jsonl")[0],
            "kept": Path("a.jsonl").read_bytes() == before,
        }


def main():
    processor.pretend()
    if sys.argv[1:] == ["write"]:
        return write_stored_work()
    programs = python_surface, flags, strategies, stored_run, stored_heads, stored_calibration
    print(json.dumps({program.__name__: program() for program in (*programs, commands)}))


if __name__ == "__main__":
    main()
