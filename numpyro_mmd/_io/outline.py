"""Values as an outline for JSON beside plain arrays. Reading one builds only the listed types."""

import dataclasses
import datetime
import decimal
import importlib
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from .._jax.devices import fetch
from .._jax.keys import THREEFRY
from .._kernels.kernels import Cauchy, Gaussian, Laplace, Matern, Warped
from . import frames

#: A saved fit: values by group and name, as docs/format.md lists them.
Contents = dict[str, dict[str, Any]]

#: The public kernels, which a file holds by their names and arguments.
_KERNELS: dict[type, str] = {k: k.__name__ for k in (Gaussian, Laplace, Cauchy, Matern, Warped)}
#: Values that a database gives, which a file holds as text.
_SPELT = {decimal.Decimal: "decimal", uuid.UUID: "uuid", datetime.time: "clock", bytes: "bytes"}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": frozenset}


class HoldsCode(TypeError):
    """The value is a function, or an object of the user's own class."""


class Code:
    """Stands for a value that the file could not hold, and that `load` must be given."""


def _array(values: Any, dtype: str, shape: list[int]) -> np.ndarray:
    kind = np.dtype(dtype)
    if kind.hasobject:
        return np.fromiter(values, object, len(values)).reshape(shape)
    return np.asarray(values).astype(kind).reshape(shape)


BUILDERS: dict[str, Callable[..., Any]] = {
    **{name: kind for kind, name in _KERNELS.items()},
    **frames.BUILDERS,
    "array": _array,
    "scalar": lambda array: array[()],
    "masked": np.ma.MaskedArray,
    "key": partial(jax.random.wrap_key_data, impl=THREEFRY),
    "mapping": lambda keys, values: dict(zip(keys, values, strict=True)),
    "sparse": lambda parts, shape: sparse.csr_array(parts, shape),
    "date": lambda text: datetime.date.fromisoformat(text),
    "time": lambda text: pd.Timestamp(text),
    "clock": lambda text: datetime.time.fromisoformat(text),
    "decimal": lambda text: decimal.Decimal(text),
    "uuid": lambda text: uuid.UUID(text),
    "bytes": lambda text: bytes.fromhex(text),
    "missing": lambda: pd.NA,
    "polars frame": lambda data: importlib.import_module("polars").DataFrame(data),
    "polars series": lambda name, data: importlib.import_module("polars").Series(name, data),
}


def _apart(value: Any) -> tuple[str, dict[str, Any]]:
    """The name of its builder, and the builder's arguments."""
    if name := _KERNELS.get(type(value)):
        return name, {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    if found := frames.apart(value):
        return found
    if type(value).__module__.startswith("polars."):
        if hasattr(value, "columns"):
            return "polars frame", {"data": {column.name: column for column in value}}
        return "polars series", {"name": value.name, "data": value.to_numpy()}
    if isinstance(value, Mapping):
        return "mapping", {"keys": list(value), "values": list(value.values())}
    if isinstance(value, sparse.sparray):
        matrix = sparse.csr_array(value)
        return "sparse", {
            "parts": (matrix.data, matrix.indices, matrix.indptr),
            "shape": matrix.shape,
        }
    if isinstance(value, datetime.date):
        return "time" if hasattr(value, "hour") else "date", {"text": value.isoformat()}
    if kind := _SPELT.get(type(value)):
        return kind, {"text": value.hex() if kind == "bytes" else str(value)}
    if value is pd.NA:
        return "missing", {}
    if isinstance(value, np.generic):
        return "scalar", {"array": np.asarray(value)}
    if isinstance(value, np.ma.MaskedArray):
        return "masked", {"data": value.data, "mask": np.ma.getmaskarray(value)}
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        impl = str(jax.random.key_impl(value))
        return "key", {"key_bits_array": jax.random.key_data(value), "impl": impl}
    raise HoldsCode(type(value).__name__)


def _is_array(value: Any) -> bool:
    special = isinstance(value, np.ma.MaskedArray | np.generic) or frames.apart(value)
    if special or type(value).__module__.startswith("polars."):
        return False
    return hasattr(value, "__array__") and not str(getattr(value, "dtype", "")).startswith("key")


def outline(value: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """Numeric arrays are added to ``arrays``, under names that begin with ``path``."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple, set, frozenset):
        kind = type(value).__name__.removeprefix("frozen")
        return [kind, [outline(entry, f"{path}.{k}", arrays) for k, entry in enumerate(value)]]
    if not _is_array(value):
        kind, parts = _apart(value)
        return [kind, {name: outline(p, f"{path}.{name}", arrays) for name, p in parts.items()}]
    array = fetch([value])[0] if isinstance(value, jax.Array) else np.asarray(value)
    dtype, values = array.dtype, ["variable", path]
    if dtype.kind in "OU" or not array.size:
        values = outline(array.ravel().tolist(), path, arrays)
    elif dtype.kind in "biufmM":
        wider = {"b": np.int8, "m": np.int64, "M": np.int64}.get(dtype.kind, dtype)
        arrays[path] = array.astype(np.float32 if dtype == np.float16 else wider)
    else:
        raise HoldsCode(str(dtype))
    return ["array", {"values": values, "dtype": dtype.str, "shape": ["list", list(array.shape)]}]


def built(
    node: Any,
    arrays: Mapping[str, np.ndarray],
    builders: Mapping[str, Callable[..., Any]] = BUILDERS,
) -> Any:
    """The inverse of `outline`."""
    if not isinstance(node, list):
        return node
    kind, parts = node
    if kind == "code":
        return Code()
    if kind == "variable":
        return arrays[parts]
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](built(part, arrays, builders) for part in parts)
    return builders[kind](**{name: built(part, arrays, builders) for name, part in parts.items()})
