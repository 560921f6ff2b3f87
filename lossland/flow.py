"""Following facts about arrays through a traced program, into its calls, branches and loops."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import Any, Generic, TypeVar

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

Program = Jaxpr | ClosedJaxpr
Fact = TypeVar("Fact")


def names(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Primitives that change no value.
COPIES = names(
    "convert_element_type copy copy_p device_put name pvary reduce_precision reshard sharding_constraint stop_gradient"
)
# Each entry of the result depends on the same entry of each operand, which may be broadcast.
ELEMENTWISE = COPIES | names(
    "abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp complex conj cos "
    "cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le "
    "lgamma log log1p log2 logistic lt max min mul ne neg nextafter not one_minus_square or polygamma pow real rem "
    "round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan "
    "tanh xor"
)
REDUCTIONS = names("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor")
CALLS = names("checkpoint closed_call custom_jvp_call custom_vjp_call custom_vmap_call jit remat remat2")
# What `mark_outputs` calls an array, through the primitive "name".
OUTPUTS_MARK = "lossland_outputs"


def shape_of(variable: Any) -> tuple[int, ...]:
    return tuple(getattr(variable.aval, "shape", ()))


def body_of(program: Program) -> Jaxpr:
    return program.jaxpr if isinstance(program, ClosedJaxpr) else program


class Flow(ABC, Generic[Fact]):
    """A subclass says what each operation does to its facts. `join` must lose detail, so that loops settle."""

    calls = CALLS

    @abstractmethod
    def constant(self, variable: Any, value: Any) -> Fact:
        """Of a literal, or of an array that the program closes over."""

    @abstractmethod
    def operation(self, equation: JaxprEqn, facts: Sequence[Fact]) -> list[Fact]:
        """Of the results of anything but a call, a branch or a loop."""

    @abstractmethod
    def join(self, one: Fact, other: Fact) -> Fact:
        """Of an array that may be either."""

    def chosen_by(self, fact: Fact, condition: Fact) -> Fact:
        """Of the result of a branch or a loop that `condition` steers."""
        return fact

    def unstacked(self, fact: Fact, length: int) -> Fact:
        """Of the row that one turn of a scan gets."""
        return fact

    def stacked(self, fact: Fact, length: int) -> Fact:
        """Of the rows that a scan's turns give."""
        return fact

    def through(self, program: Program, inputs: Sequence[Fact]) -> list[Fact]:
        body = body_of(program)
        known = dict(zip(body.invars, inputs, strict=True))
        for variable, value in zip(body.constvars, getattr(program, "consts", ()), strict=True):
            known[variable] = self.constant(variable, value)

        def read(atoms: Sequence[Any]) -> list[Fact]:
            return [self.constant(atom, atom.val) if isinstance(atom, Literal) else known[atom] for atom in atoms]

        for equation in body.eqns:
            known.update(zip(equation.outvars, self.results(equation, read(equation.invars)), strict=True))
        return read(body.outvars)

    def results(self, equation: JaxprEqn, facts: Sequence[Fact]) -> list[Fact]:
        name, params = equation.primitive.name, equation.params
        if name in self.calls:
            return self.through(next(value for value in params.values() if isinstance(value, Program)), facts)
        if name == "cond":
            outcomes = zip(*(self.through(branch, facts[1:]) for branch in params["branches"]), strict=True)
            return [self.chosen_by(reduce(self.join, outcome), facts[0]) for outcome in outcomes]
        if name == "while":
            return self._while(equation, facts)
        if name == "scan":
            return self._scan(equation, facts)
        return self.operation(equation, facts)

    def _settled(self, body: Program, before: Sequence[Fact], carry: list[Fact], after: Sequence[Fact]) -> list[Fact]:
        """A loop's results, once a further turn would tell nothing new of its carry."""
        while True:
            results = self.through(body, [*before, *carry, *after])
            joined = list(map(self.join, carry, results))
            if joined == carry:
                return carry + results[len(carry) :]
            carry = joined

    def _while(self, equation: JaxprEqn, facts: Sequence[Fact]) -> list[Fact]:
        params = equation.params
        tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = self._settled(params["body_jaxpr"], facts[tested:fixed], list(facts[fixed:]), [])
        (condition,) = self.through(params["cond_jaxpr"], [*facts[:tested], *carry])
        return [self.chosen_by(fact, condition) for fact in carry]

    def _scan(self, equation: JaxprEqn, facts: Sequence[Fact]) -> list[Fact]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        fixed, carried = scan_counts(equation)
        rows = [self.unstacked(fact, length) for fact in facts[fixed + carried :]]
        results = self._settled(body, facts[:fixed], list(facts[fixed : fixed + carried]), rows)
        return results[:carried] + [self.stacked(fact, length) for fact in results[carried:]]


def scan_counts(scan: JaxprEqn) -> tuple[int, int]:
    """How many of its first inputs are fixed, and how many of the next are carried.

    Releases of JAX name these counts differently, but in all of them a scanned array loses an axis.
    """
    body = body_of(scan.params["jaxpr"])
    carried = _unchanged(scan.outvars, body.outvars)
    return _unchanged(scan.invars, body.invars) - carried, carried


def _unchanged(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    return sum(len(shape_of(outer)) == len(shape_of(inner)) for outer, inner in zip(outside, inside, strict=True))
