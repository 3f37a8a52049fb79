"""A model called with more groups than it was fitted with, whose new effects are noise."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from .._base.types import Array, Inputs, Params
from .._core.data import Data
from .._core.program import Conditional, Layout, Measure, Program, Response, ravel
from .._objective.algebra import make_problem
from .._objective.problem import Problem


@dataclass
class _Redrawn(Conditional):
    whole: Program
    t: int
    theta: Array
    inputs: Inputs  #: the last shared one marks the new effects

    def _law(self, noise: Array | float) -> Conditional:
        inputs = self.inputs._replace(shared=self.inputs.shared[:-1])
        return self.whole.conditionals(self.theta + noise * self.inputs.shared[-1], inputs)[self.t]

    def sample(self, key: jax.Array) -> jax.Array:
        key, other = jax.random.split(key)
        return self._law(jax.random.normal(other, self.theta.shape)).sample(key)

    def observation(self, y: Array, num_nodes: int) -> Measure:
        return self._law(0).observation(y, num_nodes)

    def features(self, y: Array) -> Array:
        return self._law(0).features(y)


@dataclass(frozen=True, kw_only=True)
class _WithNewGroups(Program):
    whole: Program
    layout: Layout
    responses: tuple[Response, ...]
    bounded: frozenset[str]
    hyper: frozenset[str] = frozenset()

    def conditionals(self, theta: Array, inputs: Inputs) -> list[Conditional]:
        return [_Redrawn(self.whole, t, theta, inputs) for t in range(len(self.responses))]

    def constrain(self, theta: Array, inputs: Inputs) -> Params:
        return self.whole.constrain(theta, inputs._replace(shared=inputs.shared[:-1]))


def extends(before: Program, after: Program) -> bool:
    """Whether the parameters are the same, except that sets of effects may have grown."""
    old, new = (p.layout.unravel(np.zeros(p.layout.size)) for p in (before, after))
    return before.layout.tree == after.layout.tree and all(
        len(a := old[name].shape) == len(b := new[name].shape) and np.all(np.less_equal(a, b))
        if name in before.effects
        else Layout.of({name: old[name]}) == Layout.of({name: new[name]})
        for name in old
    )


def with_new_groups(
    before: Program, params: Params, after: Any, data: Data
) -> tuple[Problem, np.ndarray]:
    """The problem to simulate from, and its theta at the fitted ``params``."""
    whole = replace(after, effects=before.effects).standardised()
    fresh, grown = whole.layout.unravel(np.zeros(whole.layout.size)), dict(params)
    for name in before.effects:
        pads = [(0, b - a) for a, b in zip(params[name].shape, fresh[name].shape, strict=True)]
        grown[name] = np.pad(params[name], pads, mode="edge")
        fresh[name] = np.pad(np.zeros(params[name].shape), pads, constant_values=1)
    marks = np.asarray(ravel(fresh))
    theta = make_problem(whole, data).space.unconstrain(grown, data.guess, check=False)
    return redrawing(whole, data, marks), theta * (1 - marks)


def redrawing(whole: Program, data: Data, marks: np.ndarray) -> Problem:
    """The problem in which the marked innovations of a standardised program are noise."""
    plain: Any = {"density": None, "nodes": False, "normal": False, "score": False, "opaque": False}
    responses = tuple(replace(r, pathwise=True, **plain) for r in whole.responses)
    program = _WithNewGroups(
        whole=whole, layout=whole.layout, responses=responses, bounded=whole.bounded
    )
    inputs = data.inputs._replace(shared=(*data.inputs.shared, marks))
    return make_problem(program, replace(data, inputs=inputs))
