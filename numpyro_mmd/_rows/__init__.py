"""Evaluating the rows' laws, through the interface in `laws`."""
