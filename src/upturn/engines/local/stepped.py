"""The thread on which an embedded engine takes in requests and steps its batch."""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from upturn.core.errors import EngineError, UpturnError
from upturn.engines.local import cores, hardware
from upturn.engines.protocol import Cancel, Chunk, EngineInfo, Listener, Request, TokenIds


@dataclass(eq=False)
class Job:
    """A request on its way through an engine."""

    request: Request
    listener: Listener
    cancelled: bool = False
    unfinished: int = field(init=False)

    def __post_init__(self) -> None:
        self.unfinished = len(self.request.samples)

    def cancel(self) -> None:
        self.cancelled = True

    def fail(self, error: Exception) -> None:
        """This request alone."""
        if not self.cancelled:
            self.cancelled = True
            self.listener(error)

    def emit(self, chunk: Chunk) -> None:
        self.unfinished -= chunk.finish_reason is not None
        if not self.cancelled:
            self.listener(chunk)


Sample = tuple[Job, int]


def is_urgent(samples: list[Sample]) -> bool:
    return any(job.request.urgent for job, _ in samples)


def outgrown(request: Request, capacity: int) -> EngineError:
    return EngineError(
        f"A sequence of up to {len(request.prompt_ids) + request.max_tokens} tokens outgrew the "
        f"{capacity} that fit in memory. Lower its budget, or raise {hardware.KV_CACHE_VARIABLE}."
    )


class SteppedEngine(ABC):
    """Weights load at the first request, so a run that finds everything stored loads none."""

    def __init__(self, info: EngineInfo) -> None:
        self.info = info
        self.reused_tokens = 0  # prompt tokens, over all samples, that were not computed again
        # By prompt, oldest first, so that samples start together whichever request they are of.
        self._waiting: dict[TokenIds, list[Sample]] = {}
        self._inbox: list[Job] = []
        self._jobs: list[Job] = []
        self._wake = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name=info.name, daemon=True)
        self._thread.start()

    @abstractmethod
    def _step(self) -> None:
        """Load if need be, drop cancelled work, admit from `_waiting`, run the model once."""

    @abstractmethod
    def _idle(self) -> bool:
        """Whether the batch is empty."""

    @abstractmethod
    def _unload(self) -> None:
        """Forget the batch and the model."""

    def submit(self, request: Request, listener: Listener) -> Cancel:
        job = Job(request, listener)
        with self._wake:
            if self._closed:
                raise EngineError(f"The {self.info.name} engine is closed.")
            self._inbox.append(job)
            self._wake.notify()
        return job.cancel

    def close(self) -> None:
        with self._wake:
            self._closed = True
            self._wake.notify()
        self._thread.join()

    def _wanted(self, prompt_ids: TokenIds) -> list[Sample]:
        """The samples that wait on a prompt, less any that were cancelled meanwhile."""
        self._waiting[prompt_ids] = [s for s in self._waiting[prompt_ids] if not s[0].cancelled]
        return self._waiting[prompt_ids]

    def _take(self, prompt_ids: TokenIds, count: int) -> list[Sample]:
        samples = self._waiting[prompt_ids]
        if count < len(samples):
            self._waiting[prompt_ids] = samples[count:]
        else:
            del self._waiting[prompt_ids]
        return samples[:count]

    def _run(self) -> None:
        while True:
            with self._wake:
                self._wake.wait_for(
                    lambda: self._closed or self._inbox or self._waiting or not self._idle()
                )
            while not (self._closed or cores.wait_until_free(timeout=0.1)):
                pass
            with self._wake:
                for job in self._inbox:
                    samples = self._waiting.setdefault(job.request.prompt_ids, [])
                    samples += [(job, sample) for sample in job.request.samples]
                if any(job.request.urgent for job in self._inbox):
                    in_turn = sorted(self._waiting.items(), key=lambda each: not is_urgent(each[1]))
                    self._waiting = dict(in_turn)
                self._jobs += self._inbox
                self._inbox.clear()
                closed = self._closed
            if closed:
                self._fail_all(EngineError(f"The {self.info.name} engine was closed."))
                return
            try:
                self._step()
            except UpturnError as error:
                self._fail_all(error)
            except Exception as error:
                self._fail_all(hardware.failure(f"{self.info.name} engine", error))
            self._jobs = [job for job in self._jobs if job.unfinished and not job.cancelled]

    def _fail_all(self, error: Exception) -> None:
        for job in self._jobs:
            if job.unfinished and not job.cancelled:
                job.listener(error)
        self._jobs.clear()
        self._waiting.clear()
        self._unload()
