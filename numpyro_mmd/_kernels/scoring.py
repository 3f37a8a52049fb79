"""The loss of labels whose kernel follows the fit: a proper scoring rule.

Under the kernel g(y)² 1{y = y'}, the gradient of a row's loss is 2c Σ g(k)² (c pₖ - 1{y = k}) ∇pₖ.
With g(k)² = (pₖ + fₖ)^-α at the current theta, that is the gradient of c² a - 2c b for

    a = 2 Σ A(pₖ),  A' = p (p + f)^-α,      b = B(p_y),  B' = (p + f)^-α.

At f = 0 this is the density power divergence of Basu et al. (1998).
"""

from typing import Any

from .._base.types import Array
from .._core.program import Measure
from .._jax.backends import namespace
from .._jax.sums import total
from .expectations import of_classes
from .shortcuts import OwnTerms


def label_terms(measure: Measure, y: Array, class_offsets: Any, power: float) -> OwnTerms:
    """The constant makes a sure and right forecast's loss 0. The slopes are in the probabilities.

    The measure holds each row's classes with their probabilities. The offsets are (n, classes).
    """
    xp, chances = namespace(*measure, y, class_offsets), measure.weights
    f, own = of_classes(class_offsets, measure.points), of_classes(class_offsets, y[None])[0]
    seen = measure.points[..., -1] == y[:, -1]

    def integrals(p: Any, f: Any) -> tuple[Any, Any, Any]:
        """A, B and B'."""
        raised, origin = (xp.exp((1 - power) * xp.log(v)) for v in (p + f, f))  # Quicker than **.
        b = (raised - origin) / (1 - power)
        return ((p + f) * raised - f * origin) / (2 - power) - f * b, b, raised / (p + f)

    (a, b, slope), sure = integrals(chances, f), integrals(1.0, own)
    slopes = [(2 * chances * slope, seen * slope)]
    return OwnTerms(2 * total(a), total(b * seen), 2 * (sure[1] - sure[0]), slopes)
