"""The stages of a fit, in the order of `pipeline`. None asks what kind of model it has."""
