"""A multilevel model at one value of its effects: the flat problem that the stages work on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._base.types import Array, Inputs, Params
from .._core.predictors import Eta, Predictor, Reparameterised
from .._core.program import Conditional, Family, Layout, Program, Response
from .._jax.batches import Batches
from .._objective.algebra import algebra_for
from .._objective.problem import Problem
from .._objective.space import Space
from .._rows.traced import predictor_of
from .hierarchy import Hierarchy


class Given(NamedTuple):
    """The last shared inputs. A change Δ of the flat theta moves the innovations by slopes @ Δ."""

    point: Array  #: a theta of the whole program, at which the rows are seen
    means: Array  #: (q,) of the innovations, at which their prior is taken
    precisions: Array  #: (q,)
    slopes: Array  #: (q, d)


def _split(inputs: Inputs) -> tuple[Given, Inputs]:
    count = len(Given._fields)
    return Given(*inputs.shared[-count:]), inputs._replace(shared=inputs.shared[:-count])


@dataclass(frozen=True, kw_only=True)
class _Conditioned(Program):
    """Its theta holds the parameters that the rows feel directly."""

    whole: Program
    layout: Layout
    responses: tuple[Response, ...]
    families: tuple[Family, ...]
    bounded: frozenset[str]
    log_scales: frozenset[str]
    is_explicit: bool
    has_prior: bool = True
    hyper: frozenset[str] = frozenset()

    @property
    def factorises(self) -> bool:
        return self.whole.factorises

    @cached_property
    def places(self) -> tuple[np.ndarray, ...]:
        """In the whole theta: of this one's entries, and of the innovations."""
        names = self.layout.names, self.whole.effects
        return tuple(np.flatnonzero(self.whole.among(each)) for each in names)

    def transform(self, given: Given, thetas: np.ndarray) -> tuple[np.ndarray, Callable, Callable]:
        """The `Transform` to the whole program's thetas."""
        (own, effects), slopes = self.places, given.slopes

        def forward(directions: np.ndarray) -> np.ndarray:
            moved = np.zeros((*directions.shape[:-1], len(given.point)))
            moved[..., own], moved[..., effects] = directions, directions @ slopes.T
            return moved

        found: Any = given.point + forward(thetas - given.point[own])
        found[..., own] = thetas
        return found, forward, lambda g: g[..., own] + g[..., effects] @ slopes

    def _whole(self, theta: Array, inputs: Inputs) -> tuple[Array, Inputs]:
        """The same map in compiled code."""
        (given, rest), (own, effects) = _split(inputs), self.places
        moves = given.slopes @ (theta - given.point[own])
        return jnp.asarray(given.point).at[own].set(theta).at[effects].add(moves), rest

    def conditionals(self, theta: Array, inputs: Inputs) -> list[Conditional]:
        return self.whole.conditionals(*self._whole(theta, inputs))

    def predictors(self, theta: Array, inputs: Inputs) -> list[Eta]:
        return self.whole.predictors(*self._whole(theta, inputs))

    def own_predictor(self, inputs: Inputs, batches: Batches) -> Predictor:
        given, rest = _split(inputs)
        parent = predictor_of(self.whole, rest, batches)
        return Reparameterised(parent, partial(self.transform, given))

    def constrain(self, theta: Array, inputs: Inputs) -> Params:
        values = self.whole.constrain(*self._whole(theta, inputs))
        return {name: values[name] for name in self.layout.names}


@dataclass(frozen=True, eq=False)
class _ConditionedSpace(Space):
    """Its prior is the whole model's, and that of the innovations as they follow theta."""

    program: _Conditioned
    whole: Space

    @cached_property
    def _given(self) -> Given:
        return _split(self.inputs)[0]

    @cached_property
    def as_given(self) -> Space:
        return replace(self, whole=self.whole.as_given)

    @cached_property
    def layout(self) -> Layout:
        values = self.whole.layout.unravel(np.zeros(self.whole.layout.size))
        return Layout.of({name: values[name] for name in self.program.layout.names})

    def constrained(self, theta: np.ndarray) -> np.ndarray:
        own = np.isin(self.whole.layout.sites(), self.program.layout.names)
        return self.whole.constrained(self.program.transform(self._given, theta)[0])[own]

    def penalty(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        point, means, precisions, slopes = self._given
        at, _, backward = self.program.transform(self._given, theta)
        z = means + (at - point)[self.program.places[1]]
        value, gradient = self.whole.penalty(at)
        return value + precisions @ z**2 / 2, backward(gradient) + precisions * z @ slopes

    @cached_property
    def _hessians(self) -> Callable[[bytes], np.ndarray]:
        *_, precisions, slopes = given = self._given
        program, whole, own = self.program, self.whole, slopes.T * precisions @ slopes

        def hessian(theta: bytes) -> np.ndarray:
            at, forward, backward = program.transform(given, np.frombuffer(theta))
            return own + backward(whole.hessian_times(at, forward(np.eye(len(own)))))

        return lru_cache(1)(hessian)

    def hessian(self, theta: np.ndarray) -> np.ndarray:
        return self._hessians(theta.tobytes())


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
        layout=Layout.of({name: values[name] for name in names}),
        responses=whole.responses,
        families=whole.families,
        bounded=whole.bounded & names,
        log_scales=whole.log_scales,
        is_explicit=whole.is_explicit,
    )
    inputs = data.inputs._replace(shared=shared_inputs(hierarchy, given))
    few = problem.space.inputs._replace(shared=inputs.shared)
    return replace(
        problem,
        program=program,
        data=replace(data, inputs=inputs, guess=data.guess[places]),
        space=_ConditionedSpace(
            program, few, problem.space, num_products=len(places), aliases=data.aliases
        ),
        algebra=algebra_for(program),
        held=np.zeros(len(places), bool),
    ).linearised()


def held_at(hierarchy: Hierarchy, theta: np.ndarray) -> Problem:
    """With the effects as they are in ``theta``, whatever the other parameters do."""
    zeros = np.zeros(len(hierarchy.effects))
    still = np.zeros((len(zeros), len(hierarchy.direct)))
    return conditioned(hierarchy, Given(theta.copy(), zeros, zeros, still))
