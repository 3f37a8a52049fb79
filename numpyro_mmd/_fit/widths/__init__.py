"""The factor on the default bandwidth: wider for a skewed law, narrower for near outliers."""
