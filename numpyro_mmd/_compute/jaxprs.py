"""Making a jaxpr, and reading who wrote its parts and which NumPy arrays it closes over."""

import os
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import jax
import numpy as np
import numpyro

_LIBRARIES = tuple(
    folder + os.sep
    for folder in (
        os.path.dirname(jax.__file__),
        os.path.dirname(numpyro.__file__),
        os.path.dirname(os.path.dirname(__file__)),
    )
)

#: Fewer operations than this take less time than the call does, so optimising them cannot pay.
_BRIEF = 2e5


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


def has_live_source(constant: Any) -> bool:
    """Whether a constant is JAX's view of a NumPy array that someone else holds too."""
    alone = np.zeros(()).view()
    is_view = isinstance(constant, np.ndarray) and constant.base is not None
    return is_view and sys.getrefcount(constant.base) > sys.getrefcount(alone.base)


def executable(function: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """Compiled code without its trace. It may keep its constants, so it gets copies of them."""
    traced = trace(function, *args)
    closed, tree = traced.jaxpr, jax.tree.structure(traced.out_info)

    @wraps(function, updated=())
    def with_copies(*args: Any) -> Any:
        constants = [np.array(c) if has_live_source(c) else c for c in closed.consts]
        values = jax.core.eval_jaxpr(closed.jaxpr, constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(tree, values)

    if any(map(has_live_source, closed.consts)):
        traced = trace(with_copies, *args)
    lowered = traced.lower()
    brief = (lowered.cost_analysis() or {}).get("flops", np.inf) < _BRIEF
    return lowered.compile({"xla_backend_optimization_level": 0} if brief else None)


def is_from_library(code: Any) -> bool:
    """Whether a jaxpr or a rule of differentiation was written in JAX, NumPyro or this package."""
    source = getattr(code, "jaxpr", code).debug_info.func_src_info
    return any(folder in source for folder in _LIBRARIES)


def numpy_constants(closed: Any, *, nested: bool = False) -> Iterator[np.ndarray]:
    """Except scalars in nested functions and all in the libraries' own, which JAX itself made."""
    jaxpr = getattr(closed, "jaxpr", closed)
    inputs = [variable for equation in jaxpr.eqns for variable in equation.invars]
    literals = [variable.val for variable in (*inputs, *jaxpr.outvars) if hasattr(variable, "val")]
    for value in (*getattr(closed, "consts", ()), *literals):
        if isinstance(value, np.ndarray) and value.size and (value.ndim or not nested):
            yield value
    for equation in jaxpr.eqns:
        is_call = equation.primitive.name.startswith(("jit", "custom_"))
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns") and not (is_call and is_from_library(inner)):
                    yield from numpy_constants(inner, nested=True)
