"""One fit from top to bottom: its pipeline, its estimate and its checks."""
