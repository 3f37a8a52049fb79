"""The uncertainty of a multilevel fit."""

from typing import NamedTuple

import numpy as np

from .._covariance.sandwich import Sandwich
from .._numerics.blocks import Root
from .._numerics.preconditioner import Preconditioner, absolute_root, whiten
from .freedom import Satterthwaite
from .marginal import RESOLUTION, Marginal, Slopes, State

#: A scale this uncertain on the log scale cannot be told from 0.
_AT_BOUND = 4.0
#: The curvature in a scale is a difference over a standard error, or this much of the log scale.
_LONGEST_STEP = 0.25
#: The effects are settled to this many standard errors for it.
_TOLERANCE = 0.005
#: Less curvature than this share of the complete data's is none.
_LEAST_CURVATURE = 1e-6


class RandomEffects(NamedTuple):
    """What a multilevel fit knows besides its estimate. Theta here holds innovations."""

    theta: np.ndarray  #: at the effects' means
    effects: np.ndarray
    fixed: np.ndarray
    num_scales: int
    spread: np.ndarray  #: (f, k), a root of the fixed parameters' covariance
    gain: np.ndarray  #: (f, f): the change in them for a change in the working likelihood's score
    rows: np.ndarray  #: (n, T) weights in that likelihood
    clusters: np.ndarray  #: (n, T) labels of the sets of rows that are independent
    posterior_sd_ratio: np.ndarray  #: (f,): see `Covariance`
    slopes: Slopes
    root: Root  #: of the innovations' covariance, given the fixed parameters
    precisions: np.ndarray
    outlying: dict[str, np.ndarray]
    at_bound: np.ndarray  #: (p,), as in a `Sandwich`
    unidentified: np.ndarray
    saddle: np.ndarray
    interior: np.ndarray  #: the user's own theta, with any scale of 0 raised so that NUTS can start
    satterthwaite: Satterthwaite | None = None  #: None takes the scales as known


class Basis(NamedTuple):
    """Columns (f, k) of about a standard error: the coefficients', then one for each other."""

    columns: np.ndarray
    owners: np.ndarray  #: (k,): the column's own fixed parameter, or -1 for the coefficients'
    undetermined: np.ndarray  #: (f,)


def basis_of(curvature: np.ndarray, num_coefficients: int) -> Basis:
    """The coefficients follow each other parameter, to stay at their best."""
    f, c = len(curvature), num_coefficients
    columns, undetermined = np.zeros((f, 0)), np.zeros(f, bool)
    if c:
        found = whiten(absolute_root(curvature[:c, :c])[None], RESOLUTION)
        columns = np.pad(found.basis[0][:, found.basis[0].any(axis=0)], [(0, f - c), (0, 0)])
        undetermined[:c] = found.undetermined[0]
    others = np.eye(f)[:, c:] - columns @ columns.T @ curvature[:, c:]
    sizes = np.maximum(np.diag(others.T @ curvature @ others), _AT_BOUND**-4)
    owners = np.append(np.full(columns.shape[1], -1), np.arange(c, f))
    return Basis(np.hstack([columns, others / np.sqrt(sizes)]), owners, undetermined)


def marginal_curvature(
    marginal: Marginal, state: State, basis: Basis
) -> tuple[np.ndarray, np.ndarray]:
    """(k, k). For the coefficients it is known, and for the scales it is a difference.

    With it come the slopes (k, c, c) of the coefficients' part along each column.
    """
    columns, slopes = basis.columns, marginal.slopes(state)
    found = columns.T @ marginal.curvature(state) @ columns
    values = state.theta[marginal.hierarchy.fixed]
    measured, own = np.flatnonzero(basis.owners >= 0), columns[:, basis.owners < 0]
    changes = np.zeros((len(found), *(own.shape[1],) * 2))
    for k in measured:
        step = min(1, _LONGEST_STEP / abs(columns[basis.owners[k], k]))
        ends = [
            marginal.at(state, slopes, values + s * columns[:, k], _TOLERANCE)
            for s in (step, -step)
        ]
        found[:, k] = np.nan_to_num((ends[0].gradient - ends[1].gradient) @ columns / (2 * step))
        above, below = (own.T @ marginal.curvature(end) @ own for end in ends)
        changes[k] = np.nan_to_num(above - below) / (2 * step)
    found[measured, : len(found) - len(measured)] = found[: len(found) - len(measured), measured].T
    return (found + found.T) / 2, changes


