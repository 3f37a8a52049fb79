"""The working likelihood with the effects integrated out, under a Normal law fitted to them.

This is the Gaussian variational approximation of Ormerod and Wand (2012). It is exact for a Normal
response, and less biased than Laplace's for small groups of counts or labels.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._numerics import lbfgs
from .._numerics.blocks import Root
from .._numerics.preconditioner import Preconditioner, absolute_root, unit_vectors, whiten
from .._objective.context import RunContext
from .._objective.likelihood import deviance
from .._objective.space import DAMPING
from .hierarchy import Hierarchy
from .information import Information, information

#: Directions of the cubature for crossed effects: for a rough mean, and for the gradient on up to
#: this many rows. With more rows its noise is small anyway.
FEW_DIRECTIONS, MANY_DIRECTIONS, _FEW_ROWS = 3, 31, 20_000
#: Newton steps for the effects. After one of more standard errors than this, in all of them
#: together, their information is measured again.
_MOST_STEPS, _STALE = 40, 0.3
#: For a group of all successes a wide law finds much information and a narrow one little, so they
#: would alternate. So from this step on, the measure at step k joins the earlier ones with a share
#: of 2 / (k + 2). Any fixed share leaves a cycle once the groups' scale is large enough.
_UNDAMPED_STEPS = 2
#: No innovation moves further in a first step, since a count's score overshoots exponentially.
_FIRST_REACH = 2.0
#: A difference of sums resolves columns only this well.
RESOLUTION = 1e-6
#: The restricted likelihood's slope is a second difference over this many standard errors. Beyond
#: this many coefficients, as many random blends of them stand for all.
_NUDGE, _MOST_COLUMNS = 0.05, 16
#: The most L-BFGS steps under one preconditioner.
_RESTART_STEPS = 12


class Degenerate(ValueError):
    """The effects' information is singular or infinite, so they cannot be integrated out."""


class Weights(NamedTuple):
    rows: np.ndarray  #: (n, T), with the data's own weights in them
    precisions: np.ndarray  #: (q,) of the innovations: 1, or less in an outlying group


class Reach:
    """A limit on the steps of each cluster of effects. It doubles until they turn back.

    Then it halves, and stays so for the two steps that cover the one before, as in bisection.
    Doubling at once would lead round a cycle, where the likelihood flattens on both sides.
    """

    def __init__(self, clusters: np.ndarray) -> None:
        self.clusters, self.last = clusters, np.zeros(len(clusters))
        self.limits = np.full(clusters.max() + 1, _FIRST_REACH)
        self.turned = np.zeros(len(self.limits), bool)

    def _longest(self, step: np.ndarray) -> np.ndarray:
        longest = np.zeros(len(self.limits))
        np.maximum.at(longest, self.clusters, np.abs(step))
        return longest

    def limited(self, step: np.ndarray) -> np.ndarray:
        before, turned = self._longest(self.last), np.bincount(self.clusters, step * self.last) < 0
        grown = np.where(self.turned, self.limits, np.maximum(self.limits, 2 * before))
        self.limits, self.turned = np.where(turned, before / 2, grown), turned
        shares = self.limits / np.maximum(self._longest(step), self.limits + np.finfo(float).tiny)
        self.last = step * shares[self.clusters]
        return self.last


class Slopes(NamedTuple):
    """How the effects' best innovations follow a change in the fixed parameters."""

    linear: np.ndarray  #: (q, f)
    #: (q, f), on the log scale. A well measured effect stays put as its scale grows, so its
    #: innovation shrinks in proportion, which no straight line follows far.
    shrinking: np.ndarray

    def moved(self, z: np.ndarray, change: np.ndarray, noise: np.ndarray | float = 0) -> np.ndarray:
        power = self.shrinking @ change
        return np.exp(-power) * (z * (1 + power) + self.linear @ change + noise)


