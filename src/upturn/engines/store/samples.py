"""What the store already knows of a sample, under any budget."""

from dataclasses import replace

from upturn.core.hashing import digest
from upturn.engines.protocol import Chunk, EngineInfo, Request
from upturn.engines.store.archive import Archive
from upturn.engines.store.database import Store, any_budget_keys, generation_keys


class Samples:
    """A longer sample serves every shorter budget, and a shorter one is where a longer one begins.

    A chunk with no finish reason is such a beginning.
    """

    def __init__(
        self, info: EngineInfo, store: Store, archive: Archive | None = None, epoch: str = ""
    ) -> None:
        """Samples of weights that we cannot see are trusted only within one `epoch`."""
        self.info = info
        # The first weights keep the plain identity, under which earlier releases stored.
        weights = info.visible_weights
        if weights and store.first_weights(info.identity, weights) != weights:
            self.info = replace(info, identity=digest(info.identity, weights))
        self._store = store
        self._archive = archive
        self.enter(epoch)

    def enter(self, epoch: str) -> None:
        self._keyed = self.info
        if self.info.hides_weights and epoch and not self._archive:  # that is a study that goes on
            self._keyed = replace(self.info, identity=digest(self.info.identity, epoch))

    def known(self, request: Request) -> list[Chunk]:
        found = []
        any_budget = any_budget_keys(self._keyed, request)
        for sample, key in generation_keys(self._keyed, request).items():
            if whole := self._store.generation(key, sample):
                self._note(any_budget[sample], key, whole)
                found.append(whole)
            elif longest := self._store.longest(any_budget[sample], sample):
                self._note(any_budget[sample], *longest)
                found.append(_within(longest[1], request.max_tokens))
        return found

    def keep(self, request: Request, written: Chunk, archived: bool = True) -> Chunk:
        """Returns what the store now holds: the first to arrive, if two runs made this sample."""
        any_budget = any_budget_keys(self._keyed, request)[written.sample]
        if written.finish_reason:
            key = generation_keys(self._keyed, request)[written.sample]
            kept = self._store.add_generation(key, written)
        else:
            beginning = Chunk(written.sample, written.token_ids, written.logprobs, "length")
            key, kept = any_budget, self._store.add_generation(any_budget, beginning, grows=True)
        self._note(any_budget, key, kept, archived)
        return kept

    def _note(self, any_budget: str, key: str, whole: Chunk, archived: bool = True) -> None:
        self._store.offer_longest(any_budget, key, whole)
        if self._archive and archived:
            self._archive.add(key, whole, any_budget)


def _within(whole: Chunk, budget: int) -> Chunk:
    size = len(whole.token_ids)
    if size > budget:
        logprobs = whole.logprobs and whole.logprobs[:budget]
        return Chunk(whole.sample, whole.token_ids[:budget], logprobs, "length")
    if size < budget and whole.finish_reason == "length":
        return Chunk(whole.sample, whole.token_ids, whole.logprobs)
    return whole
