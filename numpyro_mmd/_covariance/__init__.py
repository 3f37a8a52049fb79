"""The rows' scores, the loss's curvature, and the sandwich that they make."""
