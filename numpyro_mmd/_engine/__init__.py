"""The engine: objectives, the start, the bandwidth and the solver, for any `Program`."""
