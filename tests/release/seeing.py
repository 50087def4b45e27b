"""How the programs call upturn, and what they note of its answers."""

import contextlib
import inspect
import io
import json
import sys

import typer

from upturn import cli


def fields(value):
    """The names in a JSON value, without the figures, which depend on the processor."""
    if isinstance(value, dict):
        return {name: fields(inner) for name, inner in value.items()}
    return {}


def figures(result):
    names = "accuracy pass_rate vote_accuracy questions allowance_tokens generated_tokens"
    return {
        strategy: {name: found[name] for name in [*names.split(), "corrections", "fixed", "delta"]}
        for strategy, found in result["strategies"].items()
    }


def parameters(function):
    return {
        name: {"place": place if each.kind < each.VAR_POSITIONAL else None}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for place, (name, each) in enumerate(inspect.signature(function).parameters.items())
    }


def flags():
    return {
        name: {
            flag: {"takes_value": not getattr(each, "is_flag", False), "repeats": each.multiple}
            for each in command.params
            for flag in each.opts
        }
        for name, command in typer.main.get_command(cli.app).commands.items()
    }


def command(*arguments):
    sys.argv = ["upturn", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            cli.main()
        except SystemExit as ending:
            return ending.code, output.getvalue()


def json_lines(*arguments):
    status, output = command(*arguments)
    return {"status": status, "lines": list(map(json.loads, output.splitlines()))}
