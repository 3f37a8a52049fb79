"""The families with closed forms, as functions of the rows' predictors η.

Each is written once. It runs under NumPy for rows on the host, and under JAX in compiled code.
"""
