"""The public `Simulator`, and its view as a `Program`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import biject_to
from numpyro.distributions import constraints as supports

from ._arguments import NEEDS_CONCRETE, Form, Template, arrays_in, as_arrays, fingerprint
from ._arrays import fetch, finite_rows, take_inputs
from ._errors import listing, which_rows
from ._interface import Conditional, Data, Inputs, Layout, Params, Program, Response, ravel


@dataclass(frozen=True, eq=False, kw_only=True)
class Simulator:
    """A model of Y given X: a conditional sampler, with an optional log-density.

    Args:
        sample: ``(rng_key, params, X)`` to one response per row of ``X``, written in JAX.
        log_prob: ``(params, X, y)`` to one log-density per row, or None.
        init_params: A dict of first guesses, which also gives the parameters' shapes.
        constraints: A NumPyro constraint for each parameter that has one.
    """

    sample: Callable[..., Any]
    log_prob: Callable[..., Any] | None = None
    init_params: Mapping[str, Any]
    constraints: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.sample) or not (self.log_prob is None or callable(self.log_prob)):
            raise ValueError("sample must be a function, and log_prob a function or None.")
        if not isinstance(self.init_params, Mapping) or not self.init_params:
            raise ValueError("init_params must be a dict with a first guess for each parameter.")
        if unknown := set(self.constraints or {}) - set(self.init_params):
            raise ValueError(f"constraints names {listing(sorted(unknown))}, not in init_params.")

    def _bind(self, X: Any, y: Any, use_priors: bool = True) -> tuple[Program, Data]:
        """Check the simulator against a data set, and learn what it supports."""
        X, y = as_arrays(X), fetch(as_arrays(y))
        if not isinstance(y, np.ndarray) or not y.ndim or not len(y):
            raise ValueError("y must be a numeric array with one entry per row.")
        n = len(y)
        if arrays_in(X) and not any(len(array) == n for array in arrays_in(X)):
            raise ValueError(f"y has {n} rows, but X has shape {arrays_in(X)[0].shape}.")
        finite = np.all([finite_rows(a) for a in [y, *arrays_in(X)] if len(a) == n], axis=0)
        if not finite.all():
            raise ValueError(f"X or y is NaN or infinite in {which_rows(~finite)}. Drop them.")
        try:
            program, inputs, theta = _SimulatorProgram.build(self, X, y, "traced")
        except NEEDS_CONCRETE:
            program, inputs, theta = _SimulatorProgram.build(self, X, y, "constant")
        named = {"X": arrays_in(X)} | (
            {name: arrays_in(value) for name, value in X.items()} if isinstance(X, dict) else {}
        )
        return program, Data(
            inputs=inputs,
            y=(y.reshape(n, -1).astype(float),),
            weights=np.ones((n, 1)),
            inside=np.ones((n, 1), bool),
            theta=theta,
            sliceable=_is_sliceable(program, inputs, theta),
            named={name: [a for a in arrays if len(a) == n] for name, arrays in named.items()},
            covariates=("X",),
        )


@dataclass(frozen=True)
class _SimulatorProgram(Program):
    simulator: Simulator = field(compare=False)
    template: Template
    layout: Layout
    bounded: frozenset[str]
    event_shape: tuple[int, ...]
    hyper: frozenset[str] = frozenset()
    dtype: Any = float
    responses: tuple[Response, ...] = ()
    fingerprint: str = ""

    @classmethod
    def build(
        cls, simulator: Simulator, X: Any, y: np.ndarray, form: Form
    ) -> tuple["_SimulatorProgram", Inputs, np.ndarray]:
        template, inputs = Template.split(X, form)
        template, inputs = template.with_rows(inputs, len(y))
        constraints = simulator.constraints or {}
        guess = jax.tree.map(lambda v: np.asarray(v, float), as_arrays(dict(simulator.init_params)))
        free = _map(constraints, guess, inverse=True)
        if bad := [name for name in free if not np.isfinite(ravel({name: free[name]})).all()]:
            raise ValueError(f"init_params must lie inside the constraints; see {listing(bad)}.")
        theta = np.asarray(ravel(free))
        bounded = frozenset(
            name
            for name, c in constraints.items()
            if c not in (supports.real, supports.real_vector)
        )
        program = cls(simulator, template, Layout.of(free), bounded, y.shape[1:])

        def probe(theta: jax.Array, inputs: Inputs) -> tuple[jax.Array, Any, Params]:
            law = program.conditionals(theta, inputs)[0]
            draw = law.call(simulator.sample, jax.random.key(0), law.params, law.X)
            if jnp.shape(draw) != y.shape:
                raise ValueError(f"sample returns shape {jnp.shape(draw)}, but y has {y.shape}.")
            if simulator.log_prob is None:
                return draw, None, law.params
            density = law.call(simulator.log_prob, law.params, law.X, draw)
            if jnp.shape(density) != (len(y),):
                raise ValueError(
                    f"log_prob must return one value per row, shape ({len(y)},); "
                    f"got {jnp.shape(density)}."
                )
            return draw, density, law.params

        code, (draw, _, _) = fingerprint(probe, theta, inputs)
        program = replace(program, dtype=draw.dtype, fingerprint=code)
        whole, binary = fetch(_value_set(program, theta, inputs))
        kind: Literal["labels", "counts", "continuous"]
        kind = "labels" if binary else "counts" if whole else "continuous"
        dense = simulator.log_prob is not None
        response = Response(
            "y", (len(y),), kind, "exact" if dense else None, not whole, dense, opaque=True
        )
        return replace(program, responses=(response,)), inputs, theta

    def conditionals(self, theta: jax.Array, inputs: Inputs) -> list[Any]:
        return [_SimulatorLaw(self, self.constrain(theta, inputs), self.template.join(inputs))]

    def constrain(self, theta: jax.Array, inputs: Inputs) -> Params:
        return _map(self.simulator.constraints or {}, self.layout.unravel(theta), inverse=False)

    def unconstrain(self, params: Params, theta: jax.Array, inputs: Inputs) -> jax.Array:
        given = _map(self.simulator.constraints or {}, params, inverse=True)
        return ravel(self.layout.unravel(theta) | given)


def _map(constraints: Mapping[str, Any], params: Params, inverse: bool) -> Params:
    transforms = {name: biject_to(constraints.get(name, supports.real)) for name in params}
    return {
        name: jax.tree.map(transforms[name].inv if inverse else transforms[name], value)
        for name, value in params.items()
    }


@dataclass
class _SimulatorLaw(Conditional):
    program: _SimulatorProgram
    params: Params
    X: Any

    @staticmethod
    def call(function: Any, *args: Any) -> jax.Array:
        with numpyro.handlers.block():
            return function(*args)

    def sample(self, key: jax.Array) -> jax.Array:
        draw = self.call(self.program.simulator.sample, key, self.params, self.X)
        return jnp.reshape(draw, (len(draw), -1)).astype(float)

    def log_prob(self, y: jax.Array) -> jax.Array:
        value = y.reshape(len(y), *self.program.event_shape).astype(self.program.dtype)
        return self.call(self.program.simulator.log_prob, self.params, self.X, value)


@partial(jax.jit, static_argnums=0)
def _value_set(program: Program, theta: jax.Array, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    """Whether the simulator's draws are whole numbers, and whether they take only two values."""
    law = program.conditionals(theta, inputs)[0]
    rows = len(jax.eval_shape(law.sample, jax.random.key(0)))
    draws = jax.vmap(law.sample)(jax.random.split(jax.random.key(0), 1 + 1000 // rows))
    whole = jnp.all(draws == jnp.round(draws))
    return whole, whole & jnp.all((draws == draws.min()) | (draws == draws.max()))


@partial(jax.jit, static_argnums=0)
def _draws(program: Program, theta: jax.Array, inputs: Inputs, index: Any) -> jax.Array:
    law = program.conditionals(theta, inputs)[0]
    rows = slice(None) if index is None else index
    return jax.lax.map(lambda key: law.sample(key)[rows], jax.random.split(jax.random.key(0), 16))


def _is_sliceable(program: Program, inputs: Inputs, theta: np.ndarray) -> bool:
    """Whether a row's law depends on neither the other rows nor its position."""
    if not inputs.rows:
        return False
    n, rng = len(inputs.rows[0]), np.random.default_rng(0)
    theta = theta + 0.3 * rng.normal(size=theta.size)
    chosen = rng.permutation(n)[: min(n // 2 + 1, 256)]
    others = np.full(n, chosen[0])
    others[chosen] = chosen
    full, alone = (
        fetch(_draws(program, theta, each, chosen))
        for each in (inputs, take_inputs(inputs, others))
    )
    if not np.allclose(full, alone, rtol=1e-9, atol=0, equal_nan=True):
        return False
    try:
        part = fetch(_draws(program, theta, take_inputs(inputs, chosen), None))
    except Exception:  # Whatever the user's code raises, it needs the whole data set.
        return False
    if part.shape != full.shape:
        return False
    # Noise is tied to position, so the two sets of draws can agree only in distribution.
    # Where they do, this Mann-Whitney statistic on 16 draws each has variance 33/768.
    above = np.sign(full[:, None] - part[None]).mean(axis=(0, 1))
    return bool(np.mean(above**2) < (33 / 768) * (1 + 5 * np.sqrt(2 / len(chosen))))
