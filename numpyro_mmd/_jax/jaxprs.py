"""Making a jaxpr, and compiling one."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np

from .internals import compile_lowered, evaluate, has_live_source


def trace(function: Callable[..., Any], *args: Any) -> Any:
    """A new `jax.stages.Traced`, which JAX keeps only for as long as the caller does.

    JAX never frees a trace that ends in an exception, nor its arrays (see `precision`). So an
    error is raised only once the trace is complete.
    """
    errors: list[Exception] = []

    @wraps(function, updated=())
    def complete(*args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            errors.append(error)
            return None

    traced = jax.jit(complete).trace(*args)
    if errors:
        raise errors.pop()
    return traced


def shapes_of(function: Callable[..., Any], *args: Any) -> Any:
    """`jax.eval_shape` for a function that may raise."""
    return trace(function, *args).out_info


def executable(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """Compiled code without its trace. It may keep its constants, so it gets copies of them."""
    traced = trace(function, *args)
    closed, tree = traced.jaxpr, jax.tree.structure(traced.out_info)

    @wraps(function, updated=())
    def with_copies(*args: Any) -> Any:
        constants = [np.array(c) if has_live_source(c) else c for c in closed.consts]
        values = evaluate(closed.jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(tree, values)

    if any(map(has_live_source, closed.consts)):
        traced = trace(with_copies, *args)
    return compile_lowered(traced.lower())
