"""The scope in which all of the package's JAX code runs: double precision, whatever the caller's.

JAX converts a NumPy array to the current precision once, and reuses the result for as long as any
trace holds it, even in the other precision. An array that a model closes over would so crash the
caller's NUTS or the fit, whichever came second. So no conversion may be held on entering or
leaving the scope. Our own arrays avoid the problem by reaching JAX as new views.
"""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from .._base.errors import warn
from .cache import forget_all
from .internals import has_live_source, numpy_constants
from .jaxprs import trace

#: NumPyro keeps one stack of handlers for all threads, so only one of them may run a model.
_ONE_AT_A_TIME = threading.RLock()


class _Scope(NamedTuple):
    converted: list[np.ndarray]  #: JAX's double-precision conversions of the user's arrays
    models: list[Any]  #: those that have been through `first_trace`


#: None outside `precise`, and inside it if the caller works in double precision too.
_SCOPE: ContextVar[_Scope | None] = ContextVar("scope", default=None)


def _release(conversions: list[np.ndarray]) -> bool:
    """Empty the list, and make JAX forget its arrays. False if a trace in use still holds one."""
    references = [weakref.ref(array) for array in conversions]
    conversions.clear()
    young = partial(gc.collect, 1)
    for free in (young, gc.collect, jax.clear_caches, gc.collect, forget_all, gc.collect):
        if any(reference() is not None for reference in references):
            free()
    return all(reference() is None for reference in references)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _one_blas_thread() -> AbstractContextManager:
    """Idle BLAS threads spin, and would take the cores from XLA's between our small products."""
    return _thread_pools().limit(limits=1, user_api="blas")


@contextmanager
def precise() -> Iterator[None]:
    """Double precision, for this scope alone. Trial steps overflow, and are checked for that."""
    scope = _Scope([], [])
    token = _SCOPE.set(_SCOPE.get() if jax.enable_x64.value else scope)
    with _ONE_AT_A_TIME, _one_blas_thread(), jax.enable_x64(True), np.errstate(all="ignore"):
        try:
            yield
        finally:
            _SCOPE.reset(token)
            _release(scope.converted)


def is_first_run(model: Any) -> bool:
    """True once in each scope for each model, which must then go through `first_trace`."""
    if (scope := _SCOPE.get()) is None or any(model is known for known in scope.models):
        return False
    scope.models.append(model)
    return True


def _of_width(traced: Any, num_bytes: int) -> list[np.ndarray]:
    return [array for array in numpy_constants(traced.jaxpr) if array.itemsize == num_bytes]


def first_trace(function: Callable[..., Any], *args: Any) -> Any:
    """A `trace` that tells `precise` of its arrays. The user's code passes through here first."""
    if (scope := _SCOPE.get()) is None:
        return trace(function, *args)
    try:
        found = trace(function, *args)
        single = _of_width(found, 4)
    except TypeError:  # Perhaps a clash of dtypes, which single precision would not have.
        single = []
        quiet = warnings.catch_warnings(action="ignore")  # JAX would warn of each 64-bit type.
        with jax.enable_x64(False), quiet, suppress(TypeError, OverflowError):
            single = _of_width(trace(function, *args), 4)
        if not single:
            raise
    if single:
        found = None
        if not _release(single):
            warn(
                "The model closes over a NumPy array that an unfinished JAX trace holds in single "
                "precision. Pass the array as an argument, or call numpyro.enable_x64() first."
            )
        found = trace(function, *args)
    scope.converted.extend(a for a in _of_width(found, 8) if a.ndim or has_live_source(a))
    return found
