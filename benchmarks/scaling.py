"""How time and memory grow with the grid, the data and the model. Each row is a new process."""

import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
import optax
import psutil

import lossland as ll

Result = TypeVar("Result")


def _in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    # A forked server is small, so its children do not inherit this process's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _measure(side: int, size: int, tolerance: float | None) -> tuple[float, float, float]:
    """Seconds, examples a point, and the process's peak memory in MB less the data's."""
    rng, key, loss = np.random.default_rng(0), jax.random.key(0), ll.Objective(ll.nets.MLP((64, 256, 256, 10)))
    x = rng.standard_normal((size, 64), np.float32)
    data, params, axis = (x, x[:, :10].argmax(1)), loss.net.init(key)[0], np.linspace(-1, 1, side)
    result = ll.surface(loss, params, data, ll.random_directions(key, params), x=axis, y=axis, rtol=tolerance)
    return result.attrs["seconds"], float(result["examples"].mean()), (_peak_bytes() - x.nbytes) / 1e6


def scaling() -> None:
    print("\nScaling, on a 64-256-256-10 MLP")
    for tolerance in (None, 0.01):
        for side, size in [(12, 20_480), (38, 20_480), (12, 204_800)]:
            taken, examples, memory = _in_new_process(_measure, side, size, tolerance)
            case = f"{'sampled' if tolerance else 'exact':8}{side**2:5} points x {size:7,} examples"
            print(f"  {case}: {taken:6.2f} s, {examples:7.0f} examples a point, {memory:5.0f} MB", flush=True)


def _softmax_regression(size: int, tolerance: float | None) -> tuple[float, float]:
    """Seconds of a whole call, compiling included, and examples a point. The labels are drawn from the model."""
    rng, axis = np.random.default_rng(0), np.linspace(-1, 1, 21)
    params, x = {"w": rng.standard_normal((20, 10), np.float32)}, rng.standard_normal((size, 20), np.float32)
    y = (x @ params["w"] + rng.gumbel(size=(size, 10))).argmax(1)
    directions = ll.random_directions(jax.random.key(0), params)

    def loss(params: Any, batch: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(batch[0] @ params["w"], batch[1])

    start = time.perf_counter()
    result = ll.surface(loss, params, (x, y), directions, x=axis, y=axis, rtol=tolerance, atol=tolerance, strata=y)
    return time.perf_counter() - start, float(result["examples"].mean())


def sampling() -> None:
    print("\nSoftmax regression, 20 features and 10 classes, 21x21 points, rtol = atol = 0.01")
    for size in (100_000, 1_000_000):
        exact, _ = _in_new_process(_softmax_regression, size, None)
        sampled, examples = _in_new_process(_softmax_regression, size, 0.01)
        print(f"  {size:9,} examples: exact {exact:.2f} s; sampled {sampled:.2f} s, {examples:.0f} examples a point")


def _spectrum_memory(sizes: tuple[int, ...], options: dict[str, Any]) -> tuple[float, int, float]:
    """Bytes a parameter that the peak lies above the model's own, then products and seconds."""
    rng, key, loss = np.random.default_rng(0), jax.random.key(0), ll.Objective(ll.nets.MLP(sizes, "tanh"))
    shapes = jax.eval_shape(loss.net.init, key)[0]
    params = jax.tree.map(lambda like: jax.device_put(rng.standard_normal(like.shape, np.float32) / 64), shapes)
    data = rng.standard_normal((16, sizes[0]), np.float32), rng.integers(sizes[-1], size=16)
    ll.evaluate(loss, params, data)
    statistics = jax.local_devices()[0].memory_stats
    before = statistics()["bytes_in_use"] if statistics() else psutil.Process().memory_info().rss
    warnings.simplefilter("ignore", ll.LosslandWarning)
    start, result = time.perf_counter(), ll.spectrum(loss, params, data, key=key, progress=False, **options)
    peak = statistics()["peak_bytes_in_use"] if statistics() else _peak_bytes()
    return (peak - before) / result.sizes["parameter"], result.attrs["products"], time.perf_counter() - start


def memory() -> None:
    print("\nPeak memory of a spectrum beyond the model, at 16 million parameters")
    top = {"k": 1, "ends": "largest", "trace_probes": 0, "density_probes": 0}
    # The basis has been full and restarted by then, and further products and probes take no more.
    brief = {"max_products": 45, "trace_probes": 2, "density_probes": 1}
    for model, sizes in [("four layers", (2000,) * 5), ("one layer", (4000, 4000, 10))]:
        for name, options in [("top eigenvalue", top), ("default spectrum", brief)]:
            each, products, taken = _in_new_process(_spectrum_memory, sizes, options)
            print(
                f"  {model:12}{name:17}: {each:4.0f} bytes a parameter, {products} products, {taken:.0f} s", flush=True
            )
