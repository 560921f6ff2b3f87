"""Averaging a function over data: the one path that surfaces, Hessian products and test errors take."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import LosslandError, check_at_least
from ..params import trees
from ..params.trees import PyTree
from . import programs
from .batches import Batches, length, take
from .contract import Contract
from .workers import Device, Precision, Workers

Loss = Callable[..., Any]
# The numeric leaves of the parameters and of the state. Flat lists are the cheapest thing to hand to jit.
Weights = tuple[list[Any], list[Any]]
BatchFunction = Callable[[Any, PyTree], Array]
_ACTIVATION_BYTES = {"cpu": 2**20, "accelerator": 2**26}
_PROBE_SIZE = 7919  # A prime, so that only the batch axis is a multiple of it.
_BATCHES_IN_FLIGHT = 2


class Evaluator:
    """A loss and its data, compiled. Results are vectors in the order of `names`, with the loss first."""

    def __init__(
        self, loss: Loss, params: PyTree, data: Any, state: PyTree, batch_size: int | None, workers: Workers
    ) -> None:
        self.loss, self.workers, self.data = loss, workers, Batches(data)
        (param_arrays, self.params_from), (state_arrays, self._state_from) = map(trees.split, (params, state))
        self.weights: Weights = (param_arrays, state_arrays)
        self._takes_state = state is not None
        self.means = jax.jit(self.batch_means)
        self.per_example = jax.jit(self._per_example)
        self.batch_size = self._fitting_batch_size() if batch_size is None else batch_size
        check_at_least(1, batch_size=self.batch_size)
        self.placed = workers.place(self.weights)
        self.contract = Contract(self.means, self.placed[workers.devices[0]], next(self.data(max(self.batch_size, 2))))
        if workers.on_cpu and programs.calls_lapack(self.contract.jaxpr):
            workers.take_turns()
        self.contract.check_order_free()
        if self.data.source or batch_size is None or batch_size < self.data.size:
            self.contract.check_separable(self.gives_means)

    def _outputs(self, weights: Weights, batch: PyTree) -> list[Array]:
        state = (self._state_from(weights[1]),) if self._takes_state else ()
        returned = self.loss(self.params_from(weights[0]), batch, *state)
        outputs = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        if "loss" not in outputs:
            raise LosslandError(f'the loss returned a dict without the key "loss": {list(outputs)}')
        self.names = ["loss", *sorted(outputs.keys() - {"loss"})]
        count = length(batch)
        for name, value in outputs.items():
            shape = type(value).__name__ if isinstance(value, tuple | list | None) else jnp.shape(value)
            if shape not in ((), (count,), (count, 1)):
                got = str(shape).replace(str(count), "N") if count == _PROBE_SIZE else shape
                raise LosslandError(
                    f"{name} must be the batch's mean or one value an example, (N,); got {got}. "
                    'For several metrics, return a dict with the key "loss"'
                )
        self.gives_means = any(jnp.ndim(value) == 0 for value in outputs.values())
        return [jnp.asarray(outputs[name], float) for name in self.names]

    def batch_means(self, weights: Weights, batch: PyTree) -> Array:
        return jnp.stack([output.mean() for output in self._outputs(weights, batch)])

    def _per_example(self, weights: Weights, batch: PyTree) -> Array:
        if not self.gives_means:
            return jnp.stack([output.ravel() for output in self._outputs(weights, batch)], axis=1)
        return jax.vmap(lambda one: self.batch_means(weights, jax.tree.map(lambda a: a[None], one)))(batch)

    def _fitting_batch_size(self) -> int:
        """As many examples as keep the largest activation in a core's cache, or fill an accelerator."""
        example = jax.eval_shape(lambda batch: batch, next(self.data(1)))
        probe = jax.tree.map(lambda a: jax.ShapeDtypeStruct((_PROBE_SIZE, *a.shape[1:]), a.dtype), example)
        jaxpr = jax.make_jaxpr(self.batch_means)(self.weights, probe)
        arrays = [*jax.tree.leaves(probe), *programs.operands(jaxpr)]
        batched = [size for size in map(programs.size_in_bytes, arrays) if size % _PROBE_SIZE == 0]
        budget = _ACTIVATION_BYTES["cpu" if self.workers.on_cpu else "accelerator"]
        fitting = max(1, budget * _PROBE_SIZE // max(*batched, 1))
        if self.workers.on_cpu:
            # Past a few hundred examples there is no overhead left to share, so narrow layers stay nearer the core.
            fitting = min(fitting, max(512, fitting // 8))
        # Big weights are read once a batch, so those models want more examples than the cache holds.
        return min(max(1 << (fitting.bit_length() - 1), 8), 2**16)

    def _results(self, function: BatchFunction, arguments: Any, batches: Iterable[PyTree]) -> Iterator[Any]:
        """Each batch's size and result, with the device kept a little ahead of the host."""
        running: deque[tuple[int, Array]] = deque()
        for batch in batches:
            if self.workers.stopping:
                raise CancelledError
            running.append((length(batch), function(arguments, batch)))
            while len(running) > (0 if self.workers.on_cpu else _BATCHES_IN_FLIGHT):
                count, result = running.popleft()
                yield count, np.asarray(result, np.float64)
        yield from ((count, np.asarray(result, np.float64)) for count, result in running)

    def mean(self, function: BatchFunction, arguments: Any) -> np.ndarray:
        """The mean over all examples, on the device that holds `arguments`, summed in float64."""
        results = self._results(function, arguments, self.data(self.batch_size))
        with np.errstate(invalid="ignore"):
            return np.asarray(sum(count * result for count, result in results)) / self.data.size

    def shared_mean(self, function: BatchFunction, placed: Mapping[Device, Any]) -> np.ndarray:
        """The same mean, with the batches dealt to all workers and, if they are arrays, to all hosts."""

        def weighted(batch: PyTree, device: Device) -> np.ndarray:
            return np.append(np.asarray(function(placed[device], batch), np.float64), 1) * length(batch)

        # Hosts may shuffle an iterator differently, so each reads all of it.
        host, hosts = (0, 1) if self.data.source else (self.workers.host, self.workers.hosts)
        with np.errstate(invalid="ignore"):
            mine = islice(self.data(self.batch_size), host, None, hosts)
            total = np.atleast_1d(sum(self.workers.in_order(weighted, mine), np.float64(0)))
            total = np.asarray(sum(self.workers.gather(total)))
        if total[-1] != self.data.size * self.workers.hosts // hosts:
            raise LosslandError(f"a pass over the data gave {total[-1]:.0f} examples, not {self.data.size}")
        return total[:-1] / total[-1]

    def values(self, weights: Weights, index: np.ndarray, batch_size: int) -> np.ndarray:
        """The outputs (examples, names) of the chosen examples."""
        starts = range(0, len(index), batch_size)
        batches = (take(self.data.arrays, index[start : start + batch_size]) for start in starts)
        return np.concatenate([result for _, result in self._results(self.per_example, weights, batches)])


def evaluate(
    loss: Loss,
    params: PyTree,
    data: Any,
    *,
    state: PyTree = None,
    batch_size: int | None = None,
    precision: Precision = "highest",
    devices: Sequence[Device] | None = None,
) -> dict[str, float]:
    """The mean of the loss, and of each other metric, over all the data. Arguments are as in `surface`."""
    with Workers(devices, precision) as workers:
        evaluator = Evaluator(loss, params, data, state, batch_size, workers)
        means = evaluator.shared_mean(evaluator.means, evaluator.placed)
    return dict(zip(evaluator.names, means.tolist(), strict=True))
