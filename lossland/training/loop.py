"""`train`, and what makes a stored run the same run."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from jax import Array

from ..engine.batches import Batches, length, shapes_of
from ..engine.compiling import is_inside_trace
from ..engine.memory import out_of_memory_means
from ..errors import FilePath, LosslandError, LosslandWarning, check_counts
from ..nets import DeepMLP, Net
from ..nets.catalogue import describe, has_own_code
from ..params import trees
from ..params.trees import PyTree, Tensor, Whole
from ..progress import progress_bar
from ..store import cache
from ..store.journal import Form, Journal, open_journal, refusal
from ..store.results import as_json
from .checkpoints import Checkpoint, Snapshot, check_checkpoint_name, read_run, save_checkpoint
from .objective import Objective
from .order import Order
from .recipes import Recipe
from .recording import STEP, Recorder
from .running import continued, scanned, snapshot_steps
from .steps import TracedRun

# The entry of `training` with hashes of a user's code, for each release and device that has run it.
_PROGRAMS = "programs"
# Without a hash to compare, so many steps are taken again. They show the net, the loss and the optimiser.
_REPLAYED_STEPS = 3


def train(
    loss: Objective,
    data: tuple[Tensor, Tensor],
    recipe: Recipe,
    key: Array,
    *,
    depth: Whole | None = None,
    snapshots: int = 0,
    record: Mapping[str, Any] | None = None,
    every: int = 10,
    out: FilePath | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Checkpoint:
    """Train `loss.net`, which may be any `Net`, from `net.init(key)` on `data = (x, y)`.

    `snapshots` keeps that many evenly spaced states, the first and the last among them. With `out`, the
    run is saved as it goes and the same call continues it. With `depth`, the net that is trained and
    returned is `loss.net.at_depth(depth)`. A diverged run ends with NaN weights.

    `record` names measures, which are taken at step 0 and after each `every` steps, and go into the result's `records`.
    A measure is `Sharpness`, or any pure function from a `Moment` to an array or a dict of arrays. One that needs a
    memory has `start(moment)`, which gives the first, and is called as `values, memory = measure(moment, memory)`.

    Under `jit` or `vmap`, as in `sweep`, the whole run is one `scan`; the key, `depth`, the branch scale, the
    learning rate, the weight decay and the settings of an optax optimiser may then be traced.

    >>> norms = {"norm": lambda moment: ll.gradient_norms(moment.params)}
    >>> list(ll.train(loss, data, ll.Recipe(20), key, record=norms, every=10).records)
    ['step', 'norm/0', 'norm/1']
    """
    if not isinstance(loss, Objective):
        remedy = "ll.Objective(net)" if isinstance(loss, Net) else "ll.Objective(net), for a net with init and apply"
        raise LosslandError(f"train takes {remedy}; got {type(loss).__name__}")
    check_counts(0, snapshots=snapshots)
    if depth is not None:
        if not isinstance(loss.net, DeepMLP):
            raise LosslandError(f"only a DeepMLP takes depth=; build a {type(loss.net).__name__} at each depth")
        loss = replace(loss, net=loss.net.at_depth(depth))
    order = Order(length(data), min(recipe.batch_size, length(data)), recipe.steps)
    loss.check_targets(data)
    recorder, batch = Recorder(record, every) if record else None, shapes_of(data, order.batch_size)
    traced = None if is_inside_trace([key, data]) else TracedRun(loss, recipe, key, batch, recorder)
    if traced is None or is_inside_trace([part.constants for part in traced.parts]):
        if snapshots or out is not None:
            raise LosslandError("a traced run can neither keep snapshots nor write to out")
        return scanned(loss, data, recipe, key, order, recorder)
    blank = _blank(loss, data, recipe, key, snapshots)
    if recorder is not None:
        blank.training.update(records=list(traced.measure.outputs[0]), every=every)

    def identity() -> object:
        return traced.digests and (traced.digests, loss.typical, loss.features, loss.classes)

    def from_step_of(run: Checkpoint) -> Iterator[Checkpoint]:
        return continued(run, traced, key, Batches(tuple(map(np.asarray, data))), order)

    with (
        open_journal(_form(loss), blank, out, overwrite, identity) as journal,
        progress_bar("training", recipe.steps, len(journal.work.losses), progress) as advance,
        out_of_memory_means("training depends on the batch size, so choose a smaller one in the recipe"),
    ):
        if out is not None and (recorder or _runs_own_code(loss, recipe)):
            _check_same_code(journal, traced, partial(from_step_of, blank))
        left, detail = recipe.steps - len(journal.work.losses), f"{_outline(loss)}, {recipe.steps:,} steps"
        if not left:
            cache.note_found(journal.path, "trained net")
        elif cache.is_only_planned(journal.path, "trained net", detail, partial(_costs, traced, left)):
            return _stand_in(blank, traced)
        else:
            for run in from_step_of(journal.work):
                taken = len(run.losses) - len(journal.work.losses)
                journal.record(run)
                advance(taken)
    run = journal.work
    finite = np.isfinite(np.asarray(run.losses))
    if not finite.all():
        step = finite.argmin()
        warnings.warn(f"training diverged: the loss is not finite at step {step}", LosslandWarning, stacklevel=2)
    return run


def _blank(loss: Objective, data: Sequence[Tensor], recipe: Recipe, key: Array, snapshots: int) -> Checkpoint:
    described = {
        "model": describe(loss.net),
        "loss": [loss.name, loss.mean, loss.std],
        "data": trees.digest(data),
        "input_shape": np.shape(data[0])[1:],
        "seed": trees.digest(key),
        "snapshots": snapshots,
        **recipe.description,
    }
    if np.issubdtype(loss.prepared_type(data[0].dtype), np.integer):
        described["input_type"] = "int32"
    return Checkpoint(loss, None, training=json.loads(as_json(described)))


def _form(loss: Objective) -> Form[Checkpoint]:
    return Form(
        "checkpoint",
        ".safetensors",
        check_checkpoint_name,
        partial(read_run, loss=loss),
        save_checkpoint,
        lambda run: {name: value for name, value in run.training.items() if name not in (_PROGRAMS, "input_type")},
        lambda run: len(run.losses),
    )


def _runs_own_code(loss: Objective, recipe: Recipe) -> bool:
    return type(loss) is not Objective or has_own_code(describe(loss.net)) or recipe.has_own_code


def _check_same_code(
    journal: Journal[Checkpoint], traced: TracedRun, replay: Callable[[], Iterator[Checkpoint]]
) -> None:
    """Another release of JAX gives another hash, which is no reason to lose a run."""
    stored, known = journal.work.losses[:_REPLAYED_STEPS], journal.work.training.get(_PROGRAMS, {})
    label = " ".join([*map(version, ("lossland", "jax", "optax", "flax")), jax.default_backend()])
    if label in known and traced.digests:
        is_same = known[label] == traced.digests
    elif len(stored):
        again = next(run.losses for run in replay() if len(run.losses) >= len(stored))
        is_same = np.allclose(again[: len(stored)], stored, rtol=1e-4, atol=0, equal_nan=True)
    else:
        is_same = True
    if not is_same:
        raise refusal(
            journal.path or "", "changed: the code of the net, the loss, the optimiser, the schedule or a measure"
        )
    journal.work = replace(journal.work, training=journal.work.training | {_PROGRAMS: known | {label: traced.digests}})


def _outline(loss: Objective) -> str:
    sizes = [f"{name} {getattr(loss.net, name)}" for name in ("depth", "width", "sizes") if hasattr(loss.net, name)]
    return ", ".join([type(loss.net).__name__, *sizes])


def _costs(traced: TracedRun, steps: int) -> list[cache.Cost]:
    measures = [cache.Cost(traced.measure.program, steps / traced.recorder.every)] if traced.recorder else []
    return [cache.Cost(traced.step.program, steps), *measures]


def _stand_in(blank: Checkpoint, traced: TracedRun) -> Checkpoint:
    """Random weights of the trained net's shapes, for a plan."""
    rng = np.random.default_rng(list(hashlib.sha256(as_json([blank.training, traced.digests]).encode()).digest()))
    steps, shapes = blank.training["steps"], tuple(traced.start.outputs[:2])

    def weights() -> tuple[PyTree, PyTree]:
        return jax.tree.map(lambda like: (0.1 * rng.random(like.shape, np.float32)).astype(like.dtype), shapes)

    snapshots = [Snapshot(step, *weights()) for step in sorted(snapshot_steps(steps, blank.training["snapshots"]))]
    run = Checkpoint(blank.loss, *weights(), np.ones(steps, np.float32), snapshots, blank.training)
    if traced.recorder is None:
        return run
    due = np.arange(0, steps + 1, traced.recorder.every)
    records = {name: np.ones((len(due), *like.shape), like.dtype) for name, like in traced.measure.outputs[0].items()}
    return replace(run, records=records | {STEP: due})
