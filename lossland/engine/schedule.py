"""How much work goes into one call of a compiled program. CPUs and accelerators differ only in these sizes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..flow import Program
from . import programs

# A prime, so that only the batch axis is a multiple of it.
PROBE_SIZE = 7919
# Big weights are read once a batch, so those models want more examples than the cache holds.
_LEAST_BATCH, _LARGEST_BATCH = 8, 2**16
# A task's points are saved together, so it must end within seconds.
_CALLS_PER_TASK = 32


class Stacking(NamedTuple):
    """A call takes up to `points` sets of weights, and runs `width` of them side by side."""

    points: int = 1
    width: int = 1


@dataclass(frozen=True)
class Schedule:
    """The accelerator's sizes follow from an H100's data sheet, and have not been tuned on one."""

    activation_bytes: int
    """The largest array that one step of a loop makes: it fits a core's cache, or fills an accelerator."""
    ample_batch: int
    """Past this many examples there is little overhead left to share, and a batch takes an eighth as much."""
    call_traffic: int
    """The bytes that one call reads, which stand for its time. See `programs.traffic`."""
    points_per_call: int
    loops_convolutions: bool
    """Inside a loop, XLA's CPU backend gives many convolutions a kernel that is ten times slower."""
    calls_ahead: int
    """Calls that start before the oldest one's result is read. Their data is copied meanwhile."""
    resident_share: float
    """Data that takes at most this share of the device's free memory stays there."""
    moved_bytes: int
    """The most that one worker holds of the weights of different points."""
    keeps_activations: bool
    """Between Hessian products. That takes a call for each batch, which only a CPU can afford."""
    sample_step: int
    """A sample grows by multiples of this many examples."""
    sample_per_call: int
    sweep_bytes: int
    """All that the runs of one chunk of a sweep compute."""

    def batch_size(self, probe: Program, examples: int) -> int:
        """As many examples as keep the largest activation in bounds. `probe` was traced with `examples`."""
        sizes = map(programs.size_in_bytes, [*programs.inputs(probe), *programs.operands(probe)])
        per_example = max((size // examples for size in sizes if size % examples == 0), default=1)
        fitting = self.activation_bytes // max(per_example, 1)
        fitting = min(fitting, max(self.ample_batch, fitting // 8))
        return min(max(_power_of_two_within(fitting), _LEAST_BATCH), _LARGEST_BATCH)

    def runs_per_call(self, program: Program) -> int:
        """How many times one call may run this program."""
        if not self.loops_convolutions and programs.convolves(program):
            return 1
        return max(1, self.call_traffic // max(programs.traffic(program), 1))

    def stacking(self, program: Program, points: int, moved_bytes: int, batches: int) -> Stacking:
        """For `points` that each need `batches` runs of the program, and `moved_bytes` of their own weights."""
        runs = self.runs_per_call(program)
        in_time = min(runs, _CALLS_PER_TASK * runs // batches)
        in_memory = self.moved_bytes // max(moved_bytes, 1)
        most = max(1, min(self.points_per_call, points, in_time, in_memory))
        largest = max(map(programs.size_in_bytes, programs.operands(program)), default=1)
        width = _power_of_two_within(min(most, self.activation_bytes // max(largest, 1)))
        return Stacking(width * math.ceil(most / width), width)


def _power_of_two_within(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


CPU = Schedule(
    activation_bytes=2**20,
    ample_batch=512,
    call_traffic=2**26,
    points_per_call=1,
    loops_convolutions=False,
    calls_ahead=0,
    resident_share=0,
    moved_bytes=2**27,
    keeps_activations=True,
    sample_step=32,
    sample_per_call=2**10,
    sweep_bytes=2**26,
)
ACCELERATOR = Schedule(
    activation_bytes=2**26,
    ample_batch=_LARGEST_BATCH,
    call_traffic=2**38,
    points_per_call=256,
    loops_convolutions=True,
    calls_ahead=2,
    resident_share=1 / 3,
    moved_bytes=2**30,
    keeps_activations=False,
    sample_step=128,
    sample_per_call=2**13,
    sweep_bytes=2**31,
)


def for_platform(platform: str) -> Schedule:
    return CPU if platform == "cpu" else ACCELERATOR
