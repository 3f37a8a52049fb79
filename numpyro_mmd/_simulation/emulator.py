"""A program whose laws are a table of expected features, linear in theta."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base.types import Array, Inputs, Params
from .._core.data import Data, KernelScaling
from .._core.program import Conditional, Layout, Measure, Program, Response
from .._objective.problem import Problem
from .features import ATOM_PLACE, UNWARPED, Window, landmarks
from .linear import Linear, Moves

#: The working likelihood is a Normal, which knows nothing of a shape. The features' slopes are
#: added to its information at this factor, which is a third of what would double it.
_SHAPE_INFORMATION = 0.8
_LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2


class Rows(NamedTuple):
    """Slopes are per step."""

    centre: Array  #: (n, d)
    spread: Array  #: (n, d)
    bandwidth: Array  #: (n, d)
    mean: Array  #: (n, 2, K)
    slopes: Array  #: (n, 2, K, p)
    location: Array  #: (n, d, p)
    log_scale: Array  #: (n, d, p)


class Table(NamedTuple):
    rows: Rows
    anchor: np.ndarray  #: the theta at which it was made
    steps: np.ndarray
    atom: np.ndarray  #: or NaN
    warp: np.ndarray
    #: One draw of each row at the anchor, by which its sampler can be recognised.
    reference_draw: np.ndarray = np.zeros(0)

    @classmethod
    def of(
        cls,
        theta: np.ndarray,
        steps: np.ndarray,
        window: Window,
        linear: Linear,
        moves: Moves,
    ) -> "Table":
        arrays = (
            linear.mean.swapaxes(0, 1),
            linear.first.transpose(2, 0, 3, 1),
            *(move.transpose(1, 2, 0) for move in moves),
        )
        rows = Rows(
            window.centre,
            window.scale,
            window.width * window.scale,
            *map(np.ascontiguousarray, arrays),
        )
        return cls(rows, theta, steps, np.array(window.atom), window.warp)

    def plain(self) -> "Table":
        """For a kernel on the response as it is."""
        return self._replace(atom=np.array(np.nan), warp=UNWARPED)

    @property
    def scaling(self) -> KernelScaling:
        return KernelScaling((self.rows.centre,), (self.rows.bandwidth,))


@dataclass
class _Tabulated(Conditional):
    rows: Rows
    u: jax.Array  #: the steps from the anchor
    atom: Array
    warp: Array
    own: Conditional  #: the sampler's law

    @property
    def _constant(self) -> jax.Array:
        return jnp.log(self.rows.spread) + _LOG_ROOT_TWO_PI

    def sample(self, key: jax.Array) -> jax.Array:
        return self.own.sample(key)

    def tabulated(self) -> list[Measure]:
        rows, (points, inverse_root) = self.rows, landmarks(self.rows.centre.shape[1])
        weights = (rows.mean + rows.slopes @ self.u) @ inverse_root.T
        warped = rows.bandwidth / rows.spread * points[:, None]
        places = rows.centre + rows.spread * jnp.interp(warped, self.warp[1], self.warp[0])
        return [Measure(places, weights[:, half].T) for half in range(2)]

    def features(self, y: Array) -> Array:
        centre, spread, bandwidth, *_ = self.rows
        warped = spread * jnp.interp((y - centre) / spread, self.warp[0], self.warp[1])
        return centre + jnp.where(y == self.atom, ATOM_PLACE * bandwidth, warped)

    def spread(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.asarray(self.rows.centre), jnp.asarray(self.rows.spread)

    def log_likelihood(self, y: Array) -> tuple[jax.Array, jax.Array]:
        rows, log_scale = self.rows, self.rows.log_scale @ self.u
        z = ((y - rows.centre) / rows.spread - rows.location @ self.u) * jnp.exp(-log_scale)
        terms = jnp.where(y == self.atom, 0.5, z**2 / 2) + log_scale + self._constant
        terms = jnp.where(y == self.atom, jax.lax.stop_gradient(terms), terms)
        return -terms.sum(axis=1), jnp.zeros(len(y), bool)

    def information(self) -> tuple[jax.Array, jax.Array]:
        rows, log_scale = self.rows, self.rows.log_scale @ self.u
        roots = [
            rows.location @ self.u * jax.lax.stop_gradient(jnp.exp(-log_scale)),
            2**0.5 * log_scale,
            _SHAPE_INFORMATION * (rows.slopes[:, 0] + rows.slopes[:, 1]) / 2 @ self.u,
        ]
        return jnp.sum(0.5 + log_scale + self._constant, axis=1), jnp.concatenate(roots, axis=1)


def _own(inputs: Inputs) -> Inputs:
    return Inputs(inputs.rows[: -len(Rows._fields)], inputs.shared[:-4])


@dataclass(frozen=True, kw_only=True)
class Emulator(Program):
    """Its inputs are the sampler's own, followed by the `Table`."""

    whole: Program
    layout: Layout
    responses: tuple[Response, ...]
    bounded: frozenset[str]
    has_prior: bool
    hyper: frozenset[str] = frozenset()

    @property
    def original(self) -> Program:
        return self.whole

    def conditionals(self, theta: Array, inputs: Inputs) -> list[Conditional]:
        anchor, inverse, atom, warp = inputs.shared[-4:]
        rows = Rows(*inputs.rows[-len(Rows._fields) :])
        own = self.whole.conditionals(theta, _own(inputs))[0]
        return [_Tabulated(rows, jnp.asarray(inverse) @ (theta - anchor), atom, warp, own)]

    def constrain(self, theta: Array, inputs: Inputs) -> Params:
        return self.whole.constrain(theta, _own(inputs))

    def deterministic(self, theta: Array, inputs: Inputs) -> Params:
        return self.whole.deterministic(theta, _own(inputs))

    def observations(self, theta: Array, data: Data) -> tuple[Params, dict[str, list]]:
        return self.whole.observations(theta, replace(data, inputs=_own(data.inputs)))

    def is_current(self) -> bool:
        return self.whole.is_current()


def emulated(problem: Problem, table: Table) -> Problem:
    """The same rows and parameters. The space still runs the sampler's own program."""
    whole, data = problem.program, problem.data
    plain: Any = dict.fromkeys(("score", "nodes", "normal", "has_classes", "opaque"), False)
    program = Emulator(
        whole=whole,
        layout=whole.layout,
        responses=(replace(whole.responses[0], density=None, informative=True, **plain),),
        bounded=whole.bounded,
        has_prior=whole.has_prior,
    )
    shared = (*data.inputs.shared, table.anchor, np.linalg.inv(table.steps), table.atom, table.warp)
    inputs = Inputs((*data.inputs.rows, *table.rows), shared)
    return replace(problem, program=program, data=replace(data, inputs=inputs, guess=table.anchor))
