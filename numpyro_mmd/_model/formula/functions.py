"""The functions that a formula knows: formulaic's, also under the names that R gives them."""

from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS, stateful_transform


@stateful_transform
def ns(x: Any, df: int | None = None, knots: Any = None, _state: Any = None) -> Any:
    """A natural spline with the span of R's. Its knots are quantiles of the rows, ties and all."""
    x = np.asarray(x, float)
    if knots is None and df == 1:  # Formulaic needs an inner knot.
        return TRANSFORMS["center"](x, _state=_state)
    if knots is None and "knots" not in _state:
        if not (isinstance(df, int | np.integer) and df > 0):
            raise ValueError("Give its number of columns, as in ns(x, 3), or its knots.")
        knots = np.quantile(x, np.linspace(0, 1, df + 1))
        if not np.diff(knots).all():
            raise ValueError("Ties make two of its knots the same. Ask for fewer, or give knots=.")
        knots = knots[1:-1]
    return TRANSFORMS["cr"](x, knots=knots, constraints="center", _state=_state)


FUNCTIONS = TRANSFORMS | {
    "factor": TRANSFORMS["C"],
    "offset": TRANSFORMS["I"],
    "ns": ns,
    "sqrt": np.sqrt,
    "log1p": np.log1p,
}
