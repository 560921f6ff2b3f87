"""Products with the Hessian or the Gauss-Newton matrix of a mean loss, over all the data."""

import math
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..engine import memory
from ..engine.feed import Block
from ..engine.losses import Weights
from ..engine.placement import place
from ..engine.problem import Problem
from ..engine.programs import size_in_bytes, traffic
from ..engine.workers import Lane
from ..errors import LosslandError
from ..params import trees
from .lanczos import Goal, Product
from .products import FromKept, FromScratch, Linearise, Linearised, Matrix, Select, selection_of
from .vectors import Vector, add_to, dot, largest_entry

MAX_KEPT_BYTES = 2**30
# A product reads about this many times as much as the loss.
_COST = 8
# For a plan: a product's arithmetic in forward passes, and the products that one eigenvalue at each end takes.
PASSES_A_PRODUCT, USUAL_PRODUCTS = 9, 40
# Vectors beside the basis: the one multiplied, the sum so far, one batch's image, and its two terms.
_WORKING_VECTORS = 5
# CPU workers hold an image each. With larger ones than fit here, XLA's own threads keep the cores busy.
_IMAGES_BYTES = 2**26


class NotFinite(LosslandError):
    """The Hessian holds NaN or infinite entries."""


class Hessian:
    """Over the selected leaves, in the order of `paths`.

    A product is the forward derivative of the gradient: about three times a gradient's cost. A third of that
    does not depend on the vector, and is kept between products where it fits in MAX_KEPT_BYTES on one device.
    """

    def __init__(self, problem: Problem, select: Select, matrix: Matrix = "hessian") -> None:
        home, leaves = problem.workers.home, trees.numeric_leaves(problem.model.params)
        selection = selection_of(problem.model, problem.traced(), problem.weights[home], select, matrix, home)
        problem.contract.check_repeatable()
        self.paths, self.products = [leaves[slot].path for slot in selection.slots], 0
        self.space, self._problem, self._mode = selection.space, problem, selection.mode
        # Files from before there was a choice name no matrix.
        self.settings = {} if matrix == "hessian" else {"matrix": matrix}
        self._from_scratch, self._linearise, self._from_kept = (
            kernel(**vars(selection)) for kernel in (FromScratch, Linearise, FromKept)
        )
        crowded = problem.workers.on_cpu and problem.workers.count * self.space.vector_bytes > _IMAGES_BYTES
        self._at_once = max(1, _IMAGES_BYTES // self.space.vector_bytes) if crowded else None

    @property
    def _hint(self) -> str:
        weights = self._problem.sample_weights
        if self._mode == "through the rules":
            return ", or a custom_vjp's code has another slope than its rule; give that function a custom_jvp instead"
        if weights is None or weights.all():
            return ""
        return "; an example without weight still needs a finite loss, so divide by jnp.maximum(count, 1)"

    def fingerprint(self, weights: Mapping[Lane, Weights]) -> float:
        """The length of one fixed vector's image. It shows changes that only derivatives see."""
        try:
            image = self.at(weights)(self.space.signs(np.random.default_rng(0)))
        except NotFinite:
            return math.nan
        return math.sqrt(dot(image, image))

    def check_fits(self, goal: Goal) -> None:
        """Refuse, before any product, a search whose vectors would not fit."""
        free = memory.free_bytes(self._problem.workers.home)
        needed = self._bytes_for(goal)
        if needed > free:
            least = self._bytes_for(Goal(1, "largest", goal.tol, goal.max_products))
            fewer = f'k=1 with ends="largest" needs {least / 2**30:.3g} GiB, and ' if least < needed else ""
            raise memory.OutOfMemory(
                f"{goal.pairs} eigenpairs over {self.space.dimension:,} parameters need {needed / 2**30:.3g} GiB on "
                f"each device, and {free / 2**30:.3g} GiB is free; {fewer}fewer parameters (select) or weights "
                "sharded over more devices need less"
            )

    def _bytes_for(self, goal: Goal) -> int:
        results = goal.pairs if self._problem.workers.on_cpu else 0
        return (goal.rows(self.space) + max(_WORKING_VECTORS, results + 1)) * self.space.vector_bytes

    def _kept(self, weights: Mapping[Lane, Weights]) -> list[tuple[Block, Linearised]]:
        """Every batch's linearisation, or none. Each holds a copy of the weights, which must be its smaller part."""
        problem = self._problem
        workers, batches = problem.workers, math.ceil(problem.data.size / problem.batch_size)
        alone = len(workers.lanes) * workers.hosts.total == 1 and not workers.on_mesh
        if not (workers.schedule.keeps_activations and alone) or problem.data.is_iterator or self._mode != "forward":
            return []
        # What a pass reads is about what its linearisation holds, and is known without compiling.
        expected, weight_bytes = traffic(problem.traced().program), sum(map(size_in_bytes, weights[workers.home]))
        if not 4 * weight_bytes < expected <= MAX_KEPT_BYTES / batches:
            return []

        def linearise(block: Block, lane: Lane) -> tuple[Block, Linearised]:
            return block, jax.block_until_ready(problem.calls.run(self._linearise, weights[lane], block, lane))

        kept = []
        for block, linearised in workers.in_order(linearise, problem.blocks(None)):
            if batches * sum(map(size_in_bytes, jax.tree.leaves(linearised))) > MAX_KEPT_BYTES:
                return []
            kept.append((block, linearised))
        return kept

    def at(self, weights: Mapping[Lane, Weights]) -> Product:
        """vector -> H @ vector, at the weights of which each lane holds a copy."""
        problem = self._problem
        kept = problem.within_memory(lambda: self._kept(weights))

        def product(vector: Vector) -> Vector:
            self.products += 1
            if self._at_once:
                memory.hand_back_freed_memory()
            image = problem.within_memory(lambda: self._summed(weights, vector, kept))
            if problem.hosts.total > 1:
                image = self.space.from_host(problem.hosts.sum(self.space.to_host(image)))
            if np.isnan(largest_entry(image)):
                raise NotFinite(f"the loss or its Hessian is NaN or infinite at these parameters{self._hint}")
            if self._at_once:
                memory.hand_back_freed_memory()
            return image

        return product

    def _summed(
        self, weights: Mapping[Lane, Weights], vector: Vector, kept: Sequence[tuple[Block, Linearised]]
    ) -> Vector:
        """This host's part of a product."""
        problem = self._problem
        copies = {lane: place(vector, lane) for lane in weights}

        def image(task: tuple[Block, Linearised | None], lane: Lane) -> Vector:
            block, linearised = task
            inputs = weights[lane], copies[lane], np.asarray(block.batch_size / problem.total_weight, self.space.dtype)
            if linearised is None:
                found = problem.calls.run(self._from_scratch, inputs, block, lane)
            else:
                found = problem.calls.run(self._from_kept, (*inputs, linearised), block, lane)
            return self.space.placed(jax.block_until_ready(found))

        tasks: Iterable[tuple[Block, Linearised | None]]
        tasks = kept or ((block, None) for block in problem.blocks(_COST, shared=True))
        total = None
        for term in problem.workers.in_order(image, tasks, self._at_once):
            total = term if total is None else jax.block_until_ready(add_to(total, term))
            del term  # Or it would stay beside the next one.
        return total or [jnp.zeros_like(array) for array in vector]
