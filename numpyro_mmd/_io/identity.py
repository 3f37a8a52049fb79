"""Recognising the model of a saved fit, by quantities that do not depend on how it was fitted."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.errors import warn
from .._base.types import Array, Inputs
from .._core.data import Block
from .._core.program import Program, pad_rows
from .._fit.estimate import Fitted
from .._jax.cache import compiled
from .._jax.devices import fetch
from .._jax.keys import seeded_key
from .._objective.problem import Problem
from .._record import FitRecord, OtherModel

#: The tolerance of a closed form on another machine, and of a quadrature under another rule.
_ROUNDING, _QUADRATURE = 1e-5, 1e-2
#: A random loss is evaluated under 8 seeds. The stored one must lie within 10 of their standard
#: deviations, which the right model misses with a probability of 3e-5 (Student's t, 7 df).
_SEEDS, _STANDARD_DEVIATIONS = 8, 10
#: A bound on the numbers that one row's log-density takes, which sets the size of the blocks.
_DENSITY_COST = 256


@compiled()
def _block_densities(program: Program, theta: Array, block: Block) -> jax.Array:
    laws = zip(program.responses, program.conditionals(theta, block.inputs), block.y, strict=True)
    return pad_rows([
        law.log_likelihood(y)[0] if response.density == "exact" else jnp.zeros(len(y))
        for response, law, y in laws
    ])  # fmt: skip


def _log_densities(fitted: Fitted) -> np.ndarray:
    """(n, T), at the estimate."""
    problem, theta = fitted.problem, fitted.estimate.theta
    cost = max(_DENSITY_COST, problem.data.row_width)
    densities = partial(_block_densities, problem.program, theta)
    return problem.batches.collect(densities, problem.laws.block(), cost)


@compiled(static=2)
def _sample(program: Program, response: int, theta: Array, inputs: Inputs) -> jax.Array:
    key = jax.random.split(seeded_key(0), 8)[0]
    return program.conditionals(theta, inputs)[response].sample(key)


def _draw(plain: Problem, response: int, theta: np.ndarray) -> np.ndarray:
    """One value of each row. The seeds are part of the format, so they must never change."""
    program, space, y = plain.program, plain.space, plain.data.y[response]
    if program.on_host is not None:
        params = space.layout.unravel(space.constrained(theta))
        return np.reshape(program.on_host(params, (0, 0)), y.shape)
    inputs = plain.batches.whole(fetch(plain.data.inputs))
    return fetch(_sample(program, response, theta, inputs))[: len(y)]


def _sites(problem: Problem) -> list[str]:
    observed = [site for response in problem.program.responses for site in response.sites]
    return [*problem.space.layout.names, *observed]


def _own_prior(problem: Problem, theta: np.ndarray) -> tuple[float, np.ndarray]:
    """Minus the log-prior that the user wrote, and its gradient."""
    (penalty, gradient) = problem.space.penalty(theta)
    decay = problem.program.weight_decay(theta, np)
    return penalty - float(decay[0]), gradient - np.asarray(decay[1])


def identity_of(record: FitRecord) -> dict[str, Any]:
    """The entries of the group ``model``. A response without a density is known by a draw."""
    plain, estimate, data = record.plain, record.estimate, record.fitted.problem.data
    responses, (penalty, gradient) = plain.program.responses, _own_prior(plain, estimate.theta)
    exact = [response.density == "exact" and estimate.table is None for response in responses]
    found = {
        "sites": _sites(plain),
        "log_prior": -penalty,
        "prior_gradient": -gradient,
        "row_counts": data.population,
    }
    if any(exact):
        defined = data.active & data.inside & ~data.dropped[:, None] & np.array(exact)
        for t, (response, flags) in enumerate(zip(responses, estimate.flags, strict=True)):
            if response.integrated:  # Two quadrature rules need not agree far out in a tail.
                defined[: len(flags), t] &= ~flags
        found["log_density"] = np.where(defined, _log_densities(record.fitted), np.nan)
    if not all(exact):
        found["observed"] = [None if known else y for y, known in zip(data.y, exact, strict=True)]
        found["draws"] = [
            None if known else _draw(plain, t, estimate.theta) for t, known in enumerate(exact)
        ]
        found["draw_point"] = estimate.theta
    return found


def _agree(found: Any, stored: Any, tolerance: Any = _ROUNDING) -> bool:
    same_shape = np.shape(found) == np.shape(stored)
    return same_shape and np.allclose(found, stored, tolerance, tolerance, equal_nan=True)


def _same_values(found: np.ndarray, stored: np.ndarray) -> bool:
    """Of a response, whatever its unit."""
    unit = np.median(np.abs(np.nan_to_num(stored))) or 1.0
    return _agree(found / unit, stored / unit)


def _same_densities(fitted: Fitted, stored: np.ndarray) -> bool:
    """On the rows for which the file has one."""
    responses = fitted.problem.program.responses
    tolerances = np.array([_QUADRATURE if r.integrated else _ROUNDING for r in responses])
    return _agree(np.where(np.isnan(stored), np.nan, _log_densities(fitted)), stored, tolerances)


def _same_loss(fitted: Fitted) -> bool:
    """Within the error of its quadrature, its choice of pairs and its draws."""
    loss, stored = fitted.objective.loss, np.array(fitted.estimate.sums)
    seeds = range(_SEEDS if loss.random else 1)
    found = np.array([loss.evaluate(fitted.estimate.theta, seed).sums for seed in seeds])
    noise = _STANDARD_DEVIATIONS * np.nan_to_num(found.std(axis=0, ddof=1)) if loss.random else 0
    closed_form = loss.pairs is None and all(
        route.kind == "normal" for route in loss.integrand.routes
    )
    tolerance = _ROUNDING if closed_form else _QUADRATURE
    return bool(np.isclose(found.mean(axis=0), stored, tolerance, noise, equal_nan=True).all())


def _difference(stored: dict[str, Any], plain: Problem, rebuilt: Fitted) -> str | None:
    """The first way in which the model differs from the entries that the file has."""
    space, data, estimate = plain.space, rebuilt.problem.data, rebuilt.estimate
    if _sites(plain) != stored["sites"]:
        return f"has the sites {_sites(plain)}, where the file has {stored['sites']}"
    if not np.allclose(space.constrained(estimate.theta), estimate.values, _ROUNDING, 0, True):
        return "has other constraints"
    penalty, gradient = _own_prior(plain, estimate.theta)
    for name, found, meaning in (
        ("log_prior", -penalty, "has another prior"),
        ("prior_gradient", -gradient, "has another prior"),
        ("row_counts", data.population, "has other masks or weights"),
    ):
        if name in stored and not _agree(found, stored[name]):
            return meaning
    routes = zip(plain.program.responses, rebuilt.objective.loss.integrand.routes, strict=True)
    if any(route.kind == "normal" and not response.normal for response, route in routes):
        return "has another law, where the file's is Normal or a mixture of Normals"
    if "log_density" in stored and not _same_densities(rebuilt, stored["log_density"]):
        return "has another log-density at the estimate"
    for t, y in enumerate(stored.get("observed", ())):
        if y is not None and not _same_values(data.y[t], y):
            return "has other observations"
    for t, draw in enumerate(stored.get("draws", ())):
        if draw is not None and not _same_values(_draw(plain, t, stored["draw_point"]), draw):
            return "gives other draws from the same seed"
    return None


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedRecord(FitRecord):
    """A study from a file, which another release may have written."""

    identity: dict[str, Any]  #: what the file holds of `identity_of`
    kernel_was_given: bool  #: as code, which only the loss can recognise

    def __reduce__(self) -> tuple:
        return _unpickled, ({field.name: getattr(self, field.name) for field in fields(self)},)

    def verify(self, plain: Problem, rebuilt: Fitted) -> None:
        plain = rebuilt.problem if self.estimate.table is None else plain  # As `FitRecord.plain`.
        if difference := _difference(self.identity, plain, rebuilt):
            raise OtherModel(difference)
        # Format 1 has no log-densities, and knows such a law only through the loss.
        has_law = "log_density" in self.identity or "draws" in self.identity
        if (has_law and not self.kernel_was_given) or _same_loss(rebuilt):
            return
        if self.estimate.random_effects is None and self.estimate.table is None:
            raise OtherModel("has another law or kernel, since the loss on the file's data differs")
        warn(
            "This model does not reproduce the file's loss. Either its law or kernel is not the "
            "one that was fitted, or this release computes that loss in another way. The "
            "estimates are the file's, but predictions and draws come from this model."
        )


def _unpickled(values: dict[str, Any]) -> SavedRecord:
    return SavedRecord(**values)
