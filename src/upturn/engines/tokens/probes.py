"""Asks a trace for its answer now, and reads the reply."""

from dataclasses import replace

from upturn.answers.probing import THINKS_ON, read
from upturn.core.episode import GREEDY, Probe
from upturn.engines.protocol import Chunk, Request
from upturn.engines.tokens.actions import Action
from upturn.engines.tokens.reasoner import Reasoner
from upturn.engines.tokens.trace import TokenTrace, ending_of


def greedy_request(reasoner: Reasoner, trace: TokenTrace, action: Action) -> Request:
    """For a few tokens that a strategy is waiting for."""
    return replace(action.request(reasoner, trace, [0]), sampling=GREEDY, seed=0, urgent=True)


def probe_request(reasoner: Reasoner, trace: TokenTrace, action: Action) -> Request:
    request = greedy_request(reasoner, trace, action)
    chat, ends = reasoner.chat, reasoner.checkpoint.formula_end_ids
    if action.ending_in_think:
        ends = chat.single_ids(chat.thinking.markers.closing, THINKS_ON)
    return replace(request, stop_ids=tuple(sorted({*request.stop_ids, *ends})))


def read_probe(
    reasoner: Reasoner, trace: TokenTrace, action: Action, reply: Chunk
) -> Probe[TokenTrace]:
    """Its trace ends with the box or, if the model closed its thinking after that, with the end."""
    ids = tuple(token for token in reply.token_ids if token not in reasoner.checkpoint.stop_ids)
    pieces, marker = (
        reasoner.chat.pieces(ids, action.inserted_ids),
        reasoner.chat.thinking.markers.closing,
    )
    found = read(pieces, reply.logprobs, marker, action.ending_in_think)
    forced = ending_of(reasoner, trace, action, Chunk(0, ids[: len(found.pieces)]), found.pieces)
    forced.ending, forced.lead = "forced", trace.lead[: action.cut]
    if found.answer:
        forced.answer, forced.answer_source = found.answer, "boxed"
    said, tokens = "".join(pieces), len(reply.token_ids)
    return Probe(forced, found.logprobs, said, tokens, found.closes, found.after_logprobs)
