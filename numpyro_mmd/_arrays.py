"""The arrays that a fit hands out. Users' pickles name this module, so it must not move."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ._jax.internals import is_traced


def frozen(array: ArrayLike) -> np.ndarray:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


class _Estimate(np.ndarray):
    """A NumPy array that a model can treat as a JAX one.

    Estimates stay in NumPy because JAX mishandles double precision once x64 is off again.
    """

    def __getitem__(self, index: Any) -> Any:
        traced = is_traced(*jax.tree.leaves(index))
        return (jnp.asarray(np.asarray(self)) if traced else np.asarray(self))[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    @property
    def at(self) -> Any:
        return jnp.asarray(np.asarray(self)).at


def estimate(array: np.ndarray) -> np.ndarray:
    return frozen(array).view(_Estimate) if array.ndim else frozen(array)
