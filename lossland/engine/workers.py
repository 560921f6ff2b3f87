"""Spreading independent tasks over the cores, devices and hosts at hand."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import islice
from typing import Any, Literal, Self, TypeVar, get_args

import jax
import numpy as np
from jax.experimental import multihost_utils
from threadpoolctl import threadpool_limits

from ..errors import LosslandError, check_choice

Precision = Literal["highest", "high", "default"]
Device = Any
Task = TypeVar("Task")
Result = TypeVar("Result")
_SECONDS_BETWEEN_EXCHANGES = 1.0


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """A thread for each accelerator, or for each core: XLA alone keeps a CPU's cores far from busy.

    Inside the `with` block, matrix products have the given precision, in the caller's thread too.
    """

    def __init__(self, devices: Sequence[Device] | None = None, precision: Precision = "highest") -> None:
        check_choice("precision", precision, get_args(Precision))
        self.devices = list(jax.local_devices() if devices is None else devices)
        if not self.devices:
            raise LosslandError("devices is empty")
        self.on_cpu = self.devices[0].platform == "cpu"
        self.count = max(len(self.devices), _cores()) if self.on_cpu else len(self.devices)
        self.host, self.hosts = jax.process_index(), jax.process_count()
        self.precision = precision
        self.stopping = False
        self._turn: AbstractContextManager[Any] = nullcontext()
        # JAX's context managers hold for one thread only.
        self._x64 = bool(jax.config.read("jax_enable_x64"))
        self._free: queue.SimpleQueue[Device] = queue.SimpleQueue()
        for index in range(self.count):
            self._free.put(self.devices[index % len(self.devices)])

    def __enter__(self) -> Self:
        self._open = self._settings()
        self._open.enter_context(threadpool_limits(1, "blas"))
        self._pool = ThreadPoolExecutor(self.count)
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping = True
        self._pool.shutdown(cancel_futures=True)
        self._open.close()

    def _settings(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(jax.enable_x64(self._x64))
        stack.enter_context(jax.default_matmul_precision(self.precision))
        return stack

    def _run(self, work: Callable[[Task, Device], Result], task: Task) -> Result:
        device = self._free.get()
        try:
            with self._turn, self._settings():
                return work(task, device)
        finally:
            self._free.put(device)

    def take_turns(self) -> None:
        """From now on, run one task at a time."""
        if isinstance(self._turn, nullcontext):
            self._turn = threading.Lock()

    def place(self, tree: Any) -> dict[Device, Any]:
        """A copy of the tree on each device."""
        return {device: jax.device_put(tree, device) for device in self.devices}

    def in_order(self, work: Callable[[Task, Device], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """This host's results in the order of the tasks, which are read only a little ahead."""
        running: deque[Future[Result]] = deque()
        for task in tasks:
            running.append(self._pool.submit(self._run, work, task))
            if len(running) > 2 * self.count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def as_finished(
        self, work: Callable[[int, Device], np.ndarray], tasks: np.ndarray
    ) -> Iterator[list[tuple[int, np.ndarray]]]:
        """Share numbered tasks among all hosts; every host gets every result, a few at a time.

        A list, which may be empty, comes at least once a second.
        """
        waiting, left = map(int, tasks[self.host :: self.hosts]), len(tasks)
        running: dict[Future[np.ndarray], int] = {}
        while left:
            for task in islice(waiting, 4 * self.count - len(running)):
                running[self._pool.submit(self._run, work, task)] = task
            done, _ = wait(running, _SECONDS_BETWEEN_EXCHANGES, FIRST_COMPLETED)
            finished = self._exchange([(running.pop(future), future.result()) for future in done])
            left -= len(finished)
            yield finished

    def _exchange(self, finished: list[tuple[int, np.ndarray]]) -> list[tuple[int, np.ndarray]]:
        if self.hosts == 1:
            return finished
        message = np.concatenate([[], *([task, len(result), *result] for task, result in finished)])
        numbers, everyone = np.concatenate(self.gather(message)), []
        while len(numbers):
            end = 2 + int(numbers[1])
            everyone.append((int(numbers[0]), numbers[2:end]))
            numbers = numbers[end:]
        return everyone

    def gather(self, numbers: np.ndarray) -> list[np.ndarray]:
        """Every host's float64 vector, bit for bit. Their lengths may differ."""
        if self.hosts == 1:
            return [numbers]
        lengths = multihost_utils.process_allgather(np.int32(len(numbers)))
        # Few distinct sizes mean few compilations; as words, JAX does not round them to float32.
        padded = np.zeros(1 << int(lengths.max()).bit_length())
        padded[: len(numbers)] = numbers
        words = np.asarray(multihost_utils.process_allgather(padded.view(np.uint32)))
        return [row.view(np.float64)[:length] for row, length in zip(words, lengths, strict=True)]
