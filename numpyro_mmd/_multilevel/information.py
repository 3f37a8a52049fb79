"""The working likelihood's sparse information, from as many derivatives as there are colours."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._core.jacobians import combined
from .._rows.working import InEta
from .hierarchy import Hierarchy


class Information(NamedTuple):
    """Of the weighted rows."""

    effects: sparse.csr_array  #: (q, q)
    between: np.ndarray  #: (q, f)
    fixed: np.ndarray  #: (f, f)
    excess_nll: np.ndarray  #: (n, T); infinite where the row's law is undefined
    squares: np.ndarray  #: (n, T): each row's squared Pearson residual, along its effects
    by_slot: np.ndarray  #: (n, T, K): each row's unweighted information about each of its effects


class _Sums(NamedTuple):
    """Means over the points of what each row gives, and of the shared colours' total."""

    by_slot: np.ndarray  #: (K, colours, n, T): the weighted information
    shared: np.ndarray  #: between the colours that are no slot's
    excess_nll: np.ndarray
    squares: np.ndarray
    sizes: np.ndarray  #: (K, n, T)

    def add(
        self,
        at: tuple[slice, int],
        found: InEta,
        moves: list[np.ndarray],
        shares: np.ndarray,
        weights: np.ndarray,
    ) -> None:
        """Of one response's rows, whose predictors make ``moves`` (colours, points, rows)."""
        k, shape = len(self.sizes), (len(moves[0]), len(shares), len(weights))
        roots = [combined(root, moves) for root in found.roots]
        valid = np.ones(shape[1:], bool)
        if not all(np.isfinite(np.vdot(root, root)) for root in roots):
            valid &= np.isfinite(sum(np.sum(root**2, axis=0) for root in roots))
            roots = [np.where(valid, root, 0) for root in roots]
        own, w = slice(k or None), shares[:, None] * weights
        sizes = np.broadcast_to(sum(root[own] ** 2 for root in roots), (k or shape[0], *shape[1:]))
        scores = combined(found.scores, [move[own] for move in moves])
        self.squares[at] += shares @ (np.sum(scores**2, axis=0) / sizes.sum(axis=0))
        self.excess_nll[at] += shares @ np.where(valid, -found.log_prob - found.entropy, np.inf)
        self.sizes[:, *at] += shares @ sizes[:k]
        for root in roots:
            if root[:k].any():
                full = np.broadcast_to(root, shape)
                self.by_slot[:, :, *at] += np.einsum("ksr,csr->kcr", full[:k] * w, full)
            # A root that all rows share needs only their total weight.
            part = root[k:] * np.sqrt(w if root.shape[-1] > 1 else w.sum(axis=1, keepdims=True))
            part = part.reshape(len(part), -1)
            self.shared[:] += part @ part.T


def information(
    hierarchy: Hierarchy, thetas: np.ndarray, shares: np.ndarray, weights: np.ndarray
) -> Information:
    """The mean over some points (S, p)."""
    problem, dense, colours = hierarchy.problem, hierarchy.dense, hierarchy.colours[:, None]
    q, f, k = len(hierarchy.effects), len(hierarchy.fixed), hierarchy.slots.shape[-1]
    count, shape = len(colours), weights.shape
    shapes = (k, count, *shape), (count - k, count - k), shape, shape, (k, *shape)
    sums = _Sums(*map(np.zeros, shapes))
    for points, rows in problem.laws.tiles(len(thetas), count):
        for t, (found, J) in enumerate(
            problem.laws.likelihood("derivatives", thetas[points], rows)
        ):
            sums.add((rows, t), found, J.push(colours), shares[points], weights[rows, t])
    by_slot, shared, excess_nll, squares, sizes = sums
    by_slot = by_slot.reshape(k, count, weights.size)
    effects = hierarchy.pattern.matrix(by_slot[:, :k].ravel())
    side = np.zeros((q, count - k))
    for members, products in zip(hierarchy.incidence, by_slot, strict=True):
        side += np.column_stack([members @ product for product in products[k:]])
    if len(dense):
        side[dense] = shared[f:] * np.append(np.ones(f), np.full(len(dense), 0.5))
        columns = sparse.csr_array(side[:, f:]) @ sparse.eye_array(q, format="csr")[dense]
        effects += columns + columns.T
    excess_nll = np.where(problem.data.inside & ~np.isnan(excess_nll), excess_nll, np.inf)
    squares = np.nan_to_num(squares, nan=0, posinf=np.inf)
    sizes = np.moveaxis(sizes, 0, -1)
    return Information(effects, side[:, :f], shared[:f, :f], excess_nll, squares, sizes)
