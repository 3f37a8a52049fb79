"""How a function's outputs depend on its first argument, read from its operations."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp

from ..._jax.internals import JUMPING, LINEAR, called_jaxpr, is_literal, is_product


class Dependence(IntEnum):
    NONE = 0
    AFFINE = 1
    CONTINUOUS = 2
    JUMPS = 3  #: or may do so


def _of_operation(equation: Any, inputs: list[Dependence]) -> list[Dependence]:
    name, most = equation.primitive.name, max(inputs, default=Dependence.NONE)
    if (body := called_jaxpr(equation)) is not None:
        return _of_jaxpr(body, inputs)
    real = all(jnp.issubdtype(out.aval.dtype, jnp.floating) for out in equation.outvars)
    if most and (name in JUMPING or not real):
        most = Dependence.JUMPS
    elif most and not (name in LINEAR or is_product(name, list(map(bool, inputs)))):
        most = max(most, Dependence.CONTINUOUS)
    return [most] * len(equation.outvars)


def _of_jaxpr(jaxpr: Any, inputs: list[Dependence]) -> list[Dependence]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: list[Any]) -> list[Dependence]:
        none = Dependence.NONE
        return [none if is_literal(atom) else known.get(atom, none) for atom in atoms]

    for equation in jaxpr.eqns:
        found = _of_operation(equation, read(equation.invars))
        known.update(zip(equation.outvars, found, strict=True))
    return read(jaxpr.outvars)


def dependence(function: Callable[[jax.Array], Any], argument: jax.Array) -> Any:
    """A tree like the function's result."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    found = _of_jaxpr(closed.jaxpr, [Dependence.AFFINE])
    return jax.tree.unflatten(jax.tree.structure(shapes), found)
