"""Minimising an objective: by L-BFGS, or by an optimiser that the user gives."""
