"""Fitting a sampler that has no density, from its draws alone.

Each row's expected kernel features are smooth in theta even where its draws are not. So they are
tabulated near one theta, with their slopes, and the engine works on that table: an `Emulator`.

1. Search from the first guess on a few draws: by sweeps if it is far off, then Gauss-Newton steps.
2. Choose the leverage weights and the bandwidth, on more.
3. Tabulate at the fit, on many.

The fit solves ``Σ slopeᵢ · (c meanᵢ - featuresᵢ) = 0``. That sum has a mean of 0 at the truth
whatever the slopes are, so their errors cost a little efficiency and add no bias.
"""
