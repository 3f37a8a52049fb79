"""The public `Simulator`, and its view as a `Program`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution, biject_to
from numpyro.distributions import constraints as supports

from .._base.errors import listing, which_rows
from .._base.types import Arguments, Array, Inputs, Params
from .._core.data import Data
from .._core.program import Conditional, Layout, Program, Response, as_floats, ravel
from .._jax.batches import batches_of
from .._jax.cache import compiled
from .._jax.devices import fetch, finite_rows, take_rows
from .._jax.fingerprint import Fingerprint, abstract, fingerprint
from .._jax.jaxprs import shapes_of
from .._jax.keys import seeded_key
from .._jax.precision import first_trace
from .arguments import NEEDS_CONCRETE, Form, Template, arrays_in, as_arrays, as_given, kept
from .frames import PANDAS
from .host import Host, call_back
from .sizes import at_probe_size

#: Data are continuous if more than this share of their non-zero values are not integers.
_MAX_NONINTEGER_SHARE = 0.5
#: Data are labels if less than this share lies off their two commonest values.
_MAX_OTHER_SHARE = 0.02
_USE_NUMPY = (
    'For code in NumPy or SciPy use Simulator(backend="numpy"), whose sample(rng, params, X) '
    "draws from the generator rng."
)
#: Slicing is tested on _ROWS rows with _DRAWS draws each, at theta ~ N(first guess, _SHIFT²).
_ROWS, _DRAWS, _SHIFT = 256, 16, 0.3
#: The critical value of that test, in standard errors.
_CRITICAL_Z = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class Simulator:
    """A model of Y given X: a conditional sampler, with an optional log-density.

    Args:
        sample: ``(rng_key, params, X)`` to one response per row of ``X``.
        log_prob: ``(params, X, y)`` to one log-density per row, or None. Only JAX's is used.
        init_params: A dict of first guesses, which also gives the parameters' shapes.
        constraints: A NumPyro constraint for each parameter that has one. By default, the
            support of its prior.
        backend: With ``"numpy"``, ``sample`` gets a `numpy.random.Generator` in place of the key,
            and NumPy arrays, and is never traced.
        priors: A NumPyro distribution for each parameter that has a prior.
    """

    sample: Callable[..., Any]
    log_prob: Callable[..., Any] | None = None
    init_params: Mapping[str, Any]
    constraints: Mapping[str, Any] | None = None
    backend: Literal["jax", "numpy"] = "jax"
    priors: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.sample) or not (self.log_prob is None or callable(self.log_prob)):
            raise ValueError("sample must be a function, and log_prob a function or None.")
        if not isinstance(self.init_params, Mapping) or not self.init_params:
            raise ValueError("init_params must be a dict with a first guess for each parameter.")
        if self.backend not in ("jax", "numpy"):
            raise ValueError(f'backend must be "jax" or "numpy"; got {self.backend!r}.')
        for name in ("constraints", "priors"):
            if unknown := set(getattr(self, name) or {}) - set(self.init_params):
                raise ValueError(f"{name} names {listing(sorted(unknown))}, not in init_params.")
        for name, prior in (self.priors or {}).items():
            if not isinstance(prior, Distribution) or prior.is_discrete:
                raise ValueError(
                    f"The prior of '{name}' must be a continuous NumPyro distribution."
                )
            shape = np.shape(self.init_params[name])
            if prior.shape() != shape[len(shape) - len(prior.shape()) :]:
                raise ValueError(f"'{name}' has shape {shape}, but its prior has {prior.shape()}.")


def supports_of(simulator: Simulator) -> dict[str, Any]:
    """A prior that is bounded above overrules the constraint, or the fit could leave it."""
    by_prior = {name: prior.support for name, prior in (simulator.priors or {}).items()}
    return by_prior | dict(simulator.constraints or {}) | {
        name: support for name, support in by_prior.items() if hasattr(support, "upper_bound")
    }  # fmt: skip


def simulator_arguments(arguments: Arguments) -> tuple[Any, Any]:
    args, kwargs = arguments
    given = dict(zip(("X", "y"), args, strict=False)) | kwargs
    if len(args) + len(kwargs) != 2 or set(given) != {"X", "y"}:
        raise ValueError("A Simulator takes the arguments X and y, as in run(rng_key, X, y).")
    return given["X"], given["y"]


@dataclass(frozen=True, kw_only=True)
class _SimulatorProgram(Program):
    simulator: Simulator = field(compare=False)
    template: Template
    layout: Layout
    bounded: frozenset[str]
    event_shape: tuple[int, ...]
    has_prior: bool
    hyper: frozenset[str] = frozenset()
    dtype: Any = float
    responses: tuple[Response, ...] = ()
    fingerprint: Fingerprint = Fingerprint((), "", ())
    shapes: Inputs = Inputs((), ())  #: the abstract inputs that the fingerprint was taken on

    @property
    def reads_matrices(self) -> bool:
        return self.template.form != "raw"

    def conditionals(self, theta: Array, inputs: Inputs) -> list[Any]:
        return [_SimulatorLaw(self, self.constrain(theta, inputs), inputs)]

    def constrain(self, theta: Array, inputs: Inputs) -> Params:
        return _map(supports_of(self.simulator), self.layout.unravel(theta), inverse=False)

    def unconstrain(self, params: Params, theta: Array, inputs: Inputs) -> jax.Array:
        given = _map(supports_of(self.simulator), params, inverse=True)
        return ravel(self.layout.unravel(theta) | given)

    def log_prior(self, theta: Array, inputs: Inputs) -> jax.Array:
        params = self.constrain(theta, inputs)
        priors = self.simulator.priors if self.has_prior else {}
        terms = (jnp.sum(prior.log_prob(params[name])) for name, prior in (priors or {}).items())
        return sum(terms, jnp.zeros(()))

    def draw(self, params: Params, inputs: Inputs, key: jax.Array) -> jax.Array:
        """As the user's function returns it."""
        return _unseen(self.simulator.sample, key, params, self.template.join(inputs))

    def with_arguments(self, arguments: Arguments, params: Params) -> tuple[Program, Inputs]:
        template, inputs = Template.split(arguments[0][0], self.template.form)
        program = replace(self, template=template)
        args = params, abstract(inputs), seeded_key(0)
        code = fingerprint(program.simulate, *args, identity=self.fingerprint)
        return replace(program, fingerprint=code), inputs

    def simulate(self, params: Params, inputs: Inputs, key: jax.Array) -> Params:
        return {"y": self.draw(params, inputs, key)}

    def observations(self, theta: Array, data: Data) -> tuple[Params, dict[str, list]]:
        return {"y": data.y[0].reshape(-1, *self.event_shape)}, {}

    def read(self, inputs: Inputs) -> Fingerprint:
        """Of the sampler, the density, the constraints and the priors."""

        def everything(theta: jax.Array, inputs: Inputs, key: jax.Array) -> Any:
            law = self.conditionals(theta, inputs)[0]
            draw = law.sample(key)
            density = self.simulator.log_prob and law.log_prob(draw)
            return draw, density, self._of_parameters(theta, inputs)

        theta, key = np.zeros(self.layout.size), seeded_key(0)
        return fingerprint(everything, theta, abstract(inputs), key)

    def _of_parameters(self, theta: jax.Array, inputs: Inputs) -> Any:
        params = self.constrain(theta, inputs)
        return params, self.unconstrain(params, theta, inputs), self.log_prior(theta, inputs)

    def is_current(self) -> bool:
        return self.read(self.shapes).text == self.fingerprint.text


