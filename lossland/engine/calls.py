"""Calls of a loss on blocks of data: traced once for each shape of batch, and compiled at first use."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import partial

import jax
import numpy as np

from ..params.trees import PyTree
from . import kernels
from .batches import Batches, BatchShapes, shapes_of
from .compiling import compiled_around
from .feed import Block, Feed
from .kernels import Kernel, Points
from .losses import BatchLoss, Model, Weights
from .placement import place
from .tracing import needing_all_the_data
from .workers import Lane, Workers


class Calls:
    """Any worker may make them. `weights` show what the model's will look like."""

    def __init__(self, model: Model, weights: Weights, data: Batches, feed: Feed, workers: Workers) -> None:
        self._model, self.weights, self._data, self._feed, self._workers = model, weights, data, feed, workers
        self._lock = threading.Lock()
        self._compiling: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        self._traces: dict[BatchShapes, BatchLoss] = {}
        self._runs_per_call: dict[int, int] = {}
        self._programs: dict[Hashable, Callable[..., PyTree]] = {}

    def traced(self, batch_size: int) -> BatchLoss:
        return self.traced_at(shapes_of(self._feed.head, batch_size))

    def traced_anew(self, batch_size: int) -> BatchLoss:
        return BatchLoss(self._model, self.weights, self._feed.structure, shapes_of(self._feed.head, batch_size))

    def traced_at(self, shapes: BatchShapes) -> BatchLoss:
        with self._lock:
            if shapes not in self._traces:
                with needing_all_the_data(self._model, self._data, shapes[0].shape[0]):
                    self._traces[shapes] = BatchLoss(self._model, self.weights, self._feed.structure, shapes)
            return self._traces[shapes]

    def alone(self, like: PyTree, batch_size: int) -> BatchLoss:
        """The loss on the smallest batch that it takes. One that squeezes its outputs needs two examples."""
        for size in (1, 2, self._workers.home.num_devices):
            with suppress(Exception):
                return self.traced_at(shapes_of(like, size))
        return self.traced_at(shapes_of(like, batch_size))

    def capacity(self, batch_size: int, examples: int, cost: int = 1) -> int:
        """Batches to a call, so that calls cover `examples` evenly. Each batch costs `cost` runs of the loss."""
        batches = examples // batch_size
        if batches < 2 or self._workers.on_mesh or self._feed.reads_iterator:
            return 1
        if batch_size not in self._runs_per_call:
            self._runs_per_call[batch_size] = self._workers.schedule.runs_per_call(self.traced(batch_size).program)
        most = max(1, self._runs_per_call[batch_size] // cost)
        return math.ceil(batches / math.ceil(batches / most))

    def run(self, kernel: Kernel, inputs: PyTree, block: Block, lane: Lane, form: Hashable = ()) -> PyTree:
        """Start one call. `form` must tell apart `inputs` of different shapes."""
        self._workers.check_running()
        block = self._feed.on(block, lane)
        key = kernel, form, lane, block.form
        with self._lock:
            compiling = self._compiling[key]
        # A lock for each program, so that devices compile side by side.
        with compiling:
            if key not in self._programs:
                self._programs[key] = self._compiled(kernel, inputs, block, lane)
        return self._programs[key](inputs, block)

    def _compiled(self, kernel: Kernel, inputs: PyTree, block: Block, lane: Lane) -> Callable[..., PyTree]:
        shapes = block.batch_shapes()
        loss = self.alone(shapes, block.batch_size) if kernel is kernels.values_alone else self.traced_at(shapes)
        constants = place(loss.constants, lane)
        arguments = constants, inputs, block
        return partial(
            compiled_around(loss, (kernel, *loss.outputs), partial(kernel, loss), arguments, lane), constants
        )

    def tables(
        self, kernel: Kernel, points: Points, blocks: Iterable[Block], lane: Lane
    ) -> Iterator[tuple[Block, np.ndarray]]:
        """Each block with its results, (points, batches, ...), on the host. The device works ahead meanwhile."""
        form = tuple(points.stacked), points.layout
        running: deque[tuple[Block, jax.Array]] = deque()

        def oldest() -> tuple[Block, np.ndarray]:
            block, table = running.popleft()
            return block, np.asarray(table)[: points.filled, : block.filled]

        for block in blocks:
            running.append((block, self.run(kernel, points, block, lane, form)))
            if len(running) > self._workers.schedule.calls_ahead:
                yield oldest()
        while running:
            yield oldest()
