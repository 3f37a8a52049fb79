"""What a function computes, in a form that can be compared.

Compiled code is cached under this. Were it cached under the function alone, a model that reads a
global variable would go on using that variable's first value.
"""

import hashlib
import numbers
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .internals import is_literal, is_opaque, recursion_length
from .precision import first_trace

ROUNDING = 1e-9
_RECURSION = "carries a state for this many steps"
_OPAQUE = "calls Python code that the trace does not show"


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


def _constant(value: Any) -> Iterator[Any]:
    """An array of one repeated value becomes that value, so that it compares across sizes."""
    yield from np.shape(value)
    plain = not isinstance(value, jax.Array) or jnp.issubdtype(value.dtype, jnp.number)
    flat = np.ravel(np.asarray(value)) if plain else np.zeros(0)
    yield flat[0].item() if flat.size and (flat == flat[0]).all() else digest(value)


def _tokens(value: Any, *, with_values: bool = True) -> Iterator[Any]:
    """A jaxpr or one of its parameters as numbers and strings, with all nested constants."""
    if hasattr(value, "eqns"):
        for constant in getattr(value, "consts", ()) if with_values else ():
            yield from _constant(constant)
        jaxpr, names = getattr(value, "jaxpr", value), dict[Any, str]()

        def variables(group: Any) -> Iterator[Any]:
            for variable in group:
                if is_literal(variable):
                    yield from _constant(variable.val)
                else:
                    yield names.setdefault(variable, f"v{len(names)}")
                yield from getattr(variable.aval, "shape", ())
                yield getattr(variable.aval, "dtype", None)

        yield from variables([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            yield _OPAQUE if is_opaque(equation) else equation.primitive.name
            if steps := recursion_length(equation):
                yield from (_RECURSION, steps)
            yield from variables([*equation.invars, *equation.outvars])
            yield from _tokens(list(equation.params.values()))
        yield from variables(jaxpr.outvars)
    elif isinstance(value, tuple | list):
        yield "("
        for entry in value:
            yield from _tokens(entry)
        yield ")"
    elif isinstance(value, numbers.Real | str | None):
        yield value
    elif isinstance(value, np.ndarray | jax.Array):
        yield from _constant(value)
    else:
        yield "function" if callable(value) else re.sub("0x[0-9a-f]+", "", str(value))


@dataclass(frozen=True)
class Fingerprint:
    """Equal fingerprints may share compiled code."""

    tokens: tuple = field(compare=False, repr=False)
    text: str  #: a hash of the tokens
    #: Python objects that the code depends on. What cannot be read gets one that equals no other.
    identity: Hashable

    @property
    def recursions(self) -> list[int]:
        """The lengths of its loops that carry a state."""
        return [steps for token, steps in pairwise(self.tokens) if token is _RECURSION]

    def agrees_across_sizes(self, other: "Fingerprint", size: int, other_size: int) -> bool:
        """Whether two traces differ only in their number of rows."""

        def agree(a: Any, b: Any) -> bool:
            if not (isinstance(a, numbers.Real) and isinstance(b, numbers.Real)):
                return bool(a == b)
            if a != a and b != b:  # NaN, which many functions return outside their domain.
                return True
            return a == b or a - size == b - other_size or a * other_size == b * size

        same_length = len(self.tokens) == len(other.tokens)
        return same_length and all(map(agree, self.tokens, other.tokens))


def of_jaxpr(
    jaxpr: Any, notes: Any = (), identity: Hashable = (), *, with_values: bool = True
) -> Fingerprint:
    """``notes`` are further numbers and strings that must agree.

    Leave out the values of the jaxpr's own constants if they will be passed as arguments.
    """
    tokens = (*_tokens(jaxpr, with_values=with_values), *_tokens(notes))
    unreadable = any(token is _OPAQUE for token in tokens)
    return Fingerprint(tokens, digest(repr(tokens)), object() if unreadable else identity)


def fingerprint(function: Callable[..., Any], *args: Any, identity: Hashable = ()) -> Fingerprint:
    return of_jaxpr(first_trace(function, *args).jaxpr, identity=identity)


def abstract(tree: Any) -> Any:
    """In the types that JAX would give the arrays in the current precision."""
    dtype = partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, dtype(a.dtype)), tree)


def agree(first: Any, second: Any) -> bool:
    """Whether two trees of arrays differ by no more than the order of a sum could explain."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(
        a.shape == b.shape and np.allclose(a, b, rtol=ROUNDING, atol=0, equal_nan=True)
        for a, b in pairs
    )
