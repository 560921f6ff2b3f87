"""Time and memory at ten times the grid and ten times the data."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import lossland as ll


def _measure(side: int, size: int, tolerance: float | None) -> tuple[float, float, float]:
    """Seconds, examples a point, and the process's peak memory in MB less the data's."""
    rng, key, loss = np.random.default_rng(0), jax.random.key(0), ll.Objective(ll.nets.MLP((64, 256, 256, 10)))
    x = rng.standard_normal((size, 64), np.float32)
    data, params, axis = (x, x[:, :10].argmax(1)), loss.net.init(key)[0], np.linspace(-1, 1, side)
    result = ll.surface(loss, params, data, ll.random_directions(key, params), x=axis, y=axis, rtol=tolerance)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return result.attrs["seconds"], float(result["examples"].mean()), (peak - x.nbytes) / 1e6


def scaling() -> None:
    print("\nScaling, on a 64-256-256-10 MLP; each row is a new process")
    for tolerance in (None, 0.01):
        for side, size in [(12, 20_480), (38, 20_480), (12, 204_800)]:
            # A forked server is small, so its children do not inherit this process's peak.
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                time, examples, memory = pool.submit(_measure, side, size, tolerance).result()
            case = f"{'sampled' if tolerance else 'exact':8}{side**2:5} points x {size:7,} examples"
            print(f"  {case}: {time:6.2f} s, {examples:7.0f} examples a point, {memory:5.0f} MB", flush=True)
