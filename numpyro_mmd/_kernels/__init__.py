"""The mathematics of the paper, as pure JAX functions. Equation numbers are the preprint's.

Pierre Alquier and Mathieu Gerber (2024). Universal robust regression via maximum mean discrepancy.
Biometrika 111(1), 71. doi:10.1093/biomet/asad031, arXiv:2006.00840.
"""
