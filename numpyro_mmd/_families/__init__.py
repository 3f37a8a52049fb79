"""The families with closed forms, as functions of the rows' predictors η.

Each is written once. It runs under NumPy for rows on the host, and under JAX in compiled code.
"""

from . import closed  # noqa: F401  Its families name their distributions as they are defined.
