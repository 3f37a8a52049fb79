"""Dense and matrix-free algebra, and the one place that chooses between them."""

from dataclasses import replace

import numpy as np

from .._core.data import Data
from .._core.program import Program
from .._jax.batches import batches_of
from .._numerics.preconditioner import Preconditioner, compress, leverages, whiten
from .._rows.traced import DENSE_LIMIT
from . import likelihood, products
from .linearisation import ByMatrices, ByProducts, prior_root
from .problem import Algebra, Information, Linearisation, Problem
from .space import Space

#: Up to this many, every fit ends with its Hessian. With more it is formed when errors are wanted.
MATRIX_LIMIT = 1024
#: Random blends of many coefficients. Each averages over them all, so a few settle a rate.
_BLENDS = 4
#: Stands for the infinite standard error of an undetermined parameter.
_UNDETERMINED = 1e30


class Dense(Algebra):
    """The information is a matrix ``root`` with p columns, standing for ``root.T @ root``."""

    restart_steps = 40
    refit_steps = 100
    num_seeds = 1  # Newton steps remove the noise afterwards.

    def information(self, problem: Problem, theta: np.ndarray) -> Information:
        root, by_row = np.zeros((0, theta.size)), likelihood.information_factors(problem, theta)
        for _, weights, roots in by_row:
            weighted = np.sqrt(weights)[..., None, None] * roots
            root = compress(np.concatenate([root, weighted.reshape(-1, theta.size)]))
        return Information(root, by_row)

    def linearise(
        self, problem: Problem, thetas: np.ndarray, rows: np.ndarray, *, prior: bool
    ) -> Linearisation:
        return ByMatrices(problem, thetas, rows, prior)

    def leverages(
        self, problem: Problem, theta: np.ndarray, preconditioner: Preconditioner
    ) -> np.ndarray:
        return np.concatenate([
            np.where(
                roots[..., preconditioner.undetermined].any(axis=(2, 3)),
                np.inf,
                leverages(roots[None], preconditioner.basis)[0],
            )
            for _, _, roots in likelihood.information_factors(problem, theta)
        ])  # fmt: skip

    def variance_shares(
        self, problem: Problem, theta: np.ndarray, preconditioner: Preconditioner, rows: np.ndarray
    ) -> np.ndarray:
        covariance, parts = preconditioner.basis @ preconditioner.basis.T, np.zeros(theta.size)
        for index, weights, roots in likelihood.information_factors(problem, theta):
            moves = roots[rows[index] & (weights > 0)].reshape(-1, theta.size) @ covariance
            parts += np.sum(moves**2, axis=0)
        return parts / np.where(preconditioner.lengths > 0, preconditioner.lengths**2, 1)

    def diagonal(self, information: np.ndarray) -> np.ndarray:
        return np.sum(information**2, axis=0)

    def along(self, information: np.ndarray, directions: np.ndarray) -> float:
        return np.sum((information @ directions) ** 2)

    def preconditioner(
        self,
        problem: Problem,
        theta: np.ndarray,
        information: np.ndarray | None,
        *,
        damped: bool,
        prior: bool,
    ) -> Preconditioner:
        space, free = problem.space, ~problem.held
        parts = [np.diag(np.sqrt(space.damping)) if damped else np.zeros((1, theta.size))]
        parts += [] if information is None else [information]
        parts += [prior_root(problem, theta)] if prior else []
        basis, undetermined = whiten((np.concatenate(parts) * free)[None], space.resolution)
        return Preconditioner(basis[0] * free[:, None], undetermined[0] & free)

    def directions(self, problem: Problem, preconditioner: Preconditioner) -> np.ndarray:
        return preconditioner.basis

    def prior_noise(self, problem: Problem, theta: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return noise @ prior_root(problem, theta)


class MatrixFree(Algebra):
    """The information is a vector. Nothing holds more than a few vectors of theta's length."""

    restart_steps = 200
    refit_steps = 500
    num_seeds = 8

    def information(self, problem: Problem, theta: np.ndarray) -> Information:
        rows = np.arange(problem.data.num_rows)
        excess_nll = likelihood.by_row(problem, "excess_nll", theta[None], rows).excess_nll[0]
        weights = likelihood.plausible(excess_nll, problem.data.weights)
        return Information(products.information_diagonal(problem, theta, weights))

    def linearise(
        self, problem: Problem, thetas: np.ndarray, rows: np.ndarray, *, prior: bool
    ) -> Linearisation:
        return ByProducts(problem, thetas, rows, prior)

    def leverages(
        self, problem: Problem, theta: np.ndarray, preconditioner: Preconditioner
    ) -> np.ndarray:
        lengths = np.where(preconditioner.undetermined, _UNDETERMINED, preconditioner.basis)
        blocks = products.by_block(problem, theta)
        found = products.leverages(blocks, lengths, problem.data.active.shape)
        return np.where(found < _UNDETERMINED, found, np.inf)

    def variance_shares(
        self, problem: Problem, theta: np.ndarray, preconditioner: Preconditioner, rows: np.ndarray
    ) -> np.ndarray:
        own = products.information_diagonal(problem, theta, problem.data.weights * rows)
        return own * preconditioner.basis**2

    def diagonal(self, information: np.ndarray) -> np.ndarray:
        return information

    def along(self, information: np.ndarray, directions: np.ndarray) -> float:
        return np.sum(information @ directions**2)

    def preconditioner(
        self,
        problem: Problem,
        theta: np.ndarray,
        information: np.ndarray | None,
        *,
        damped: bool,
        prior: bool,
    ) -> Preconditioner:
        space, free = problem.space, ~problem.held
        total = np.zeros(theta.size) if information is None else information
        if prior:
            total = total + np.abs(space.hessian_diagonal(theta))
        total = np.nan_to_num(total + space.damping if damped else total) * free
        return Preconditioner(np.where(total > 0, total, np.inf) ** -0.5, (total == 0) & free)

    def directions(self, problem: Problem, preconditioner: Preconditioner) -> np.ndarray:
        bounded = problem.space.bounded
        use = bounded if bounded.all() else ~bounded
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (problem.size, _BLENDS))
        return signs * (preconditioner.basis * use)[:, None] / np.sqrt(use.sum())

    def prior_noise(self, problem: Problem, theta: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return noise * np.sqrt(np.abs(problem.space.hessian_diagonal(theta)))


def with_matrices(problem: Problem) -> Problem:
    """For a stage that forms a p × p matrix in any case."""
    return problem if isinstance(problem.algebra, Dense) else replace(problem, algebra=Dense())


def algebra_for(program: Program) -> Algebra:
    return Dense() if program.layout.size <= DENSE_LIMIT else MatrixFree()


def make_problem(program: Program, data: Data, batch_size: int | None = None) -> Problem:
    """Hyperparameters start out held: with every effect at 0, their scale would collapse."""
    dense = program.layout.size <= DENSE_LIMIT
    batches = batches_of(
        data.inputs, data.num_rows, sliceable=data.sliceable, batch_size=batch_size
    )
    few = batches.covering(data.inputs, np.zeros(1, int))[0]
    return Problem(
        program=program,
        data=data,
        batches=batches,
        space=Space(program, few, num_products=dense * program.layout.size, aliases=data.aliases),
        algebra=algebra_for(program),
        held=program.among(program.hyper),
    )