@dataclass(frozen=True, kw_only=True)
class _HostProgram(_SimulatorProgram):
    """Its one input is the handle of its `Host`."""

    host: Host = field(compare=False)
    shape: tuple[int, ...]  #: of a draw
    #: Parameters, and the draw that they gave when the program was made.
    witness: tuple[Params, np.ndarray] = field(compare=False)

    @property
    def on_host(self) -> Callable[[Params, Sequence[int]], np.ndarray]:
        return self.host

    def draw(self, params: Params, inputs: Inputs, key: jax.Array) -> jax.Array:
        return call_back(inputs.shared[0], params, key, self.shape)

    def with_arguments(self, arguments: Arguments, params: Params) -> tuple[Program, Inputs]:
        host = _host_of(self.simulator, arguments[0][0], params, None)
        return replace(self, host=host, shape=host.shape), Inputs((), (host.handle,))

    def read(self, inputs: Inputs) -> Fingerprint:
        return fingerprint(partial(self._of_parameters, inputs=inputs), np.zeros(self.layout.size))

    def is_current(self) -> bool:
        params, draw = self.witness
        return super().is_current() and np.array_equal(self.host(params, [0]), draw, equal_nan=True)


def _host_of(simulator: Simulator, X: Any, params: Params, shape: tuple[int, ...] | None) -> Host:
    """The sampler gets arrays, which are quicker, unless it needs a frame as it came."""

    def checked(X: Any) -> Host:
        X = jax.tree.map(lambda a: fetch(a) if isinstance(a, jax.Array) else a, X)
        return Host.checked(simulator.sample, X, params, shape)

    try:
        return checked(as_given(as_arrays(X)))
    except ValueError:
        if not any(isinstance(leaf, PANDAS) for leaf in jax.tree.leaves(X)):
            raise
    return checked(kept(X))


