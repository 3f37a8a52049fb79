"""Running a function of concrete data without compiling each of its operations."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .cache import Keyed, compiled
from .devices import fetch
from .fingerprint import of_jaxpr
from .internals import evaluate
from .precision import first_trace


@compiled()
def _evaluate(jaxpr: Keyed[Any], constants: list[Any]) -> list[jax.Array]:
    return evaluate(jaxpr.value, constants)


def staged(function: Callable[[], Any]) -> Any:
    """What a function returns eagerly, at the cost of one compilation for all data of a shape."""
    traced = first_trace(function)
    closed, shapes = traced.jaxpr, traced.out_info
    code = Keyed(closed.jaxpr, of_jaxpr(closed, with_values=False))
    values = _evaluate(
        code, [c if isinstance(c, jax.Array) else np.asarray(c) for c in closed.consts]
    )
    return fetch(jax.tree.unflatten(jax.tree.structure(shapes), values))
