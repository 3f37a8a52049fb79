"""JAX and NumPyro: precision, compiled code, devices, blocks of rows, and their internals."""
