"""A model's arguments, split into the arrays that compiled code receives and all the rest."""

import inspect
import numbers
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from .._base.errors import listing
from .._base.types import Array, Inputs
from .._jax.devices import adopt, is_sharded, take
from .frames import PANDAS, bridged

#: How a model gets its data: as traced arrays, as constant NumPy arrays, or just as they came.
Form = Literal["traced", "constant", "raw"]
FORMS: tuple[Form, ...] = get_args(Form)

#: What JAX raises when code needs a concrete value and gets a traced one.
NEEDS_CONCRETE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, TypeError)


def is_numeric_list(value: Any) -> bool:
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
    if not (is_numeric_list(value) or hasattr(value, "__array__")) or not np.ndim(value):
        return value
    array = np.asarray(value)
    if array.dtype == object:  # nullable columns, or a frame of mixed types
        try:
            return np.where(pd.isna(array), np.nan, array).astype(float)
        except (TypeError, ValueError):
            return value
    return array if array.dtype.kind in "biuf" else value


def _is_array(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray | jax.Array)
        and value.ndim > 0
        and (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool)
    )


def ordered(value: Any) -> Any:
    """With dicts that keep their order in JAX's trees, which would otherwise sort their keys."""
    if type(value) is dict:
        return OrderedDict((key, ordered(entry)) for key, entry in value.items())
    if type(value) in (list, tuple) and not is_numeric_list(value):
        return type(value)(map(ordered, value))
    return value


def as_given(arguments: Any) -> Any:
    """Copies, which the model may change, in full precision and otherwise as they came."""

    def copy(leaf: Any) -> Any:
        if type(leaf) is np.ndarray and leaf.dtype.kind in "iuf":
            return leaf.astype(float if leaf.dtype.kind == "f" else int)
        if isinstance(leaf, jax.Array) and _is_array(leaf):
            return _widen(adopt(leaf) if is_sharded(leaf) else leaf)
        if (
            isinstance(leaf, pd.Series)
            and isinstance(leaf.dtype, np.dtype)
            and leaf.dtype != object
        ):
            leaf = leaf.astype(copy(np.zeros(1, leaf.dtype)).dtype)
        return leaf.copy() if isinstance(leaf, np.ndarray | list) else bridged(leaf)

    return jax.tree.map(copy, ordered(arguments), is_leaf=is_numeric_list)


def rows_of(leaf: Any, index: np.ndarray) -> Any:
    """Some rows of an argument, in its own type."""
    if isinstance(leaf, PANDAS):
        return leaf.iloc[index]
    if isinstance(leaf, list):
        return [leaf[i] for i in index]
    return take(adopt(leaf), index) if isinstance(leaf, jax.Array) else leaf[index]


def as_arrays(arguments: Any) -> Any:
    return jax.tree.map(_as_array, ordered(arguments), is_leaf=is_numeric_list)


def _widen(array: Array) -> jax.Array:
    """Full precision, so that neither a float16 nor a uint8 column changes the fit."""
    if isinstance(array, np.ndarray):
        array = array.view()  # JAX may hold the array itself in another precision.
    if array.dtype == bool:
        return jnp.asarray(array)
    return jnp.asarray(array).astype(float if jnp.issubdtype(array.dtype, jnp.floating) else int)


