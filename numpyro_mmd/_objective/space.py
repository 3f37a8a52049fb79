"""The parameters of one fit: their constraints and their prior."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.errors import listing
from .._base.types import Array, Inputs, Params
from .._core.program import Layout, Program, as_floats, ravel
from .._jax.cache import compiled
from .._jax.devices import fetch
from .._jax.fingerprint import abstract
from .._jax.precision import precise

#: A constrained parameter flattens out towards its bounds. This much curvature keeps a step from
#: leaping there, where no gradient could bring it back.
DAMPING = 0.25
#: The relative difference between columns that rounding could explain, in single and in double
#: precision.
_SINGLE_RESOLUTION, _DOUBLE_RESOLUTION = 3e-7, 1e-11
#: The step of a central difference, whose error is least near the cube root of the precision.
_STEP = 1e-5
#: A value lies inside its constraint if it survives the round trip to this relative accuracy.
_ROUND_TRIP = 1e-4
#: Rows of a large Hessian that are found at once, and points whose evaluation is remembered.
_ROWS_AT_ONCE, _REMEMBERED = 32, 16
#: The directions in one product with the Hessian of a multilevel model's prior.
_FEW_DIRECTIONS = 8


class Local(NamedTuple):
    """The parameters and their prior at one theta."""

    constrained: Any
    as_written: Any
    penalty: Any  #: minus the log-prior
    gradient: Any
    products: Any  #: of its Hessian with some directions, (d, p)
    parts: Params  #: minus the log-prior of each of the `Program.own_priors`


def _penalty(program: Program, inputs: Inputs, bases: Params, theta: Array) -> tuple[Array, Params]:
    """Minus the log-prior, and each site's own part of it.

    A site of k entries may rise by k above its base, which is twice what a draw from a Normal prior
    does. Beyond that, a rise D counts as k (1 + log(D / k)), as under a Student t. Its curvature is
    the prior's own times the slope k / D, which keeps it positive.
    """
    total = -program.log_prior(theta, inputs)
    parts = {name: -value for name, value in program.log_priors(theta, inputs).items()}
    for name, part in parts.items():
        size, held = int(program.among([name]).sum()), jax.lax.stop_gradient(part)
        ratio = jnp.maximum((held - bases[name]) / size, 1)
        total += (part - held) * (1 / ratio - 1) + size * (1 + jnp.log(ratio) - ratio)
    return total, parts


@compiled()
def _evaluate(
    program: Program, theta: Array, inputs: Inputs, bases: Params, directions: Array
) -> Local:
    slopes = jax.value_and_grad(partial(_penalty, program, inputs, bases), has_aux=True)
    along = jax.vmap(lambda v: jax.jvp(slopes, (theta,), (v,)), out_axes=(None, 0))
    ((penalty, parts), gradient), (_, products) = along(directions)
    values = ravel(program.constrain(theta, inputs))
    return Local(values, program.as_written(theta, inputs), penalty, gradient, products, parts)


def _hessian_rows(
    program: Program, theta: Array, inputs: Inputs, bases: Params, keep: Callable
) -> jax.Array:
    slopes = jax.grad(lambda at: _penalty(program, inputs, bases, at)[0])
    product = jax.linearize(slopes, theta)[1]
    return jax.lax.map(
        lambda j: keep(product(jax.nn.one_hot(j, theta.size)), j),
        jnp.arange(theta.size),
        batch_size=_ROWS_AT_ONCE,
    )


_hessian = compiled()(partial(_hessian_rows, keep=lambda row, j: row))
_hessian_diagonal = compiled()(partial(_hessian_rows, keep=lambda row, j: row[j]))
_unconstrain = compiled()(lambda program, *args: program.unconstrain(*args))


@dataclass(frozen=True, eq=False)
class Space:
    program: Program
    inputs: Inputs  #: enough of the data to run the model for its parameters' sake
    #: The products with the prior's Hessian that come with each gradient, and save a compilation.
    num_products: int = field(kw_only=True)
    aliases: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    #: If the prior is softened: each site's penalty at the first guess, which is the prior's mean.
    bases: Mapping[str, float] = field(default_factory=dict, kw_only=True)

    def softened(self, guess: np.ndarray) -> "Space":
        """With a heavy tail on each site's prior."""
        parts = self._at(guess.tobytes()).parts if self.program.own_priors else {}
        bases = {name: float(part) for name, part in parts.items() if np.isfinite(part)}
        return replace(self, bases=bases) if bases else self

    @cached_property
    def as_given(self) -> "Space":
        return replace(self, bases={}) if self.bases else self

    def rises(self, theta: np.ndarray) -> dict[str, float]:
        """Of each softened site's own penalty, above its base."""
        parts = self._at(theta.tobytes()).parts if self.bases else {}
        return {name: float(parts[name]) - base for name, base in self.bases.items()}

    def softened_at(self, theta: np.ndarray) -> list[str]:
        """The sites that lie in their heavy tail."""
        return [n for n, rise in self.rises(theta).items() if rise > self.program.among([n]).sum()]

    @cached_property
    def _arguments(self) -> tuple[Inputs, Params]:
        """An infinite base leaves a prior as it is, so that one program serves both."""
        names = self.program.own_priors
        return self.inputs, {name: np.float64(self.bases.get(name, np.inf)) for name in names}

    @cached_property
    def layout(self) -> Layout:
        """Of the constrained parameters, which for a simplex has more entries than theta."""
        with precise():
            return _constrained_layout(self.program, abstract(self.inputs))

    @cached_property
    def standardised(self) -> "Space":
        """With innovations in place of the group effects."""
        return Space(self.program.standardised(), self.inputs, num_products=_FEW_DIRECTIONS)

    @cached_property
    def bounded(self) -> np.ndarray:
        return self.program.among(self.program.bounded)

    @cached_property
    def resolution(self) -> float:
        """The relative size of a difference between columns that rounding could explain."""
        single = any(a.dtype in (np.float32, np.float16) for a in jax.tree.leaves(self.inputs))
        return _SINGLE_RESOLUTION if single else _DOUBLE_RESOLUTION

    @property
    def size(self) -> int:
        return self.program.layout.size

    @property
    def damping(self) -> np.ndarray:
        return DAMPING * self.bounded

    @cached_property
    def _at(self) -> Callable[[bytes], Local]:
        """`_evaluate`, remembered: a step asks for the value, gradient and Hessian in turn."""
        axes = jax.device_put(np.eye(self.num_products * self.program.has_prior, self.size))
        evaluate = partial(_evaluate, self.program)
        given = self._arguments
        return lru_cache(_REMEMBERED)(lambda at: fetch(evaluate(np.frombuffer(at), *given, axes)))

    def constrained(self, theta: np.ndarray) -> np.ndarray:
        if self.program.is_explicit:
            return np.asarray(ravel(self.program.constrain(theta, self.inputs)))
        return self._at(theta.tobytes()).constrained

    def as_written(self, theta: np.ndarray) -> np.ndarray:
        """The user's own theta, from one with innovations."""
        if self.program.is_explicit:
            return np.asarray(self.program.as_written(theta, self.inputs))
        return self._at(theta.tobytes()).as_written

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """Of `constrained`, by central differences, which need nothing new to be compiled."""
        steps = _STEP * np.where(self.bounded, 1, 1 + np.abs(theta))
        changes = [
            self.constrained(theta + s) - self.constrained(theta - s) for s in np.diag(steps)
        ]
        return np.transpose(changes) / (2 * steps)

    def labels(self, layout: Layout) -> list[str]:
        """The names by which the user knows its entries."""
        return [self.aliases.get(label, label) for label in layout.labels()]

    def names(self, entries: np.ndarray | slice) -> str:
        """The entries of theta, for a message."""
        return listing(np.array(self.labels(self.program.layout))[entries])

    def penalty(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log-prior, and its gradient."""
        if not self.program.has_prior:
            return 0.0, np.zeros(self.size)
        found = self._at(theta.tobytes())
        return float(found.penalty), found.gradient

    def hessian_times(self, theta: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """(d, p), from directions (d, p)."""
        if not self.program.has_prior:
            return np.zeros(directions.shape)
        padded = np.pad(directions, [(0, -len(directions) % self.num_products), (0, 0)])
        parts = map(jax.device_put, padded.reshape(-1, self.num_products, self.size))
        found = [_evaluate(self.program, theta, *self._arguments, some).products for some in parts]
        return np.concatenate(fetch(found))[: len(directions)]

    def hessian(self, theta: np.ndarray) -> np.ndarray:
        """Of `penalty`."""
        if not self.program.has_prior:
            return np.zeros((self.size, self.size))
        if self.num_products == self.size:
            return self._at(theta.tobytes()).products
        return fetch(_hessian(self.program, theta, *self._arguments))

    def hessian_diagonal(self, theta: np.ndarray) -> np.ndarray:
        if not self.program.has_prior:
            return np.zeros(self.size)
        if self.num_products == self.size:
            return np.diag(self.hessian(theta))
        return fetch(_hessian_diagonal(self.program, theta, *self._arguments))

    def unconstrain(self, params: Params, theta: np.ndarray, *, check: bool = True) -> np.ndarray:
        """Theta from constrained values, with a clear error if they do not fit the model."""
        expected = self.layout.unravel(np.zeros(self.layout.size))
        if unknown := set(params) - set(expected):
            raise ValueError(
                f"{listing(sorted(unknown))} is not among the parameters: {listing(expected)}."
            )
        given = as_floats(params)
        for name, value in given.items():
            shapes: Callable[[Array], Array] = partial(jax.tree.map, np.shape)
            if shapes(value) != shapes(expected[name]):
                raise ValueError(
                    f"Parameter '{name}' has shape {shapes(expected[name])}; got {shapes(value)}."
                )
        inverse = type(self.program).unconstrain if self.program.is_explicit else _unconstrain
        theta = fetch(inverse(self.program, given, theta, self.inputs))
        back = self.layout.unravel(self.constrained(theta))
        for name, value in given.items() if check else ():
            pairs = zip(jax.tree.leaves(value), jax.tree.leaves(back[name]), strict=True)
            finite = np.isfinite(theta[self.program.among(frozenset([name]))]).all()
            if not (finite and all(np.allclose(a, b, rtol=_ROUND_TRIP) for a, b in pairs)):
                raise ValueError(f"The value of '{name}' is not strictly inside its constraint.")
        return theta


@lru_cache(maxsize=64)
def _constrained_layout(program: Program, inputs: Inputs) -> Layout:
    return program.constrained_layout(inputs)
