"""The stages of a fit, which are the same for every kind of model."""
