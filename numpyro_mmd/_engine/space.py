"""The parameters of one fit: their constraints, their prior and which of them may move."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arguments import abstract, as_arrays
from .._arrays import fetch, take_inputs
from .._errors import listing
from .._interface import Array, Data, Inputs, Layout, Params, Program, ravel
from .metric import absolute_root

#: With more parameters than this, the solver forms no p × p matrix.
DENSE_LIMIT = 128
#: A constrained parameter flattens out towards its bounds. This much curvature keeps a step from
#: leaping there, where no gradient could bring it back.
_DAMPING = 0.25


@partial(jax.jit, static_argnums=0)
def _evaluate(program: Program, theta: Array, inputs: Inputs) -> tuple[Array, ...]:
    penalty = jax.value_and_grad(lambda theta: -program.log_prior(theta, inputs))
    dense = program.has_prior and theta.size <= DENSE_LIMIT
    hessian = jax.jacfwd(lambda theta: penalty(theta)[1])(theta) if dense else None
    return ravel(program.constrain(theta, inputs)), *penalty(theta), hessian


@partial(jax.jit, static_argnums=(0, 3))
def _large_hessian(program: Program, theta: Array, inputs: Inputs, diagonal: bool) -> jax.Array:
    product = jax.linearize(jax.grad(lambda theta: -program.log_prior(theta, inputs)), theta)[1]

    def row(j: jax.Array) -> jax.Array:
        values = product(jax.nn.one_hot(j, theta.size))
        return values[j] if diagonal else values

    return jax.lax.map(row, jnp.arange(theta.size), batch_size=32)


_unconstrain = jax.jit(lambda program, *args: program.unconstrain(*args), static_argnums=0)


@dataclass(frozen=True, eq=False)
class Space:
    program: Program
    data: Data
    held: np.ndarray  #: entries that may not move

    @cached_property
    def inputs(self) -> Inputs:
        """Enough of the data to run the model for its parameters' sake."""
        inputs = self.data.inputs
        few = np.arange(61) % self.data.size
        return take_inputs(inputs, few) if self.data.sliceable else inputs

    @cached_property
    def layout(self) -> Layout:
        """Of the constrained parameters, which for a simplex has more entries than theta."""
        return _constrained_layout(self.program, abstract(self.inputs))

    @cached_property
    def bounded(self) -> np.ndarray:
        return self.program.among(self.program.bounded)

    @cached_property
    def resolution(self) -> float:
        """The relative size of a difference between columns that rounding could explain."""
        single = any(a.dtype in (np.float32, np.float16) for a in jax.tree.leaves(self.data.inputs))
        return 3e-7 if single else 1e-11

    @property
    def size(self) -> int:
        return self.program.layout.size

    @property
    def used(self) -> int:
        """How many rows a fit can pass through. A constrained parameter is taken for a scale."""
        return int(np.count_nonzero(~self.held) - self.bounded.any())

    @property
    def dense(self) -> bool:
        return self.size <= DENSE_LIMIT

    @property
    def damping(self) -> np.ndarray:
        return _DAMPING * self.bounded

    @cached_property
    def _at(self) -> Callable[[bytes], Any]:
        """`_evaluate`, remembered: a step asks for the value, gradient and Hessian in turn."""
        program, inputs = self.program, self.inputs
        return lru_cache(16)(lambda theta: fetch(_evaluate(program, np.frombuffer(theta), inputs)))

    def constrained(self, theta: np.ndarray) -> np.ndarray:
        return self._at(theta.tobytes())[0]

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """Of `constrained`, by central differences, which need nothing new to be compiled."""
        steps = 1e-5 * np.where(self.bounded, 1, 1 + np.abs(theta))
        changes = [
            self.constrained(theta + s) - self.constrained(theta - s) for s in np.diag(steps)
        ]
        return np.transpose(changes) / (2 * steps)

    def names(self, entries: np.ndarray | slice) -> str:
        """The entries of theta, for a message."""
        return listing(np.array(self.program.layout.labels())[entries])

    def penalty(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log-prior, and its gradient."""
        if not self.program.has_prior:
            return 0.0, np.zeros(self.size)
        value, gradient = self._at(theta.tobytes())[1:3]
        return float(value), gradient

    def hessian(self, theta: np.ndarray, diagonal: bool = False) -> np.ndarray:
        """Of `penalty`."""
        if not self.program.has_prior:
            return np.zeros((self.size,) * (2 - diagonal))
        if not self.dense:
            return fetch(_large_hessian(self.program, theta, self.inputs, diagonal))
        hessian = self._at(theta.tobytes())[3]
        return np.diag(hessian) if diagonal else hessian

    def prior_root(self, theta: np.ndarray) -> np.ndarray:
        """A root of the prior's information about the entries that may move."""
        return absolute_root(self.hessian(theta) * np.outer(~self.held, ~self.held))

    def unconstrain(self, params: Params, theta: np.ndarray, check: bool = True) -> np.ndarray:
        """Theta from constrained values, with a clear error if they do not fit the model."""
        expected = self.layout.unravel(np.zeros(self.layout.size))
        if unknown := set(params) - set(expected):
            raise ValueError(
                f"{listing(sorted(unknown))} is not among the parameters: {listing(expected)}."
            )
        given = jax.tree.map(lambda v: np.asarray(v, float), as_arrays(dict(params)))
        for name, value in given.items():
            shapes: Callable[[Array], Array] = partial(jax.tree.map, np.shape)
            if shapes(value) != shapes(expected[name]):
                raise ValueError(
                    f"Parameter '{name}' has shape {shapes(expected[name])}; got {shapes(value)}."
                )
        theta = fetch(_unconstrain(self.program, given, theta, self.inputs))
        back = self.layout.unravel(self.constrained(theta))
        for name, value in given.items() if check else ():
            pairs = zip(jax.tree.leaves(value), jax.tree.leaves(back[name]), strict=True)
            finite = np.isfinite(theta[self.program.among(frozenset([name]))]).all()
            if not (finite and all(np.allclose(a, b, rtol=1e-4) for a, b in pairs)):
                raise ValueError(f"The value of '{name}' is not strictly inside its constraint.")
        return theta


@lru_cache(maxsize=64)
def _constrained_layout(program: Program, inputs: Inputs) -> Layout:
    theta = jax.ShapeDtypeStruct((program.layout.size,), float)
    return Layout.of(jax.eval_shape(program.constrain, theta, inputs))
