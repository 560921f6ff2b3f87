"""Where arrays live: on one device, or spread over a mesh."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
from jax.sharding import Mesh, NamedSharding, Sharding

from ..errors import LosslandError
from ..params.trees import PyTree, is_sharded

Device: TypeAlias = Any  # jax.Device is not a type to mypy.


def devices_of(where: Sharding) -> list[Device]:
    return list(where.device_set)


def place(tree: PyTree, where: Sharding) -> PyTree:
    """The tree's arrays copied to `where`. Those that are sharded already stay as they are."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, jax.device_put(leaves, [_target(leaf, where) for leaf in leaves]))


def _target(leaf: jax.Array, where: Sharding) -> Sharding:
    return leaf.sharding if is_sharded(leaf) and where.num_devices > 1 else where


def mesh_of(tree: PyTree, others: Iterable[Mesh] = ()) -> Mesh | None:
    """The mesh of several devices that the tree's arrays, `others` or `jax.set_mesh` name, if any does."""
    shardings = [leaf.sharding for leaf in jax.tree.leaves(tree) if is_sharded(leaf)]
    named = [sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)]
    meshes = [mesh for mesh in [*named, *others, jax.sharding.get_mesh()] if isinstance(mesh, Mesh) and mesh.size > 1]
    if any(mesh.is_multi_process for mesh in meshes):
        raise LosslandError("the model is sharded over several hosts; give each host a mesh of its own devices")
    return meshes[0] if meshes else None
