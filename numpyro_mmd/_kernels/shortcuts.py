"""A row's own term of the loss, eq. (3), under the Gaussian kernel and with no nodes.

For a Normal it is the closed form of Appendix B.8. The kernel is a mixture of cosines, so for
other laws its expectations are short sums over frequencies of the characteristic function φ:
``a = Σ w |φ|²`` and ``b = Σ w Re(φ exp(-iωy))``. Between labels the kernel only asks whether two
are equal, and both are sums of probabilities.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._base.types import Array
from .._core.program import Spectrum
from .._families.closed import Normal
from .._jax.backends import constant, namespace, special
from .._jax.sums import total

Shortcut = Literal["spectrum", "labels"]

#: This many frequencies give both terms to 1e-4, under the default kernel and the pilot's.
FREQUENCIES = 12
#: The sum repeats itself, so one period must hold all that the kernel reaches from the law: _REACH
#: standard deviations of both together on each side, and _TAILS tail lengths.
_REACH, _TAILS = 4.4, 5
#: Below this bandwidth, the kernel between two labels is less than 4e-6.
LABEL_BANDWIDTH = 0.2


class OwnTerms(NamedTuple):
    """By row."""

    a: Any
    b: Any
    constant: Any
    slopes: Sequence[tuple[Any, Any]] = ()  #: of ``a`` and ``b``, in each predictor

    def linearised(self, eta: Sequence[Array]) -> "OwnTerms":
        """The same values, whose first derivatives under JAX are the slopes."""
        a, b, _, slopes = constant(self)
        for (of_a, of_b), value in zip(slopes, eta, strict=True):
            change = jnp.where(jnp.isfinite(value), value - constant(value), 0)
            a, b = a + of_a * change, b + of_b * change
        return self._replace(a=a, b=b)


def by_normal(law: Normal, y: Array, scale: Array) -> OwnTerms:
    xp = namespace(*law.eta, y, scale)
    variance, gap = (law.sd / scale) ** 2, (y - law.eta[0]) / scale
    limit = xp.finfo(gap.dtype).max ** 0.25  # Its square stays finite.
    gap, precision, of_two = xp.clip(gap, -limit, limit), 1 / (1 + variance), 1 / (1 + 2 * variance)
    pull = gap * precision
    squares = gap * pull
    a, b = xp.sqrt(of_two), xp.exp(-0.5 * squares) * xp.sqrt(precision)
    by_scale = -2 * variance * of_two * a, b * variance * precision * (squares - 1)
    return OwnTerms(a, b, 1.0, [(0.0, b * pull / scale), by_scale])


class _Frequencies:
    """Those that suit an anchor. A ``fineness`` of 2 doubles the period and the highest of them."""

    def __init__(self, law: Spectrum, anchor: Spectrum, scale: Array, fineness: int) -> None:
        (mean, sd, tail), self.centre = constant(anchor.extent()), law.extent()[0]
        self.xp = xp = namespace(mean, scale, self.centre)
        below = fineness * _REACH * xp.sqrt(scale**2 + sd**2)
        above = below + fineness * _TAILS * tail
        self.period, step = (mean - below, mean + above), 2 * math.pi / (below + above)
        halves = np.arange(FREQUENCIES * fineness**2)[:, None] + 0.5
        self.t, self.weight = halves * step, step * scale * math.sqrt(2 / math.pi)
        self.wave = law.characteristic(self.t)
        self.exponent = self.wave.log_modulus - halves**2 / 2 * (step * scale) ** 2
        self.height = xp.exp(self.exponent)

    def at(self, y: Array) -> tuple[Any, Any, Any]:
        """The terms' weight, and the real and imaginary parts of each times φ exp(-iωy)."""
        near = (y > self.period[0]) & (y < self.period[1])
        angle = self.wave.phase - self.t * self.xp.where(near, y - self.centre, 0)
        sine, versine = special(self.xp).sine_and_versine(angle)
        return self.weight * near, self.height * (1 - versine), self.height * sine


def by_spectrum(
    law: Spectrum, anchor: Spectrum, y: Array, scale: Array, fineness: int = 1
) -> OwnTerms:
    found = _Frequencies(law, anchor, scale, fineness)
    (of_b, real, imaginary), of_a = found.at(y), found.weight
    squared = found.xp.exp(found.exponent + found.wave.log_modulus)
    return OwnTerms(of_a * total(squared), of_b * total(real), 1.0, [
        (2 * of_a * total(squared * fade), of_b * total(real * fade - imaginary * turn))
        for fade, turn in found.wave.slopes
    ])  # fmt: skip


def witness_by_spectrum(law: Spectrum, values: Sequence[Array], scale: Array) -> list[Array]:
    """``b`` at several values of each row."""
    found = _Frequencies(law, law, scale, 1)
    return [weight * total(real) for weight, real, _ in map(found.at, values)]


def by_labels(chances: Array, y: Array, class_weights: Array | None) -> OwnTerms:
    """From the probabilities (n, K) of all labels."""
    classes = np.arange(chances.shape[1])
    squares = (
        1.0
        if class_weights is None
        else class_weights[:, np.minimum(classes, class_weights.shape[1] - 1)] ** 2
    )
    seen = squares * (y[:, None] == classes)
    a, b, same = (terms.sum(axis=1) for terms in (squares * chances**2, seen * chances, seen))
    return OwnTerms(a, b, same)