def _unseen(function: Any, *args: Any) -> jax.Array:
    with numpyro.handlers.block():
        return function(*args)


def _first_guess(simulator: Simulator) -> Params:
    """On the unconstrained scale."""
    free = _map(supports_of(simulator), as_floats(simulator.init_params), inverse=True)
    if bad := [name for name in free if not np.isfinite(ravel({name: free[name]})).all()]:
        raise ValueError(f"init_params must lie inside the constraints; see {listing(bad)}.")
    return free


def _common(simulator: Simulator, y: np.ndarray, *, use_priors: bool) -> dict[str, Any]:
    """The fields that both kinds of program have."""
    free = (supports.real, supports.real_vector)
    return {
        "simulator": simulator,
        "layout": Layout.of(_first_guess(simulator)),
        "bounded": frozenset(n for n, c in supports_of(simulator).items() if c not in free),
        "event_shape": y.shape[1:],
        "has_prior": use_priors and bool(simulator.priors),
    }


def _program_of(
    common: dict[str, Any], X: Any, y: np.ndarray, form: Form
) -> tuple[_SimulatorProgram, Inputs]:
    """The program for these rows, once its shapes are known to fit them."""
    template, inputs = Template.split(X, form)
    template, inputs = template.with_rows(inputs, len(y))
    program = _SimulatorProgram(template=template, shapes=abstract(inputs), **common)
    simulator = program.simulator

    def checked_draw(theta: jax.Array, inputs: Inputs) -> jax.Array:
        params = program.constrain(theta, inputs)
        draw = program.draw(params, inputs, seeded_key(0))
        if jnp.shape(draw) != y.shape:
            raise ValueError(f"sample returns shape {jnp.shape(draw)}, but y has {y.shape}.")
        if simulator.log_prob is not None:
            shape = jnp.shape(_unseen(simulator.log_prob, params, template.join(inputs), draw))
            if shape != (len(y),):
                raise ValueError(
                    f"log_prob must return one value per row, shape ({len(y)},); got {shape}."
                )
        return draw

    draw = first_trace(checked_draw, np.zeros(program.layout.size), program.shapes).out_info
    program = replace(program, dtype=draw.dtype)
    return replace(program, fingerprint=program.read(inputs)), inputs


