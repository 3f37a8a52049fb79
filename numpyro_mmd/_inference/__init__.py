"""Uncertainty and diagnostics for a finished fit."""
