"""The paper's parts, with random heads."""

from upturn.core.config import Runtime
from upturn.corrector.corrector import Corrector
from upturn.engines.tokens.backend import Backend
from upturn.paper.correct import Correct
from upturn.paper.reader import Reader
from upturn.paper.saved import new_heads
from upturn.paper.trained import TrainedHeads


def reading(recipe, runtime=None):
    """A backend that is not yet connected, and its reader."""
    backend = Backend(recipe, runtime or Runtime())
    return backend, Reader(backend, recipe)


def corrector_of(backend, reader, seed=0):
    heads = TrainedHeads(new_heads(backend.recipe, reader.encoder.width, seed), reader)
    corrector = Corrector(backend, Correct(heads), "correct")
    return corrector.but(_given={"heads": heads})