def _kind(draws: np.ndarray, y: np.ndarray) -> Literal["labels", "counts", "continuous"]:
    """The data are used too, since a first guess may give nothing but zeros."""
    draws = draws[np.isfinite(draws)]
    if np.any(draws % 1) or np.mean(y % 1 != 0) > _MAX_NONINTEGER_SHARE * np.mean(y != 0):
        return "continuous"
    common = np.sort(np.unique(y, return_counts=True)[1])[-2:].sum() / y.size
    return "labels" if len(np.unique(draws)) <= 2 and common > 1 - _MAX_OTHER_SHARE else "counts"


def _is_differentiable(program: Program, theta: np.ndarray, inputs: Inputs) -> bool:
    def total(theta: jax.Array, inputs: Inputs) -> jax.Array:
        return program.conditionals(theta, inputs)[0].sample(seeded_key(0)).sum()

    try:
        shapes_of(jax.grad(total), theta, inputs)
    except (ValueError, NotImplementedError, TypeError):  # A while loop, or a callback.
        return False
    return True


def _response(
    program: _SimulatorProgram, theta: np.ndarray, inputs: Inputs, y: np.ndarray
) -> Response:
    draws = fetch(_draws(program, theta, inputs))
    kind, has_density = _kind(draws, y), program.simulator.log_prob is not None
    pathwise = kind == "continuous" and _is_differentiable(program, theta, inputs)
    is_random = not (draws == draws[0]).all() or kind != "continuous" or not draws.any()
    if not is_random and not program.is_current():
        raise ValueError(f"sample draws from another generator than its key. {_USE_NUMPY}")
    return Response(
        kind=kind,
        density="exact" if has_density else None,
        pathwise=pathwise,
        score=has_density,
        has_classes=kind == "labels" and has_density and not program.event_shape,
        opaque=True,
        black_box=is_random and not has_density,
        sites=("y",),
    )


def _in_jax(
    common: dict[str, Any], X: Any, y: np.ndarray, guess: np.ndarray
) -> tuple[Program, Inputs, bool]:
    """The program, its inputs, and whether they can be sliced."""
    X = as_arrays(X)
    try:
        try:
            program, inputs = _program_of(common, X, y, "traced")
        except NEEDS_CONCRETE:
            program, inputs = _program_of(common, X, y, "constant")
    except (*NEEDS_CONCRETE, AttributeError) as error:
        first_line = str(error).partition("\n")[0]
        raise ValueError(f"JAX cannot trace sample: {first_line} {_USE_NUMPY}") from error
    sliceable = False
    if found := at_probe_size(program.read, program.fingerprint, inputs):
        general = replace(program, fingerprint=found[0], shapes=found[1])
        if sliceable := _is_sliceable(general, inputs, guess):
            program = general
    some = np.random.default_rng(0).integers(len(y), size=_ROWS)
    block = batches_of(inputs, len(y), sliceable=sliceable).covering(inputs, some)[0]
    return replace(program, responses=(_response(program, guess, block, y),)), inputs, sliceable


def _on_host(
    common: dict[str, Any], X: Any, y: np.ndarray, guess: np.ndarray
) -> tuple[Program, Inputs, bool]:
    """Its rows are never sliced, since the sampler may need them all, or in their order."""
    params = as_floats(common["simulator"].init_params)
    host = _host_of(common["simulator"], X, params, y.shape)
    draw, inputs = host(params, [0]), Inputs((), (host.handle,))
    response = Response(
        kind=_kind(draw, y), density=None, pathwise=False, score=False, black_box=True, sites=("y",)
    )
    program = _HostProgram(
        template=Template.split(None, "constant")[0],
        responses=(response,),
        host=host,
        shape=y.shape,
        witness=(params, draw),
        **common,
    )
    return replace(program, fingerprint=program.read(inputs)), inputs, False


_BACKENDS = {"jax": _in_jax, "numpy": _on_host}


