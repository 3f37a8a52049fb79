"""JAX's private and unstable parts. Each has a test in ``tests/unit/jax_layer/``."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
import numpyro
from jax.experimental import checkify, multihost_utils

#: Names of primitives.
GATHER, SCAN = "gather", "scan"
FACTORISATIONS = {"cholesky", "lu", "eigh", "triangular_solve"}
LINEAR = {"add", "sub", "neg", "copy", "broadcast_in_dim", "reshape", "squeeze", "transpose"}
LINEAR |= {"stack", "concatenate"}
JUMPING = {"floor", "ceil", "round", "sign", "rem", "cond", "while", SCAN, "pure_callback"}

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


def is_traced(*values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def outside_any_trace() -> AbstractContextManager:
    """A scope in which operations give numbers, even while the caller is being traced."""
    return jax.core.eval_context()


def evaluate(jaxpr: Any, constants: list[Any], *args: Any) -> list[jax.Array]:
    return jax.core.eval_jaxpr(jaxpr, constants, *args)


def compile_lowered(lowered: Any) -> Callable[..., Any]:
    brief = (lowered.cost_analysis() or {}).get("flops", np.inf) < _BRIEF
    return lowered.compile({"xla_backend_optimization_level": 0} if brief else None)


def failed_index(function: Callable[..., Any], *args: Any) -> Any:
    """An error whose ``get()`` describes the first index that is out of range, if there is one."""
    return checkify.checkify(function, errors=checkify.index_checks)(*args)[0]


def from_all_processes(array: jax.Array) -> np.ndarray:
    return multihost_utils.process_allgather(array, tiled=True)


def has_live_source(constant: Any) -> bool:
    """Whether a constant is JAX's view of a NumPy array that someone else holds too."""
    alone = np.zeros(()).view()
    is_view = isinstance(constant, np.ndarray) and constant.base is not None
    return is_view and sys.getrefcount(constant.base) > sys.getrefcount(alone.base)


def is_literal(atom: Any) -> bool:
    return hasattr(atom, "val")


def called_jaxpr(equation: Any) -> Any:
    """The body of a call of a jitted function, and None for any other operation."""
    return equation.params["jaxpr"].jaxpr if equation.primitive.name in ("jit", "pjit") else None


def recursion_length(equation: Any) -> int:
    """The steps of a scan that carries a state, and 0 for any other operation."""
    steps = equation.params["length"] if equation.primitive.name == SCAN else 0
    return steps * any(result.aval.shape[:1] != (steps,) for result in equation.outvars if steps)


def is_product(name: str, varies: list[bool]) -> bool:
    """Whether this primitive multiplies its one varying input by a constant."""
    alone = sum(varies) == 1 and name in ("mul", "convert_element_type")
    return alone or (name == "div" and not varies[1])


def _is_from_library(code: Any) -> bool:
    """Whether a jaxpr or a rule of differentiation was written in JAX, NumPyro or this package."""
    source = getattr(code, "jaxpr", code).debug_info.func_src_info
    return any(folder in source for folder in _LIBRARIES)


def is_opaque(equation: Any) -> bool:
    """Callbacks, and the user's own rules of differentiation, run Python that no trace holds."""
    name = equation.primitive.name
    if name.startswith(("custom_jvp", "custom_vjp")):
        rule = "jvp_jaxpr_fun" if name.startswith("custom_jvp") else "bwd"
        return not all(_is_from_library(equation.params[key]) for key in ("call_jaxpr", rule))
    return "callback" in name or name == "custom_vmap_call"


def numpy_constants(closed: Any, *, nested: bool = False) -> Iterator[np.ndarray]:
    """Except scalars in nested functions and all in the libraries' own, which JAX itself made."""
    jaxpr = getattr(closed, "jaxpr", closed)
    inputs = [variable for equation in jaxpr.eqns for variable in equation.invars]
    literals = [variable.val for variable in (*inputs, *jaxpr.outvars) if is_literal(variable)]
    for value in (*getattr(closed, "consts", ()), *literals):
        if isinstance(value, np.ndarray) and value.size and (value.ndim or not nested):
            yield value
    for equation in jaxpr.eqns:
        is_call = equation.primitive.name.startswith(("jit", "custom_"))
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns") and not (is_call and _is_from_library(inner)):
                    yield from numpy_constants(inner, nested=True)
