"""A multilevel model at one value of its effects: the flat problem that the stages work on."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.program import Conditional, Layout, Program, Response, ravel
from ..._core.types import Array, Inputs, Params
from ..algebra import make_problem
from ..problem import Problem
from .hierarchy import Hierarchy


class Given(NamedTuple):
    """The last shared inputs. A change Δ of the flat theta moves the innovations by slopes @ Δ."""

    point: Array  #: a theta of the whole program, at which the rows are seen
    means: Array  #: (q,) of the innovations, at which their prior is taken
    precisions: Array  #: (q,)
    slopes: Array  #: (q, d)


@dataclass(frozen=True, kw_only=True)
class _Conditioned(Program):
    """Its theta holds the parameters that the rows feel directly."""

    whole: Program
    effect_sites: tuple[str, ...]
    layout: Layout
    responses: tuple[Response, ...]
    bounded: frozenset[str]
    has_prior: bool = True
    hyper: frozenset[str] = frozenset()

    @property
    def factorises(self) -> bool:
        return self.whole.factorises

    def _parts(self, theta: Array, inputs: Inputs) -> tuple[Given, Inputs, Params, Array]:
        given, whole = Given(*inputs.shared[-len(Given._fields) :]), self.whole
        values = whole.layout.unravel(jnp.asarray(given.point))
        change = theta - ravel({name: values[name] for name in self.layout.names})
        own = inputs._replace(shared=inputs.shared[: -len(Given._fields)])
        return given, own, values | self.layout.unravel(theta), given.slopes @ change

    def _whole(self, theta: Array, inputs: Inputs) -> tuple[jax.Array, Inputs]:
        _, own, values, moves = self._parts(theta, inputs)
        effects = Layout.of({site: values[site] for site in self.effect_sites})
        moved = {site: values[site] + move for site, move in effects.unravel(moves).items()}
        return ravel(values | moved), own

    def conditionals(self, theta: Array, inputs: Inputs) -> list[Conditional]:
        return self.whole.conditionals(*self._whole(theta, inputs))

    def constrain(self, theta: Array, inputs: Inputs) -> Params:
        values = self.whole.constrain(*self._whole(theta, inputs))
        return {name: values[name] for name in self.layout.names}

    def log_prior(self, theta: Array, inputs: Inputs) -> jax.Array:
        given, _, _, moves = self._parts(theta, inputs)
        innovations = given.precisions @ (given.means + moves) ** 2 / 2
        return self.whole.log_prior(*self._whole(theta, inputs)) - innovations


def places_of(hierarchy: Hierarchy) -> np.ndarray:
    """The positions of the flat problem's parameters in the whole theta."""
    return np.sort(hierarchy.direct)


def shared_inputs(hierarchy: Hierarchy, given: Given) -> tuple:
    return (*hierarchy.problem.data.inputs.shared, *given)


def conditioned(hierarchy: Hierarchy, given: Given) -> Problem:
    problem, places = hierarchy.problem, places_of(hierarchy)
    whole, data = problem.program, problem.data
    names = set(whole.layout.sites()[places])
    values = whole.layout.unravel(given.point)
    program = _Conditioned(
        whole=whole,
        effect_sites=hierarchy.plain.program.effects,
        layout=Layout.of({name: values[name] for name in names}),
        responses=whole.responses,
        bounded=whole.bounded & names,
    )
    inputs = data.inputs._replace(shared=shared_inputs(hierarchy, given))
    flat = make_problem(program, replace(data, inputs=inputs, guess=data.guess[places]))
    return replace(flat, batches=problem.batches)


def held_at(hierarchy: Hierarchy, theta: np.ndarray) -> Problem:
    """With the effects as they are in ``theta``, whatever the other parameters do."""
    zeros = np.zeros(len(hierarchy.effects))
    still = np.zeros((len(zeros), len(hierarchy.direct)))
    return conditioned(hierarchy, Given(theta.copy(), zeros, zeros, still))