def bind_simulator(
    simulator: Simulator, X: Any, y: Any, *, use_priors: bool = True
) -> tuple[Program, Data]:
    """Check the simulator against a data set, and learn what it supports."""
    given, X, y = X, as_arrays(X), fetch(as_arrays(y))
    if not isinstance(y, np.ndarray) or not y.ndim or not len(y):
        raise ValueError("y must be a numeric array with one entry per row.")
    n = len(y)
    if arrays_in(X) and not any(len(array) == n for array in arrays_in(X)):
        raise ValueError(f"y has {n} rows, but X has shape {arrays_in(X)[0].shape}.")
    finite = np.all([finite_rows(a) for a in [y, *arrays_in(X)] if len(a) == n], axis=0)
    if not finite.all():
        raise ValueError(f"X or y is NaN or infinite in {which_rows(~finite)}. Drop them.")
    guess, bind = np.asarray(ravel(_first_guess(simulator))), _BACKENDS[simulator.backend]
    program, inputs, sliceable = bind(_common(simulator, y, use_priors=use_priors), given, y, guess)
    named = {"X": arrays_in(X)} | (
        {name: arrays_in(value) for name, value in X.items()} if isinstance(X, dict) else {}
    )
    return program, Data(
        inputs=inputs,
        y=(y.reshape(n, -1).astype(float),),
        shapes=((n,),),
        active=np.ones((n, 1), bool),
        frequency=np.ones((n, 1)),
        importance=np.ones((n, 1)),
        inside=np.ones((n, 1), bool),
        dropped=np.zeros(n, bool),
        guess=guess,
        sliceable=sliceable,
        named={name: [a for a in arrays if len(a) == n] for name, arrays in named.items()},
        covariates=("X",),
    )


def _map(constraints: Mapping[str, Any], params: Params, *, inverse: bool) -> Params:
    transforms = {name: biject_to(constraints.get(name, supports.real)) for name in params}
    return {
        name: jax.tree.map(transforms[name].inv if inverse else transforms[name], value)
        for name, value in params.items()
    }


@dataclass
class _SimulatorLaw(Conditional):
    program: _SimulatorProgram
    params: Params
    inputs: Inputs

    def sample(self, key: jax.Array) -> jax.Array:
        draw = self.program.draw(self.params, self.inputs, key)
        return jnp.reshape(draw, (len(draw), -1)).astype(float)

    def log_prob(self, y: Array) -> jax.Array:
        value = y.reshape(len(y), *self.program.event_shape).astype(self.program.dtype)
        X = self.program.template.join(self.inputs)
        return _unseen(self.program.simulator.log_prob, self.params, X, value)


@compiled()
def _draws(program: Program, theta: Array, inputs: Inputs) -> jax.Array:
    law = program.conditionals(theta, inputs)[0]
    return jax.lax.map(law.sample, jax.random.split(seeded_key(0), _DRAWS))


def _is_sliceable(program: Program, inputs: Inputs, theta: np.ndarray) -> bool:
    """Whether a row's law depends on neither the other rows nor its position."""
    rng = np.random.default_rng(0)
    theta = theta + _SHIFT * rng.normal(size=theta.size)
    rows, half = rng.integers(len(inputs.rows[0]), size=_ROWS), rng.permutation(_ROWS)[::2]
    among_others = np.full(_ROWS, rows[0])
    among_others[half] = rows[half]
    full, alone, part = (
        fetch(_draws(program, theta, take_rows(inputs, index)))
        for index in (rows, among_others, rows[half])
    )
    if not np.allclose(full[:, half], alone[:, half], atol=0, equal_nan=True):
        return False
    # Noise is tied to position, so the two sets of draws can agree only in distribution.
    # Where they do, this Mann-Whitney statistic has a known variance.
    above = np.sign(full[:, None, half] - part[None]).mean(axis=(0, 1))
    variance = (2 * _DRAWS + 1) / (3 * _DRAWS**2)
    return bool(np.mean(above**2) < variance * (1 + _CRITICAL_Z * np.sqrt(2 / len(half))))
