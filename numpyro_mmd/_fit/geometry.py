"""The two geometries, and the one place that chooses between them."""

import numpy as np

from .._compute.batches import batches_of
from .._core.data import Data
from .._core.program import Program
from .._numerics.metric import Metric, absolute_root, compress, whiten
from . import likelihood
from .problem import Geometry, Information, Problem
from .space import Space

#: With more parameters than this, a p × p matrix costs more than the steps that it saves.
DENSE_LIMIT = 128
#: Random blends of many coefficients. Each averages over them all, so a few settle a rate.
_BLENDS = 4


def prior_root(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """A root of the prior's information about the entries that may move."""
    return absolute_root(problem.space.hessian(theta) * np.outer(~problem.held, ~problem.held))


class Dense(Geometry):
    """The information is a matrix ``root`` with p columns, standing for ``root.T @ root``."""

    forms_matrices = True
    restart_steps = 40
    refit_steps = 100
    num_seeds = 1  # Newton steps remove the noise afterwards.

    def information(self, problem: Problem, theta: np.ndarray) -> Information:
        root, by_row = np.zeros((0, theta.size)), likelihood.roots(problem, theta)
        for _, weights, roots in by_row:
            weighted = np.sqrt(weights)[..., None, None] * roots
            root = compress(np.concatenate([root, weighted.reshape(-1, theta.size)]))
        return Information(root, by_row)

    def diagonal(self, information: np.ndarray) -> np.ndarray:
        return np.sum(information**2, axis=0)

    def along(self, information: np.ndarray, directions: np.ndarray) -> float:
        return np.sum((information @ directions) ** 2)

    def metric(
        self,
        problem: Problem,
        theta: np.ndarray,
        information: np.ndarray | None,
        *,
        damped: bool,
        prior: bool,
    ) -> Metric:
        space, free = problem.space, ~problem.held
        parts = [np.diag(np.sqrt(space.damping)) if damped else np.zeros((1, theta.size))]
        parts += [] if information is None else [information]
        parts += [prior_root(problem, theta)] if prior else []
        basis, undetermined = whiten((np.concatenate(parts) * free)[None], space.resolution)
        return Metric(basis[0] * free[:, None], undetermined[0] & free)

    def directions(self, problem: Problem, metric: Metric) -> np.ndarray:
        return metric.basis

    def prior_noise(self, problem: Problem, theta: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return noise @ prior_root(problem, theta)


class Diagonal(Geometry):
    """The information is a vector. Nothing holds more than a few vectors of theta's length."""

    forms_matrices = False
    restart_steps = 200
    refit_steps = 500
    num_seeds = 8

    def information(self, problem: Problem, theta: np.ndarray) -> Information:
        weights = likelihood.plausible(likelihood.excess_nll(problem, theta), problem.data.weights)
        return Information(likelihood.information_diagonal(problem, theta, weights))

    def diagonal(self, information: np.ndarray) -> np.ndarray:
        return information

    def along(self, information: np.ndarray, directions: np.ndarray) -> float:
        return np.sum(information @ directions**2)

    def metric(
        self,
        problem: Problem,
        theta: np.ndarray,
        information: np.ndarray | None,
        *,
        damped: bool,
        prior: bool,
    ) -> Metric:
        space, free = problem.space, ~problem.held
        total = np.zeros(theta.size) if information is None else information
        if prior:
            total = total + np.abs(space.hessian_diagonal(theta))
        total = np.nan_to_num(total + space.damping if damped else total) * free
        return Metric(np.where(total > 0, total, np.inf) ** -0.5, (total == 0) & free)

    def directions(self, problem: Problem, metric: Metric) -> np.ndarray:
        bounded = problem.space.bounded
        use = bounded if bounded.all() else ~bounded
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (problem.size, _BLENDS))
        return signs * (metric.basis * use)[:, None] / np.sqrt(use.sum())

    def prior_noise(self, problem: Problem, theta: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return noise * np.sqrt(np.abs(problem.space.hessian_diagonal(theta)))


def make_problem(program: Program, data: Data, batch_size: int | None = None) -> Problem:
    """Hyperparameters start out held: with every effect at 0, their scale would collapse."""
    geometry = Dense() if program.layout.size <= DENSE_LIMIT else Diagonal()
    batches = batches_of(
        data.inputs, data.num_rows, sliceable=data.sliceable, batch_size=batch_size
    )
    few = batches.covering(data.inputs, np.zeros(1, int))[0]
    return Problem(
        program=program,
        data=data,
        batches=batches,
        space=Space(program, few, keeps_hessian=geometry.forms_matrices),
        geometry=geometry,
        held=program.among(program.hyper),
    )