def _inverse(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors / np.maximum(values, _LEAST_CURVATURE) @ vectors.T


class Covariance(NamedTuple):
    """Of the fixed parameters: see `RandomEffects`."""

    root: np.ndarray
    gain: np.ndarray
    at_bound: np.ndarray
    unidentified: np.ndarray
    saddle: np.ndarray
    #: How many times wider the loss alone makes a posterior than the sandwich is.
    posterior_sd_ratio: np.ndarray
    satterthwaite: Satterthwaite


def _interior(curvature: np.ndarray, basis: Basis) -> tuple[np.ndarray, np.ndarray]:
    """The columns but those of scales that cannot be told from 0, and their covariance."""
    kept = np.ones(len(curvature), bool)
    own = np.where(basis.owners < 0, 0, basis.columns[basis.owners, np.arange(len(kept))])
    while True:
        covariance = _inverse(curvature[kept][:, kept])
        errors = np.sqrt(np.diag(covariance)) * np.abs(own[kept])
        if not (errors > _AT_BOUND).any():
            return kept, covariance
        kept[np.flatnonzero(kept)[errors.argmax()]] = False


def efficient(marginal: Marginal, state: State) -> Sandwich:
    """In place of the flat problem's sandwich, for an estimate that is the likelihood's own."""
    order = np.argsort(marginal.hierarchy.direct)
    found = whiten(absolute_root(marginal.curvature(state)[np.ix_(order, order)])[None], RESOLUTION)
    (root,), (undetermined,), none = *found, np.zeros(len(order), bool)
    basis = Preconditioner(root, undetermined)
    return Sandwich(np.ones(1), basis, np.eye(len(order)), root, none, undetermined, none)


def covariance_of(marginal: Marginal, state: State, shape: Sandwich) -> Covariance:
    """The marginal likelihood's covariance, times the MMD fit's inefficiency.

    That is the flat problem's sandwich over its likelihood's covariance, both for known effects.
    The same ratio is taken to hold once the effects are unknown.
    """
    hierarchy, known = marginal.hierarchy, marginal.curvature(state)
    basis, direct = basis_of(known, hierarchy.num_coefficients), len(hierarchy.direct)

    def among_fixed(values: np.ndarray) -> np.ndarray:
        ordered = values[np.argsort(np.argsort(hierarchy.direct))]
        return np.pad(ordered, [(0, hierarchy.num_scales)] + [(0, 0)] * (values.ndim - 1))

    # In coordinates where the likelihood's covariance for known effects is the identity.
    columns, sandwich = basis.columns[:, basis.owners < direct], among_fixed(shape.root)
    gram = columns.T @ known @ columns + _LEAST_CURVATURE * np.eye(columns.shape[1])
    whitened = np.linalg.solve(np.linalg.cholesky(gram), columns.T @ known @ sandwich)
    ratio = np.eye(len(basis.owners))
    ratio[: len(whitened), : len(whitened)] = whitened @ whitened.T
    curvature, changes = marginal_curvature(marginal, state, basis)
    kept, covariance = _interior(curvature, basis)
    efficient = basis.columns[:, kept] @ np.linalg.cholesky(covariance)
    scales = basis.owners[kept] >= 0
    of_scales = np.linalg.cholesky(covariance[scales][:, scales])
    values, vectors = np.linalg.eigh(ratio[kept][:, kept])
    root = efficient @ (vectors * np.sqrt(np.abs(values)) @ vectors.T)
    errors = np.linalg.norm(sandwich, axis=1)
    return Covariance(
        root=root,
        gain=root @ efficient.T,
        at_bound=np.isin(np.arange(len(known)), basis.owners[~kept]) | among_fixed(shape.at_bound),
        unidentified=basis.undetermined | among_fixed(shape.unidentified),
        saddle=among_fixed(shape.saddle),
        posterior_sd_ratio=among_fixed(shape.preconditioner.lengths)
        / np.where(errors > 0, errors, np.inf),
        satterthwaite=Satterthwaite(
            basis.columns[:, basis.owners < 0], np.tensordot(of_scales.T, changes[kept][scales], 1)
        ),
    )
