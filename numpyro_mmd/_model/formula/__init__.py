"""From a formula and a data frame to an ordinary NumPyro model and its arguments."""
