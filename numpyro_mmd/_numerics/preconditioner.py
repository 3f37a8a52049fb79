"""Coordinates in which one unit is about one standard error, whatever the model's units."""

from typing import Any, NamedTuple

import numpy as np

#: Added to a Gram matrix of unit columns, so that its factor exists even if it is singular.
_JITTER = 1e-12
#: A pivot below this has lost half of its digits to forming the Gram matrix.
_POOR_PIVOT = 1e-4
#: A parameter is undetermined if its squared loadings on the null space sum to more than this.
_NULL_LOADING = 1e-8


def unit_vectors(entries: np.ndarray, size: int) -> np.ndarray:
    """These rows of the identity matrix, without forming it."""
    return 1.0 * (entries[:, None] == np.arange(size))


class Preconditioner(NamedTuple):
    """A step ``u`` in these coordinates changes theta by ``basis @ u``.

    The basis is a matrix, a stack of matrices or, for many parameters, the diagonal of one.
    Directions that carry no information have a column of zeros.
    """

    basis: np.ndarray
    undetermined: np.ndarray  #: the parameters that take part in such a direction

    @property
    def lengths(self) -> np.ndarray:
        """About one standard error of each parameter."""
        return self.basis if self.basis.ndim == 1 else np.linalg.norm(self.basis, axis=1)

    def push(self, u: np.ndarray) -> np.ndarray:
        return u * self.basis if self.basis.ndim == 1 else (self.basis @ u[..., None])[..., 0]

    def pull(self, gradient: np.ndarray) -> np.ndarray:
        if self.basis.ndim == 1:
            return gradient * self.basis
        return (gradient[..., None, :] @ self.basis)[..., 0, :]

    def push_traced(self, u: Any) -> Any:
        """`push` for any array library, on a single preconditioner."""
        return u * self.basis if self.basis.ndim == 1 else u @ self.basis.T

    def compact(self) -> "Preconditioner":
        """Without the empty columns of a matrix."""
        return self if self.basis.ndim == 1 else self._replace(basis=self.matrix())

    def matrix(self) -> np.ndarray:
        """The basis as a matrix, without its empty columns."""
        basis = np.diag(self.basis) if self.basis.ndim == 1 else self.basis
        return basis[:, basis.any(axis=0)]


def _scaled_factor(roots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Column norms, a triangular factor for unit columns, and where the conditioning is poor."""
    gram = roots.swapaxes(-1, -2) @ roots
    norms = np.sqrt(np.einsum("bii->bi", gram))
    norms = np.where(norms**2 > np.finfo(float).tiny, norms, 1)  # A subnormal has few digits.
    identity = np.eye(roots.shape[-1])
    scaled = gram / norms[:, None] / norms[:, :, None]
    factor = np.linalg.cholesky(scaled + _JITTER * identity, upper=True)
    # Forming the Gram matrix squares the condition number. Where that matters, QR avoids it.
    poor = np.einsum("bii->bi", factor).min(axis=1) < _POOR_PIVOT
    if poor.any():
        padded = np.pad(roots[poor] / norms[poor, None], [(0, 0), (0, len(identity)), (0, 0)])
        factor[poor] = np.linalg.qr(padded, mode="r")
    return norms, factor, poor


def compress(roots: np.ndarray) -> np.ndarray:
    """A square matrix with the same ``roots.T @ roots``."""
    norms, factor, _ = _scaled_factor(roots[None])
    return factor[0] * norms[0]


def whiten(roots: np.ndarray, resolution: float) -> Preconditioner:
    """The preconditioners for a stack of information matrices, each given as ``roots.T @ roots``.

    Columns that are collinear to within ``resolution`` count as exactly so.
    """
    norms, factor, poor = _scaled_factor(roots)
    basis, undetermined = np.empty_like(factor), np.zeros(norms.shape, bool)
    basis[~poor] = np.linalg.inv(factor[~poor])
    if poor.any():
        _, values, vectors = np.linalg.svd(factor[poor])
        null = (values < resolution)[:, None]
        vectors = vectors.swapaxes(1, 2)
        basis[poor] = np.where(null, 0, vectors / np.maximum(values, resolution)[:, None])
        undetermined[poor] = np.sum(null * vectors**2, axis=2) > _NULL_LOADING
    return Preconditioner(basis / norms[:, :, None], undetermined)


def absolute_root(matrix: np.ndarray) -> np.ndarray:
    """R with R.T @ R = V |Λ| V.T, from the eigenvalues of the matrix scaled to a unit diagonal."""
    matrix = np.where(np.isfinite(matrix), matrix, 0)
    norms = np.sqrt(np.abs(np.diag(matrix)))
    if np.count_nonzero(matrix) == np.count_nonzero(norms):
        return np.diag(norms)
    norms = np.where(norms > 0, norms, 1)
    values, vectors = np.linalg.eigh(matrix / norms / norms[:, None])
    return np.sqrt(np.abs(values))[:, None] * vectors.T * norms


def leverages(roots: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """(B, R, T): tr(I⁻¹ Iᵢ) for each row's information Iᵢ, the hat value of a linear model."""
    flat = roots.reshape(len(roots), -1, roots.shape[-1]) @ basis
    flat = flat.reshape(*roots.shape[:-2], -1)
    return np.einsum("...i,...i", flat, flat)
