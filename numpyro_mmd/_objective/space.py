"""The parameters of one fit: their constraints and their prior."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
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


@compiled()
def _evaluate(program: Program, theta: Array, inputs: Inputs, directions: Array) -> Local:
    slopes = jax.value_and_grad(lambda at: -program.log_prior(at, inputs))
    along = jax.vmap(lambda v: jax.jvp(slopes, (theta,), (v,)), out_axes=(None, 0))
    (penalty, gradient), (_, products) = along(directions)
    values = ravel(program.constrain(theta, inputs))
    return Local(values, program.as_written(theta, inputs), penalty, gradient, products)


def _hessian_rows(program: Program, theta: Array, inputs: Inputs, keep: Callable) -> jax.Array:
    product = jax.linearize(jax.grad(lambda theta: -program.log_prior(theta, inputs)), theta)[1]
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
        inputs = self.inputs
        return lru_cache(_REMEMBERED)(lambda at: fetch(evaluate(np.frombuffer(at), inputs, axes)))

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
        found = [_evaluate(self.program, theta, self.inputs, some).products for some in parts]
        return np.concatenate(fetch(found))[: len(directions)]

    def hessian(self, theta: np.ndarray) -> np.ndarray:
        """Of `penalty`."""
        if not self.program.has_prior:
            return np.zeros((self.size, self.size))
        if self.num_products == self.size:
            return self._at(theta.tobytes()).products
        return fetch(_hessian(self.program, theta, self.inputs))

    def hessian_diagonal(self, theta: np.ndarray) -> np.ndarray:
        if not self.program.has_prior:
            return np.zeros(self.size)
        if self.num_products == self.size:
            return np.diag(self.hessian(theta))
        return fetch(_hessian_diagonal(self.program, theta, self.inputs))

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
