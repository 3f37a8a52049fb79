"""Turning what the user wrote, a NumPyro model or a `Simulator`, into a `Program` and `Data`."""
