"""Names for the kinds of value that the package passes around.

``np.ndarray`` is an array on the host, and ``jax.Array`` one in compiled code. Shapes are written
with ``m`` draws or nodes, ``n`` rows, ``d`` coordinates of a response, ``T`` responses and ``p``
parameters. ``theta`` is the flat vector of unconstrained parameters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

#: An array that may be either: the same code serves the host and compiled functions.
Array: TypeAlias = np.ndarray | jax.Array
#: Values by site. A neural module's value is a tree of arrays.
Params: TypeAlias = dict[str, Any]
Arguments: TypeAlias = tuple[tuple, dict[str, Any]]
Kernel: TypeAlias = Callable[..., jax.Array]
Shape: TypeAlias = tuple[int, ...]


class Inputs(NamedTuple):
    """A model's array arguments, split by whether they have one entry per row."""

    rows: tuple[Array, ...]
    shared: tuple[Array, ...]
