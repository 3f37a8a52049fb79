"""A group term's effects as u = L z, for standard Normal innovations z and a root L.

L is the standard deviations times the Cholesky factor of the correlations. Those are NumPyro's
own parameters for a correlation matrix: the artanh of the partial correlations r, by row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from ..._base.types import Params
from ..._jax.backends import namespace


@dataclass(frozen=True)
class GroupTerm:
    site: str
    size: int  #: K, the effects of one group
    correlated: bool

    @property
    def sd(self) -> str:
        return f"sd({self.site})"

    @property
    def corr(self) -> str:
        return f"corr({self.site})"

    @cached_property
    def _below(self) -> tuple[np.ndarray, ...]:
        return np.tril_indices(self.size * self.correlated, -1)

    def first_scales(self) -> dict[str, np.ndarray]:
        pairs = {self.corr: np.zeros(len(self._below[0]))} if self.correlated else {}
        return {self.sd: np.zeros(self.size)} | pairs

    def _cholesky(self, free: Any) -> tuple[Any, Any]:
        """Cᵢⱼ = rᵢⱼ Sᵢⱼ with rᵢᵢ = 1, and Sᵢⱼ = Π √(1 - rᵢₖ²) over k < j. Returns C and S."""
        xp, (i, j), k = namespace(free), self._below, self.size
        x = (free @ np.eye(k * k)[i * k + j]).reshape(*free.shape[:-1], k, k)
        log_cosh = xp.logaddexp(x, -x) - np.log(2)
        left = xp.exp(log_cosh - xp.cumsum(log_cosh, axis=-1))
        return (xp.tanh(x) + np.eye(self.size)) * left, left

    def correlations(self, free: Any) -> Any:
        factor = self._cholesky(free)[0]
        return factor @ factor.swapaxes(-1, -2)

    def unconstrained(self, correlations: Any) -> Any:
        """The inverse of `correlations`. NaN unless they are positive definite."""
        xp = namespace(correlations)
        if xp is np and not np.linalg.eigvalsh(correlations).min() > 0:
            return np.full(len(self._below[0]), np.nan)
        squares = (factor := xp.linalg.cholesky(correlations)) ** 2
        left = xp.sqrt(xp.cumsum(squares[:, ::-1], axis=1)[:, ::-1])
        return xp.arctanh(factor[self._below] / left[self._below])

    def root(self, free: Params) -> Any:
        """L, (..., K, K), from the unconstrained parameters."""
        sd = namespace(free[self.sd]).exp(free[self.sd])[..., None]
        return sd * (self._cholesky(free[self.corr])[0] if self.correlated else np.eye(self.size))

    def slopes(self, free: Params) -> np.ndarray:
        """Of L in each of the log standard deviations, and then in each correlation."""
        root, columns = self.root(free), np.arange(self.size)
        found = np.zeros((*root.shape[:-2], self.size + len(self._below[0]), *root.shape[-2:]))
        found[..., columns, columns, :] = root
        left = self._cholesky(free[self.corr])[1] if self.correlated else root
        for s, (i, k) in enumerate(zip(*self._below, strict=True)):
            x, own = free[self.corr][..., s], found[..., self.size + s, i, :]
            own[..., k + 1 :] = -np.tanh(x)[..., None] * root[..., i, k + 1 :]
            own[..., k] = np.exp(free[self.sd][..., i]) * left[..., i, k] / np.cosh(x) ** 2
        return found


def effects_of(
    terms: tuple[GroupTerm, ...], places: Params, thetas: np.ndarray
) -> tuple[np.ndarray, Callable, Callable]:
    """The `Transform` from thetas with innovations to thetas with effects."""
    found, parts = thetas.copy(), []
    for term in terms:
        names = list(term.first_scales())
        free = {name: thetas[..., places[name]] for name in names}
        own = slice(places[term.site][0, 0], places[term.site][-1, -1] + 1)
        z, root = _by_group(thetas, own, term), term.root(free)
        _by_group(found, own, term)[:] = z @ root.swapaxes(-1, -2)
        scales = np.concatenate([places[name] for name in names])
        parts.append((term, own, scales, z, root, cache(partial(term.slopes, free))))

    def forward(directions: np.ndarray) -> np.ndarray:
        """du = L dz + dL z."""
        moved = directions + np.zeros(thetas.shape)
        for term, own, scales, z, root, slopes in parts:
            change = np.einsum("...s,...sab->...ba", directions[..., scales], slopes())
            dz = _by_group(directions, own, term)
            _by_group(moved, own, term)[:] = dz @ root.swapaxes(-1, -2) + z @ change
        return moved

    def backward(gradients: np.ndarray) -> np.ndarray:
        pulled = gradients.copy()
        for term, own, scales, z, root, slopes in parts:
            g = _by_group(gradients, own, term)
            _by_group(pulled, own, term)[:] = g @ root
            of_root = g.swapaxes(-1, -2) @ z
            pulled[..., scales] += np.einsum("...ab,...sab->...s", of_root, slopes())
        return pulled

    return found, forward, backward


def _by_group(values: np.ndarray, own: slice, term: GroupTerm) -> np.ndarray:
    """A view (..., groups, K) of a term's entries."""
    return values[..., own].reshape(*values.shape[:-1], -1, term.size)
