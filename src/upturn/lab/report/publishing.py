"""A copy of a run that holds no text: only fields that are known to hold none."""

import re
from pathlib import Path
from typing import Any

from upturn.core.errors import InputError
from upturn.core.files import Json, check_same_job
from upturn.core.hashing import digest
from upturn.lab.report.content import Outcome
from upturn.lab.report.rebuild import rebuild
from upturn.lab.runs.folder import RunFolder

# Of a record, its candidates and its probes. Token IDs spell out text, and an answer can be any.
_RECORD = {
    *("strategy", "question", "sample", "correct", "original_correct", "undecided", "vote"),
    *("allowance_tokens", "usage", "finish_reason", "original_finish_reason", "mean_logprob"),
    *("gate_score", "corrected", "corrects", "change_over_orders", "action", "cut", "lacks"),
    *("answer_source", "confidence", "had_answer"),
}
_CANDIDATE = {"tokens", "ending", "action", "thinking", "chosen", "check"}
_PROBE = {"at", "confidence", "candidate"}
# A strategy of the user's can give any text as its reason.
_REASONS = {
    *("finished", "sure", "budget", "loop", "no_short_answer", "confident", "stable", "voted"),
    *("agreed", "no_answer", "gate_passed", "policy_kept", "correction_rejected", "no_action"),
    *("no_paragraph_break", "no_room_for_turn", "unknown_token"),
}
# In an outcome, all numbers stay, and the strings under these names.
_NAMES = {
    *("status", "message", "split", "primary", "strategies", "controls", "single_class_gates"),
    *("action", "preset", "model", "encoder", "heads", "data", "test_data", "verifier", "device"),
    *("extractor", "effort", "gate", "gate_features", "policy", "cut_unit", "encoder_alignment"),
    *("name", "revision", "source", "sha256", "vocabulary_sha256", "files_sha256", "heads_hashes"),
    *("identity", "precision", "tuning", "hardware", "software", "answer_index"),
}
_OF_NAMES = {"files_sha256", "heads_hashes", "software"}  # whatever their keys
_OPTIONS = {"template_options", "engine_options"}
_FOLDERS = re.compile(r"^(?:~?/|[A-Za-z]:\\)(?:[^/\\\n]*[/\\])*(?=.)")


def publish(path: Path, target: Path, overwrite: bool = False) -> None:
    """Labels and scores by question hash: all that `rebuild` needs."""
    source, outcome = RunFolder(path), rebuild(path)
    if (target / "settings.json").exists():
        raise InputError(f"{target} already holds a run, with its text. Choose another folder.")
    if overwrite:
        RunFolder(target).clear()
    elif before := RunFolder(target).outcome():
        check_same_job(target, _job(_public(before)), _job(_public(outcome)))
    for folder in source.evaluated(outcome):
        copy = RunFolder(target / folder.path.relative_to(path))
        with copy.recording("records") as write:
            for record in folder.records():
                write(_public_record(record))
        copy.finish(_public(folder.outcome() or outcome))
    RunFolder(target).finish(_public(outcome))
    rebuild(target)


def _job(outcome: Outcome) -> Json:
    return {**outcome["config"], "provenance": digest(outcome["provenance"])[:16]}


def _public_record(record: Json) -> Json:
    def only(names: set[str], of: Json) -> Json:
        return {name: value for name, value in of.items() if name in names}

    return {
        "had_answer": record.get("original_answer") is not None,
        **only(_RECORD, record),
        "strategy": _FOLDERS.sub("", record["strategy"]),
        "reason": record["reason"] if record["reason"] in _REASONS else None,
        "candidates": [only(_CANDIDATE, each) for each in record.get("candidates", ())],
        "probes": [only(_PROBE, each) for each in record.get("probes", ())],
    }


def _public(value: Any, name: str = "") -> Any:
    """Of a path on this machine, only its last name stays."""
    if isinstance(value, dict):
        return {
            _FOLDERS.sub("", key): _public(each, name if name in _OF_NAMES else key)
            for key, each in value.items()
            if key not in _OPTIONS and (name in _OF_NAMES or key in _NAMES or not _has_text(each))
        }
    if isinstance(value, list):
        return [_public(each, name) for each in value]
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


def _has_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and any(map(_has_text, value)))
