"""What the engine knows of a model: its program, data, predictors and their Jacobian."""
