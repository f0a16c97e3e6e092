"""Records work as a CUDA graph, and supplies the values that change between replays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flatstep.engine import scalars
from flatstep.engine.rng_state import RNGSnapshot, RNGState
from flatstep.engine.scalars import Scalar
from flatstep.engine.step_context import HostInputs


def create_capture_error(reason: str) -> ValueError:
    return ValueError(f"This step cannot be captured, because {reason}.")


class GraphInputs(HostInputs):
    """The schedules and generators of one graph, in memory that outlives each replay.

    The warm-up steps allocate them, in the order in which the step asks for them.

    Attributes:
        blocker: Why the last step could not have been a graph, if so.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_captured, self.is_recording = not scalars.is_host(device), False
        self._device = device
        self._values: list[Tensor] = []
        self._generators: list[torch.Generator] = []
        self._replay_generators: list[torch.Generator] = []
        self.begin_step()

    def begin_step(self) -> None:
        self.blocker: str | None = None
        self._schedules: list[Callable[[int], Scalar]] = []
        self._seed_functions: list[Callable[[int], int]] = []
        self._replay_count = 0

    def block_capture(self, reason: str) -> None:
        self.blocker = reason if self.is_captured else None

    def evaluate(self, schedule: Callable[[int], Scalar], index: int) -> Scalar:
        if not self.is_captured:
            return schedule(index)
        if len(self._values) == len(self._schedules):
            self._values.append(scalars.to_tensor(0.0, self._device))
        value = self._values[len(self._schedules)]
        self._schedules.append(schedule)
        return value if self.is_recording else value.fill_(schedule(index))

    def create_generator(
        self, device: torch.device, get_seed: Callable[[int], int], index: int
    ) -> torch.Generator:
        if device != self._device:
            self.block_capture(f"the method draws random numbers on {device}. Use step.device")
            return super().create_generator(device, get_seed, index)
        if len(self._generators) == len(self._seed_functions):
            self._generators.append(torch.Generator(device))
        generator = self._generators[len(self._seed_functions)]
        self._seed_functions.append(get_seed)
        return generator if self.is_recording else generator.manual_seed(get_seed(index))

    def save_rng_state(self, devices: list[torch.device]) -> RNGSnapshot:
        self._rng_state = RNGState([] if self.is_recording else devices)
        return self

    @contextmanager
    def replay(self) -> Iterator[None]:
        """A graph cannot set a generator's state, so each later pass draws from its own copy."""
        self._replay_count += 1
        with self._rng_state.replay():
            if not (self.is_recording and self._replay_generators):
                yield
                return
            default = torch.cuda.default_generators[self._device.index]
            original = default.graphsafe_get_state()
            default.graphsafe_set_state(self._replay_generators[self._replay_count - 1])
            try:
                yield
            finally:
                default.graphsafe_set_state(original)

    def register_generators(self, graph: torch.cuda.CUDAGraph) -> None:
        default = torch.cuda.default_generators[self._device.index]
        self._replay_generators = [default.clone_state() for _ in range(self._replay_count)]
        if torch.__version__ < "2.16":  # later versions register a generator when it is used
            for generator in self._generators + self._replay_generators:
                graph.register_generator_state(generator)

    def update(self, index: int) -> None:
        """Set the values and the generators for a replay at step `index`."""
        for value, schedule in zip(self._values, self._schedules, strict=False):
            value.fill_(schedule(index))
        for generator, get_seed in zip(self._generators, self._seed_functions, strict=False):
            generator.manual_seed(get_seed(index))
        for generator in self._replay_generators:
            generator.set_state(torch.cuda.default_generators[self._device.index].get_state())


class GraphRecorder:
    """Records graphs that share a stream and a memory pool. Without CUDA, work runs every time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pool: Any = None
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        # The default stream cannot record. Graphs from one stream share cuBLAS's workspace, so a
        # caller that replays graphs concurrently must be able to choose their streams.
        if self._stream is not None and self._stream == torch.cuda.default_stream(device):
            self._stream = torch.cuda.Stream(device)

    def move_to_device(self, value: Any) -> Any:
        return value.to(self.device, non_blocking=True) if isinstance(value, Tensor) else value

    def forbid_random_draws[T](self, work: Callable[[], T]) -> T:
        """Run `work`, which precedes the passes. Replay generators start where the graph starts."""
        if self._stream is not None and torch.cuda.is_current_stream_capturing():
            return work()
        generator = (
            torch.default_generator
            if self._stream is None
            else torch.cuda.default_generators[self.device.index]
        )
        before, result = generator.get_state().numpy(), work()
        if (before != generator.get_state().numpy()).any():
            raise create_capture_error(
                "prepare= draws random numbers. Pass them as an argument, or draw them in loss_fn"
            )
        return result

    def run[T](self, work: Callable[[], T]) -> T:
        """Run `work` without a graph, but on the recording stream, so that libraries initialize."""
        if self._stream is None:
            return work()
        current = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                return work()
        finally:
            current.wait_stream(self._stream)

    def record[T](self, work: Callable[[], T], inputs: GraphInputs) -> Callable[[], T]:
        """Return a function that replays `work`. Its result is valid until the next replay."""
        if self._stream is None:
            return work
        graph = torch.cuda.CUDAGraph()
        inputs.register_generators(graph)
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        inputs.is_recording = True
        try:
            # The outer context also selects the device, and exits even if the capture fails.
            with torch.cuda.stream(self._stream), torch.cuda.graph(graph, self._pool, self._stream):
                result = work()
        except RuntimeError as error:
            raise create_capture_error(
                "CUDA has raised the error above. Usually loss_fn or the method reads a tensor on "
                "the host, as .item() and `if tensor` do"
            ) from error
        finally:
            inputs.is_recording = False
        self._pool = graph.pool()

        def replay() -> T:
            graph.replay()
            return result

        return replay
