"""Kernels on the response and on the covariates.

A kernel is called on two points, each a number or a vector, and returns a number. The built-in
ones also broadcast over leading axes, the last axis holding the coordinates. Left without a
bandwidth, a kernel gets one from the model's own spread.
"""

from ._kernels.kernels import Cauchy, Gaussian, Laplace, Matern, Radial, Warped

__all__ = ["Cauchy", "Gaussian", "Laplace", "Matern", "Radial", "Warped"]
