"""A net's weights from a checkpoint that Flax's users wrote with Orbax."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..errors import LosslandError
from ..params import trees
from ..params.trees import PyTree
from .limits import check_claim

Names = tuple[str, ...]
# An optimiser's moments have the names and shapes of the weights.
_OPTIMISERS = {"opt_state", "optimizer", "optimiser"}


def read_weights(folder: Path, shapes: tuple[PyTree, PyTree], item: str | None) -> tuple[PyTree, PyTree]:
    """Parameters and state like `shapes`, from wherever in the checkpoint they stand."""
    stored: dict[Names, Any] = {}
    for start, part in _parts(folder.resolve()).items():
        # NNX keeps each array in a box.
        stored |= {(*start, *_unboxed(leaf.names)): leaf.value for leaf in trees.leaves(_restored(part))}
    params_at = _place_of("parameters", shapes[0], stored, tuple(item.split("/")) if item else None)
    stored = _with_own_state(stored, params_at)
    state_at = _place_of("state", shapes[1], stored, None, near=params_at) if jax.tree.leaves(shapes[1]) else ()
    wanted = [
        [(*at, *leaf.names) for leaf in trees.leaves(like)]
        for at, like in zip((params_at, state_at), shapes, strict=True)
    ]
    for names in stored.keys() - {*wanted[0], *wanted[1]}:
        is_weight = np.issubdtype(np.asarray(stored[names]).dtype, np.inexact) or stored[names].dtype.kind == "V"
        if names[: len(params_at)] == params_at and is_weight and not _OPTIMISERS & set(names):
            raise LosslandError(f"it holds {'/'.join(names)}, which this net lacks")
    params, state = (
        jax.tree.unflatten(jax.tree.structure(like), [stored[names] for names in own])
        for like, own in zip(shapes, wanted, strict=True)
    )
    return params, state


def _with_own_state(stored: dict[Names, Any], params_at: Names) -> dict[Names, Any]:
    """Beside "ema_params", "ema_batch_stats" takes the place of "batch_stats"."""
    if not params_at or params_at[-1] == "params" or not params_at[-1].endswith("params"):
        return stored
    *parent, name = params_at
    prefix, depth = name.removesuffix("params"), len(parent)
    own = [names for names in stored if list(names[:depth]) == parent and names[depth].startswith(prefix)]
    renamed = {(*parent, one[depth].removeprefix(prefix), *one[depth + 1 :]): stored[one] for one in own}
    return stored | renamed


def _unboxed(names: Names) -> Names:
    return names[:-1] if names[-1:] == ("value",) else names


def _parts(folder: Path) -> dict[Names, Path]:
    """The pytrees of a checkpoint or of one step, by the names of their items. A manager gives its last step."""
    import orbax.checkpoint as ocp

    if (folder / "_METADATA").exists():
        return {(): folder}
    items: dict[Names, Path] = {(one.parent.name,): one.parent for one in sorted(folder.glob("*/_METADATA"))}
    if items and (folder / "_CHECKPOINT_METADATA").exists():
        return items
    if steps := ocp.utils.checkpoint_steps_paths(folder):
        return _parts(Path(max(steps, key=lambda step: ocp.step.step_from_checkpoint_name(step.name))))
    raise LosslandError("holds no Orbax checkpoint; give the folder of a checkpoint, of a step or of their manager")


def _restored(folder: Path) -> PyTree:
    """On the host, whichever devices wrote it."""
    import orbax.checkpoint as ocp

    with ocp.PyTreeCheckpointer() as reader:
        described = reader.metadata(folder).item_metadata.tree
        arrays = [one for one in jax.tree.leaves(described) if getattr(one, "shape", None)]
        check_claim(sum(int(np.prod(one.shape)) * one.dtype.itemsize for one in arrays))
        on_host = jax.tree.map(lambda one: ocp.RestoreArgs(np.ndarray if hasattr(one, "shape") else None), described)
        return reader.restore(folder, args=ocp.args.PyTreeRestore(restore_args=on_host))


def _place_of(what: str, like: PyTree, stored: Mapping[Names, Any], item: Names | None, near: Names = ()) -> Names:
    """The one container that has all these leaves. Of several, the one that shares most of its path with `near`."""
    leaves = trees.leaves(like)
    first = leaves[0].names
    starts = [names[: -len(first)] for names in stored if names[-len(first) :] == first]
    starts = [start for start in starts if (start == item if item else not _OPTIMISERS & set(start))]
    if not starts:
        raise LosslandError(f"it lacks {leaves[0].path}, of this net's {what}{' under that item' * bool(item)}")

    def misfit(start: Names) -> trees.Leaf | None:
        return next(
            (one for one in leaves if getattr(stored.get((*start, *one.names)), "shape", None) != one.shape), None
        )

    def shared(start: Names) -> tuple[int, int]:
        """Without a place to be near, all are alike."""
        count = next((index for index, name in enumerate(start) if near[index : index + 1] != (name,)), len(start))
        return (count, -len(start)) if near else (0, 0)

    fitting = [start for start in starts if misfit(start) is None]
    if not fitting:
        leaf: Any = misfit(starts[0])
        raise LosslandError(f"{'/'.join((*starts[0], *leaf.names))} is missing, or not of shape {leaf.shape}")
    nearest = [start for start in fitting if shared(start) == max(map(shared, fitting))]
    if len(nearest) > 1:
        places = " and ".join("/".join(start) for start in nearest)
        raise LosslandError(f"it holds this net's {what} more than once, under {places}; choose with item= or --item")
    return nearest[0]
