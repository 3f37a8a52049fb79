"""A model's arguments, split into the arrays that compiled code receives and all the rest."""

import hashlib
import inspect
import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ._arrays import adopt
from ._interface import Array, Inputs

#: How a model gets its data: as traced arrays, as constant NumPy arrays, or just as they came.
Form = Literal["traced", "constant", "raw"]

#: What JAX raises when code needs a concrete value and gets a traced one.
NEEDS_CONCRETE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, TypeError)


def _is_numeric_list(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
        if isinstance(value, numbers.Number | np.bool_):
            return True
    return False


def _as_array(value: Any) -> Any:
    """Columns, frames and lists of numbers as arrays; anything else as it is."""
    if isinstance(value, jax.Array):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        return value if is_key or not value.ndim else adopt(value)
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan)
    if not (_is_numeric_list(value) or hasattr(value, "__array__")) or not np.ndim(value):
        return value
    array = np.asarray(value)
    if array.dtype == object:  # nullable columns, or a frame of mixed types
        try:
            return np.where(pd.isna(array), np.nan, array).astype(float)
        except (TypeError, ValueError):
            return value
    return adopt(array) if array.dtype.kind in "biuf" else value


def _is_array(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray | jax.Array)
        and value.ndim > 0
        and (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool)
    )


def as_arrays(arguments: Any) -> Any:
    return jax.tree.map(_as_array, arguments, is_leaf=_is_numeric_list)


def _widen(array: Array) -> jax.Array:
    """Full precision, so that neither a float16 nor a uint8 column changes the fit."""
    if array.dtype == bool:
        return jnp.asarray(array)
    return jnp.asarray(array).astype(float if jnp.issubdtype(array.dtype, jnp.floating) else int)


@dataclass(frozen=True)
class Template:
    """Rebuilds the arguments from `Inputs`.

    The constants are left out of comparisons: a `fingerprint` stands for what they do.
    """

    tree: Any
    #: For each leaf: ``rows`` or ``shared`` (arrays), ``count`` (the number of rows), ``constant``.
    roles: tuple[str, ...]
    constants: tuple[Any, ...] = field(compare=False)
    form: Form

    @classmethod
    def split(cls, arguments: Any, form: Form) -> tuple["Template", Inputs]:
        arguments, traced = arguments if form == "raw" else as_arrays(arguments), form == "traced"
        leaves, tree = jax.tree.flatten(arguments)
        roles = tuple("shared" if traced and _is_array(leaf) else "constant" for leaf in leaves)
        constants = [v if r == "constant" else None for v, r in zip(leaves, roles, strict=True)]
        template = cls(tree, roles, tuple(constants), form)
        return template, template.inputs(arguments)

    def inputs(self, arguments: Any) -> Inputs:
        pairs = list(zip(self.tree.flatten_up_to(arguments), self.roles, strict=True))
        return Inputs(*(tuple(v for v, r in pairs if r == role) for role in ("rows", "shared")))

    def with_rows(self, inputs: Inputs, size: int) -> tuple["Template", Inputs]:
        """Mark the arrays that have ``size`` rows, and the integers that count them."""
        leaves = self.leaves(inputs)
        has_rows = any(len(array) == size for array in inputs.shared)
        roles = []
        for leaf, role in zip(leaves, self.roles, strict=True):
            if role == "shared" and len(leaf) == size:
                role = "rows"
            elif has_rows and isinstance(leaf, numbers.Integral) and leaf == size:
                role = "count"
            roles.append(role)
        template = replace(self, roles=tuple(roles))
        return template, template.inputs(jax.tree.unflatten(self.tree, leaves))

    def leaves(self, inputs: Inputs) -> list[Any]:
        arrays = {"rows": iter(inputs.rows), "shared": iter(inputs.shared)}
        return [
            next(arrays[role]) if role in arrays
            else len(inputs.rows[0]) if role == "count"
            else constant
            for role, constant in zip(self.roles, self.constants, strict=True)
        ]  # fmt: skip

    def prepared(self, arguments: Any) -> Any:
        """Other arguments, in the form that the model is known to accept."""
        template, inputs = self.split(arguments, self.form)
        return template.join(inputs)

    def join(self, inputs: Inputs) -> Any:
        return jax.tree.unflatten(self.tree, self.leaves(jax.tree.map(_widen, inputs)))


def by_name(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments under the names that the function gives them."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"arg{i}" for i in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | kwargs


def arrays_in(value: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(as_arrays(value)) if _is_array(leaf)]


def digest(*values: Any) -> str:
    """A hash of the contents of arrays, and of the text of anything else."""
    state = hashlib.sha256()
    for value in values:
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if hasattr(value, "__array__") and (array := np.asarray(value)).dtype != object:
            state.update(f"{array.shape}{array.dtype}".encode() + array.tobytes())
        else:
            state.update(str(value).encode())
    return state.hexdigest()


def fingerprint(function: Callable[..., Any], *args: Any) -> tuple[str, Any]:
    """A hash of what a function computes, and the shapes that it returns.

    Compiled code is cached under this hash. Were it cached under the function alone, a model
    that reads a global variable would go on using that variable's first value.
    """
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return digest(re.sub("0x[0-9a-f]+", "", str(jaxpr)), *jaxpr.consts), shapes


def abstract(tree: Any) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), tree)
