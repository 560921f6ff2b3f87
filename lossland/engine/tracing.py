"""Tracing a loss that may not take a batch of every size."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import jax
from jax.extend.core import ClosedJaxpr

from ..errors import LosslandError, first_line
from ..params.trees import PyTree, Tensor
from .batches import Batches, Data, as_one_example, joined, length, on_host, shapes_of, take
from .losses import BatchLoss, Model
from .schedule import PROBE_SIZE

# Few enough to trace at once whatever the loss does, and a multiple of most meshes' sizes.
_EXAMPLES_FOR_LAYOUT = 48


def _on_examples(model: Model, data: Batches, examples: int) -> BatchLoss:
    return BatchLoss(model, model.weights, jax.tree.structure(data.head), shapes_of(data.head, examples))


def _on_all_of(model: Model, batch: PyTree) -> tuple[BatchLoss, list[Tensor]]:
    packed, unpack = as_one_example(batch)
    return BatchLoss(
        model.on_one_batch(unpack), model.weights, jax.tree.structure(packed), shapes_of(packed, 1)
    ), packed


@contextmanager
def needing_all_the_data(model: Model, data: Batches, examples: int) -> Iterator[None]:
    """If the loss fails on this many examples but takes all of them at once, say so. Other errors are its own."""
    try:
        yield
    except Exception as error:
        if data.unpack or (whole := joined(list(data.wholes())) if data.is_iterator else data.head) is None:
            raise
        try:
            _on_all_of(model, whole)
        except Exception as own:
            raise (error if isinstance(error, LosslandError) else own) from None
        raise LosslandError(
            f"the loss takes all the data, but not a batch of {examples} ({first_line(error).split('. For ')[0]}); "
            f"give batch_size={data.size}, which holds it all"
        ) from error


def probes(model: Model, data: Batches, batch_size: int | None, devices: int) -> tuple[BatchLoss | None, ClosedJaxpr]:
    """The loss on a multiple of PROBE_SIZE examples, if it takes that many, and in any case its program."""
    if data.unpack:
        return None, _on_examples(model, data, 1).program
    # A loss may shard its batch, so the probe's size must divide by the mesh's.
    probed = PROBE_SIZE * devices
    try:
        with needing_all_the_data(model, data, probed):
            probe = _on_examples(model, data, probed)
        return probe, probe.program
    except Exception:
        if batch_size is None:
            raise
    examples = min(batch_size, length(data.head))
    with needing_all_the_data(model, data, examples):
        return None, _on_examples(model, data, examples).program


def on_a_few(model: Model, data: Data) -> tuple[BatchLoss, list[Tensor]]:
    """The mean loss on a few examples or, if it does not take those, on all; and the arrays that it is to be given."""
    batch = on_host(next(iter(data())) if callable(data) else data)
    with suppress(Exception):
        if length(batch) > _EXAMPLES_FOR_LAYOUT:
            return _on_all_of(model, take(batch, slice(_EXAMPLES_FOR_LAYOUT)))
    return _on_all_of(model, batch)
