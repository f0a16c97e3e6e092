"""Several runs in one process, whose steps run round-robin."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

import torch

from flatstep.engine.rng_state import RNGState

_MIN_THROUGHPUT_GAIN = 1.1


class Interleaver:
    """Gives each run its own RNG state and, on CUDA, its own stream."""

    def __init__(self) -> None:
        # torch has a fixed pool of streams, so new ones would eventually alias those in use.
        self._idle_streams: list[torch.cuda.Stream] = []

    def isolate_steps[T](
        self, steps: Generator[None, None, T], device: torch.device
    ) -> Generator[None, None, T]:
        """Advance `steps` as if no other code ran between two of them, and return its result."""
        is_cuda = device.type == "cuda"
        rng_state = RNGState([] if is_cuda else None)
        with self._reserve_cuda_state(device) as activate_cuda_state:
            try:
                while True:
                    rng_state.restore()
                    activate_cuda_state()
                    next(steps)
                    rng_state = RNGState([] if is_cuda else None)
                    yield
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            finally:
                steps.close()

    @contextmanager
    def _reserve_cuda_state(self, device: torch.device) -> Iterator[Callable[[], None]]:
        if device.type != "cuda":
            yield lambda: None
            return
        stream = self._idle_streams.pop() if self._idle_streams else torch.cuda.Stream(device)
        generator = torch.cuda.default_generators[stream.device_index]
        # A graph reads its seed from the state object, so concurrent graphs cannot share one.
        state = generator.clone_state()

        def activate_state() -> None:
            torch.cuda.set_stream(stream)
            generator.graphsafe_set_state(state)

        try:
            yield activate_state
        finally:
            self._idle_streams.append(stream)


def select_run_count(measure_seconds: Callable[[int], float], get_limit: Callable[[], int]) -> int:
    """Double the number of interleaved runs for as long as that increases their throughput.

    Args:
        measure_seconds: Returns the time in which a number of runs each complete one epoch.
        get_limit: Returns the largest possible number. It is called after measuring one run.
    """
    count, throughput = 1, 1 / measure_seconds(1)
    limit = get_limit()
    while (candidate := min(2 * count, limit)) > count:
        candidate_throughput = candidate / measure_seconds(candidate)
        if candidate_throughput < _MIN_THROUGHPUT_GAIN * throughput:
            break
        count, throughput = candidate, candidate_throughput
    return count
