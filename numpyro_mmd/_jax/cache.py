"""The one cache of compiled code."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, wraps
from typing import Any, Generic, TypeVar, cast

import jax
import numpy as np

from .internals import is_traced
from .jaxprs import executable

#: A compiled function takes some 1.5 MB and 20 memory maps. Exceeding the system's
#: limit on maps is fatal, so beyond this number the least recently used function is dropped.
MOST_FUNCTIONS = 256
#: Makes the scope of a function's first call, so that a progress bar can say why it waits.
WHILE_COMPILING: ContextVar[Callable[[], AbstractContextManager]] = ContextVar(
    "while_compiling", default=nullcontext
)
#: The settings of JAX that change what compiled code computes, or where.
_SETTINGS = (
    "jax_enable_x64",
    "jax_default_device",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Keyed(Generic[_Value]):
    """A static argument that is compared by its key, which stands for what it computes."""

    value: _Value = field(compare=False)
    key: Hashable


@lru_cache(maxsize=MOST_FUNCTIONS)
def _slot(key: Hashable) -> list[Callable[..., Any]]:
    """Holds the code for this key, and is empty until that is compiled."""
    return []


def forget_all() -> None:
    _slot.cache_clear()


def _signature(leaf: Any) -> Hashable:
    if type(leaf) is np.ndarray:
        return leaf.shape, leaf.dtype
    return jax.typeof(leaf), leaf.sharding if getattr(leaf, "committed", False) else None


def compiled(static: int = 1) -> Callable[[_Function], _Function]:
    """`jax.jit` with a bound on what it keeps. The first ``static`` arguments are static.

    Only the static arguments of the current call are ever traced: an equal one from an earlier
    call may read a global variable that has changed since. For concrete arrays the executable is
    kept without its trace, and NumPy arrays are passed as new views (see `precision`).
    """

    def decorate(function: _Function) -> _Function:
        def new(fixed: tuple, arrays: tuple, *, traced: bool) -> Callable[..., Any]:
            # JAX keeps traces for as long as the function lives, hence a new one.
            named = wraps(function, updated=())
            if traced:
                return jax.jit(named(lambda *a: function(*a)), static_argnums=range(static))
            return executable(named(lambda *a: function(*fixed, *a)), *arrays)

        @wraps(function)
        def call(*args: Any) -> Any:
            leaves, tree = jax.tree.flatten(args[static:])
            leaves = [leaf.view() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
            fixed, arrays = args[:static], jax.tree.unflatten(tree, leaves)
            traced = is_traced(*leaves)
            slot = _slot((
                function,
                tuple(each.key if isinstance(each, Keyed) else each for each in fixed),
                tree,
                traced,
                tuple(np.shape(leaf) if traced else _signature(leaf) for leaf in leaves),
                tuple(getattr(jax.config, name) for name in _SETTINGS),
            ))  # fmt: skip
            with nullcontext() if slot else WHILE_COMPILING.get()():
                if not slot:
                    slot.append(new(fixed, arrays, traced=traced))
                return slot[0](*fixed, *arrays) if traced else slot[0](*arrays)

        return cast(_Function, call)

    return decorate
