"""Sines and cosines as polynomials, which XLA vectorises. Its own take eight times as long."""

import math

import jax
import jax.numpy as jnp

from .._core.types import Array

#: Terms of the Taylor series. The error is below 2e-13 for abs(x) <= π.
_TERMS = 12


@jax.custom_jvp
@jax.jit
def sin(x: Array) -> jax.Array:
    x = x - 2 * math.pi * jnp.floor(x / (2 * math.pi) + 0.5)
    square, series = x * x, jnp.zeros(())
    for k in reversed(range(_TERMS)):
        series = series * square + (-1) ** k / math.factorial(2 * k + 1)
    return series * x


def cos(x: Array) -> jax.Array:
    return sin(x + math.pi / 2)


sin.defjvp(lambda primals, tangents: (sin(*primals), cos(*primals) * tangents[0]))