def points_about(
    theta: np.ndarray, effects: np.ndarray, root: Root, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Thetas (S, p) and their weights, for a mean over the effects' law. The first is ``theta``."""
    shifts, shares = root.cubature(most)
    thetas = np.tile(theta, (len(shares), 1))
    thetas[:, effects] += shifts
    return thetas, shares


class State(NamedTuple):
    """The effects' law at some values of the fixed parameters."""

    theta: np.ndarray  #: holds the innovations' means
    root: Root
    information: Information
    value: float
    gradient: np.ndarray  #: (f,), with the effects following


@dataclass(frozen=True, eq=False)
class Marginal:
    hierarchy: Hierarchy
    weights: Weights
    #: Whether `at` and `maximise` integrate the coefficients out too, as REML does.
    restricted: bool = True

    @cached_property
    def _prior(self) -> sparse.csr_array:
        return sparse.diags_array(self.weights.precisions, format="csr")

    def points(self, theta: np.ndarray, root: Root, most: int) -> tuple[np.ndarray, np.ndarray]:
        return points_about(theta, self.hierarchy.effects, root, most)

    def measure(
        self,
        thetas: np.ndarray,
        shares: np.ndarray,
        earlier: Information | None = None,
        new: float = 1,
    ) -> tuple[Information, Root]:
        """If an ``earlier`` measure is given, this one has the share ``new`` beside it."""
        found = information(self.hierarchy, thetas, shares, self.weights.rows)
        if earlier is not None:
            found = found._replace(
                effects=new * found.effects + (1 - new) * earlier.effects,
                between=new * found.between + (1 - new) * earlier.between,
                fixed=new * found.fixed + (1 - new) * earlier.fixed,
            )
        precision = found.effects + self._prior
        if (root := self.hierarchy.elimination.root(precision)) is None:
            raise Degenerate("The information about the group effects is singular or infinite.")
        return found, root

    def energy(self, thetas: np.ndarray, shares: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the mean log-density of the rows and the effects, about the first point."""
        effects, precisions = self.hierarchy.effects, self.weights.precisions
        value, gradient = deviance(self.hierarchy.problem, thetas, shares, self.weights.rows)
        penalty, pull = self.hierarchy.problem.space.penalty(thetas[0])
        gradient = gradient + pull
        gradient[effects] += precisions * thetas[0, effects]
        return value + penalty + shares @ thetas[:, effects] ** 2 @ precisions / 2, gradient

    def settle(
        self, theta: np.ndarray, root: Root, tolerance: float, *, mode: bool = False
    ) -> State:
        """The effects' law, or else their mode, from a guess. A failure has an infinite value."""
        hierarchy, theta, moved = self.hierarchy, theta.copy(), np.inf
        most = MANY_DIRECTIONS if hierarchy.problem.data.num_rows < _FEW_ROWS else FEW_DIRECTIONS
        reach = Reach(hierarchy.elimination.clusters)

        def points(most: int) -> tuple[np.ndarray, np.ndarray]:
            return (theta[None], np.ones(1)) if mode else self.points(theta, root, most)

        found: Any = None
        for count in range(_MOST_STEPS):
            if moved > _STALE:
                earlier = found if count >= _UNDAMPED_STEPS and not mode else None
                found, root = self.measure(*points(FEW_DIRECTIONS), earlier, 2 / (count + 2))
                moved = 0
            value, gradient = self.energy(*points(most))
            step = -root.solve(gradient[hierarchy.effects])
            size = np.sqrt(abs(step @ gradient[hierarchy.effects]))
            if not np.isfinite(size):
                break
            theta[hierarchy.effects] += reach.limited(step)
            moved += size
            if size < tolerance:
                break
        if not size < _STALE:  # The value below allows for the last step only if that is short.
            return State(theta, root, found, np.inf, gradient[hierarchy.fixed])
        profiled = gradient[hierarchy.fixed] + step @ found.between
        return State(theta, root, found, value - size**2 / 2 - root.log_determinant, profiled)

    def slopes(self, state: State) -> Slopes:
        hierarchy, found = self.hierarchy, state.information
        z, kinds = state.theta[hierarchy.effects], np.zeros(len(hierarchy.effects), int)
        for k, part in enumerate(parts_of(hierarchy)):
            kinds[part] = k
        rescalings = z[:, None] * (kinds[:, None] == np.arange(kinds.max() + 1))
        gram = rescalings.T @ (found.effects @ rescalings)
        rates = np.linalg.lstsq(gram, rescalings.T @ found.between, RESOLUTION)[0]
        rates[:, : len(hierarchy.direct)] = 0
        measured = 1 - self.weights.precisions * state.root.upper.power(2).sum(axis=1)
        return Slopes(
            -state.root.solve(found.between), measured[:, None] * rates.clip(-1, 1)[kinds]
        )

    def prior_hessian(self, theta: np.ndarray) -> np.ndarray:
        space, fixed = self.hierarchy.problem.space, self.hierarchy.fixed
        return space.hessian_times(theta, unit_vectors(fixed, theta.size))[:, fixed]

    def curvature(self, state: State) -> np.ndarray:
        """(f, f), with the effects following. It overstates what is known of any scale."""
        explained = state.root.pull(state.information.between)
        prior = absolute_root(self.prior_hessian(state.theta))
        return state.information.fixed - explained.T @ explained + prior.T @ prior

    def coefficient_steps(self, state: State) -> tuple[np.ndarray, float]:
        """Changes of theta (c, p), with the effects following, that are a root of the coefficients'
        covariance; and half the log-determinant of their information.
        """
        hierarchy, count = self.hierarchy, self.hierarchy.num_coefficients
        curvature = self.curvature(state)[:count, :count]
        units = np.sqrt(
            np.abs(np.diag(state.information.fixed)[:count]) + np.abs(np.diag(curvature))
        )
        units = np.where(units > 0, units, 1)
        values, vectors = np.linalg.eigh(np.nan_to_num(curvature / units / units[:, None]))
        known = values > RESOLUTION**2
        columns = vectors[:, known] / np.sqrt(values[known]) / units[:, None]
        steps = np.zeros((columns.shape[1], len(state.theta)))
        steps[:, hierarchy.fixed[:count]] = columns.T
        steps[:, hierarchy.effects] = -state.root.solve(
            state.information.between[:, :count] @ columns
        ).T
        return steps, np.log(values[known]).sum() / 2 + np.log(units).sum()

    def with_restriction(self, state: State) -> State:
        """With ½ log |C| added, for the coefficients' information C.

        Its slope in a scale is half that of the rows' curvature, summed along a root of C⁻¹.
        """
        hierarchy = self.hierarchy
        if not (self.restricted and hierarchy.num_coefficients and np.isfinite(state.value)):
            return state
        steps, value = self.coefficient_steps(state)
        if len(steps) > _MOST_COLUMNS:
            signs = np.random.default_rng(0).choice([-1, 1], (_MOST_COLUMNS, len(steps)))
            steps = signs @ steps / np.sqrt(_MOST_COLUMNS)
        thetas = state.theta + _NUDGE * np.concatenate(
            [np.zeros((1, steps.shape[1])), steps, -steps]
        )
        shares = np.append(-len(steps), np.full(2 * len(steps), 0.5)) / _NUDGE**2
        slopes = deviance(hierarchy.problem, thetas, shares, self.weights.rows)[1]
        following = state.root.solve(slopes[hierarchy.effects]) @ state.information.between
        gradient = np.nan_to_num(slopes[hierarchy.fixed] - following)
        gradient[: hierarchy.num_coefficients] = 0
        return state._replace(value=state.value + value, gradient=state.gradient + gradient)

    def at(self, state: State, slopes: Slopes, values: np.ndarray, tolerance: float) -> State:
        """The state at other values of the fixed parameters."""
        hierarchy, theta = self.hierarchy, state.theta.copy()
        change = values - theta[hierarchy.fixed]
        theta[hierarchy.fixed] = values
        theta[hierarchy.effects] = slopes.moved(theta[hierarchy.effects], change)
        try:
            return self.with_restriction(self.settle(theta, state.root, tolerance))
        except Degenerate:  # A trial step overflowed.
            return state._replace(theta=theta, value=np.inf)


def parts_of(hierarchy: Hierarchy) -> list[np.ndarray]:
    """The positions of each kind of effect, such as all intercepts: those that share a scale."""
    return [part for s in hierarchy.sets for part in (s.groups.T if s.groups.size else [s.entries])]


class Maximum(NamedTuple):
    state: State
    remaining: float  #: the distance to the maximum, in standard errors
    steps: int


def maximise(
    marginal: Marginal,
    state: State,
    free: np.ndarray,
    tolerance: float,
    max_steps: int,
    context: RunContext,
) -> Maximum:
    """Over the ``free`` ones of the fixed parameters."""
    hierarchy, steps = marginal.hierarchy, 0
    fixed, problem = hierarchy.fixed, hierarchy.problem
    damping = problem.space.damping[fixed]
    damping[len(hierarchy.direct) :] = DAMPING
    states = [marginal.with_restriction(marginal.settle(state.theta, state.root, tolerance))]

    def function(values: np.ndarray) -> tuple[float, np.ndarray]:
        if not np.array_equal(values, states[-1].theta[fixed]):
            states[1:] = [marginal.at(states[0], marginal.slopes(states[0]), values, tolerance)]
        return states[-1].value, states[-1].gradient

    def on_step(values: np.ndarray) -> None:
        states[:] = [states[-1 if np.array_equal(values[0], states[-1].theta[fixed]) else 0]]
        context.bar.update()

    # Where the information is not the curvature, as for a Student t, the gradient is not quite
    # that of the value. So once the value has led near the maximum, the gradient alone decides.
    far = True
    while np.isfinite(states[0].value):
        root = absolute_root(marginal.curvature(states[0]) + np.diag(damping)) * free
        basis, undetermined = whiten(root[None], RESOLUTION)
        found = lbfgs.minimise(
            lbfgs.single(function),
            states[0].theta[fixed][None],
            Preconditioner(basis[0] * free[:, None], undetermined[0]),
            radius=min(problem.radius, 2 * np.sqrt(len(hierarchy.effects))),
            tolerance=tolerance,
            max_steps=min(_RESTART_STEPS, max_steps - steps),
            trust_values=far,
            on_step=on_step,
        )
        steps += found.steps
        stuck = found.moved[0] < tolerance and not far
        if found.remaining[0] <= tolerance or stuck or steps >= max_steps:
            return Maximum(states[0], found.remaining[0], steps)
        far = found.moved[0] > 1
    return Maximum(states[0], np.inf, steps)