@dataclass(frozen=True)
class Template:
    """Rebuilds the arguments from `Inputs`.

    The constants are left out of comparisons: a `Fingerprint` stands for what they do.
    """

    tree: Any
    #: For each leaf: ``rows`` or ``shared`` (arrays), ``count`` (the number of rows), ``constant``.
    roles: tuple[str, ...]
    constants: tuple[Any, ...] = field(compare=False)
    form: Form

    @classmethod
    def split(cls, arguments: Any, form: Form) -> tuple["Template", Inputs]:
        arguments = ordered(arguments) if form == "raw" else as_arrays(arguments)
        leaves, tree = jax.tree.flatten(arguments, is_leaf=is_numeric_list)
        traced = form == "traced"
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
            elif (
                has_rows
                and isinstance(leaf, int | np.integer)
                and leaf == size
                and leaf is not True
            ):
                role = "count"
            roles.append(role)
        constants = [c if r == "constant" else None for c, r in zip(leaves, roles, strict=True)]
        template = replace(self, roles=tuple(roles), constants=tuple(constants))
        return template, template.inputs(jax.tree.unflatten(self.tree, leaves))

    def leaves(self, inputs: Inputs) -> list[Any]:
        arrays = {"rows": iter(inputs.rows), "shared": iter(inputs.shared)}
        return [
            next(arrays[role]) if role in arrays
            else inputs.rows[0].shape[0] if role == "count"
            else constant
            for role, constant in zip(self.roles, self.constants, strict=True)
        ]  # fmt: skip

    def in_order(self, inputs: Inputs) -> list[Any]:
        """The arrays in the order of the arguments, whichever of them hold rows."""
        pairs = zip(self.leaves(inputs), self.roles, strict=True)
        return [leaf for leaf, role in pairs if role in Inputs._fields]

    def arranged(self, arrays: list[Any]) -> Inputs:
        """The inverse of `in_order`."""
        roles = [role for role in self.roles if role in Inputs._fields]
        pairs = list(zip(arrays, roles, strict=True))
        return Inputs(*(tuple(a for a, r in pairs if r == role) for role in Inputs._fields))

    def prepared(self, arguments: Any) -> Any:
        """Other arguments, in the form that the model is known to accept."""
        template, inputs = self.split(arguments, self.form)
        return template.join(inputs)

    def arguments(self, inputs: Inputs) -> Any:
        """The arguments with these arrays as they are."""
        return jax.tree.unflatten(self.tree, self.leaves(inputs))

    def join(self, inputs: Inputs) -> Any:
        """The arguments as the model gets them."""
        if self.form != "traced":
            return as_given(self.arguments(inputs))
        return self.arguments(jax.tree.map(_widen, inputs))


def by_name(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments under the names that the function gives them."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"arg{i}" for i in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | kwargs


def with_defaults(function: Callable[..., Any], named: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty} | named


def kept(arguments: Any) -> Any:
    """The arguments as a fit keeps them: out of reach of the caller's later changes."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, (*PANDAS, list)):
            return leaf.copy()
        return adopt(leaf) if type(leaf) is np.ndarray and leaf.dtype != object else leaf

    return jax.tree.map(copy, ordered(arguments), is_leaf=is_numeric_list)


def arrays_in(value: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(as_arrays(value)) if _is_array(leaf)]


def _words(value: Any) -> list[str]:
    """Those in the first row of an array, a list or a column."""
    if isinstance(value, str) or not (isinstance(value, list) or hasattr(value, "__array__")):
        return []
    first = (
        np.ravel(np.asarray(value[:1] if isinstance(value, list) else value, object)[:1])
        if np.ndim(value)
        else ()
    )
    return [str(entry) for entry in first if isinstance(entry, str)]


def explain(named: dict[str, Any], error: Exception) -> str | None:
    """What about the arguments made a model fail, if that can be told."""
    for name, value in named.items():
        for leaf in jax.tree.leaves(value):
            types = list(leaf.dtypes) if hasattr(leaf, "dtypes") and np.ndim(leaf) > 1 else []
            kinds = {getattr(t, "kind", "") for t in [*types, getattr(leaf, "dtype", None)]}
            if kinds & {"M", "m"}:
                return (
                    f"'{name}' holds datetimes, which a model cannot compute with ({error}). Turn "
                    "them into numbers first, as with (t - t.min()) / np.timedelta64(1, 'D')."
                )
    for name, value in named.items():
        if words := _words(value):
            return (
                (
                    f"'{name}' holds words, such as {words[0]!r}, and the model fails with them "
                    f"({error}). Code labels as numbers from 0, as with pd.factorize({name})[0] or "
                    f"{name} == {words[0]!r}, or fit a formula with regress."
                )
                if isinstance(error, TypeError) or "convert string" in str(error)
                else None
            )
    if "shape" not in str(error) or not isinstance(error, TypeError):
        return None
    arrays = {name: arrays_in(value) for name, value in named.items()}
    described = listing(f"{name} {a[0].shape}" for name, a in arrays.items() if len(a) == 1)
    return f"The arguments' shapes ({described}) do not fit: {error}"
