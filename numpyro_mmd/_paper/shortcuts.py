"""Fast paths to a row's own term of the loss, eq. (3), which need no nodes.

The Gaussian kernel is a mixture of cosines. So its expectations are short sums over frequencies
of the law's characteristic function φ: ``a = Σ w |φ|²`` and ``b = Σ w Re(φ exp(-iωy))``.
Between labels the kernel only asks whether two are equal, and both are sums of probabilities.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from .._compute.waves import cos
from .._core.data import Block
from .._core.program import Conditional, Spectrum
from .._core.types import Array

Shortcut = Literal["spectrum", "labels"]

#: This many frequencies give both terms to 1e-4, under the default kernel and the pilot's.
FREQUENCIES = 12
#: The sum repeats itself, so one period must hold all that the kernel reaches from the law: _REACH
#: standard deviations of both together on each side, and _TAILS tail lengths.
_REACH, _TAILS = 4.4, 5
#: Below this bandwidth, the kernel between two labels is less than 4e-6.
LABEL_BANDWIDTH = 0.2


def by_spectrum(
    law: Spectrum, anchor: Spectrum, y: Array, scale: Array, fineness: int = 1
) -> jax.Array:
    """``a`` and ``b``, (2, n). A ``fineness`` of 2 doubles the period and the highest frequency."""
    mean, sd, tail = stop_gradient(anchor.extent())
    below = fineness * _REACH * jnp.sqrt(scale**2 + sd**2)
    above = below + fineness * _TAILS * tail
    step = 2 * math.pi / (below + above)
    near = (y > mean - below) & (y < mean + above)
    residual = jnp.where(near, y - law.extent()[0], 0)

    def add(k: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        frequency = (k + 0.5) * step
        log_modulus, phase = law.characteristic(frequency)
        exponent = log_modulus - (frequency * scale) ** 2 / 2
        wave = jnp.exp(exponent) * cos(phase - frequency * residual)
        return sums[0] + jnp.exp(exponent + log_modulus), sums[1] + wave

    a, b = jax.lax.fori_loop(0, FREQUENCIES * fineness**2, add, (jnp.zeros(len(y)),) * 2)
    return step * scale * math.sqrt(2 / math.pi) * jnp.stack([a, b * near])


def _linearised(function: Callable[[Any], jax.Array], law: Any) -> jax.Array:
    """Each row's value has one or two parameters, so its slopes serve every direction in theta."""
    still, directions = stop_gradient(law), jnp.eye(len(law))[..., None] * jnp.ones(len(law[0]))

    def along(direction: jax.Array) -> Any:
        return jax.jvp(function, (still,), (law._make(direction),))

    value, slopes = jax.vmap(along, out_axes=(None, 0))(directions)
    return value + sum(slope * (p - p0) for slope, p, p0 in zip(slopes, law, still, strict=True))


def _by_labels(law: Conditional, y: Array, gains: Array | None) -> tuple[jax.Array, ...]:
    chances = law.probabilities()
    classes = np.arange(chances.shape[1])
    squares = 1.0 if gains is None else gains[:, np.minimum(classes, gains.shape[1] - 1)] ** 2
    seen = squares * (y[:, None] == classes)
    return tuple(terms.sum(axis=1) for terms in (squares * chances**2, seen * chances, seen))


def own_terms(
    shortcut: Shortcut, law: Conditional, anchor: Conditional, block: Block, *, one_sided: bool
) -> jax.Array:
    """`pair_terms` of the pairs (i, i), for a model with one response: (n, 1, 3)."""
    y, scaling, inside = block.y[0][:, 0], block.scaling, block.inside[:, 0]
    if shortcut == "labels":
        a, b, constant = _by_labels(law, y, scaling.gains[0] if scaling.gains else None)
    else:
        function = partial(by_spectrum, anchor=anchor.spectrum(), y=y, scale=scaling.scale[0][:, 0])
        a, b = _linearised(function, law.spectrum()) if one_sided else function(law.spectrum())
        constant = jnp.ones(len(y))
    return jnp.stack([a, b * inside, constant * inside], axis=-1)[:, None]
