"""The front door: `MMD`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import jax

from . import kernels
from ._arguments import as_arrays
from ._arrays import precise, seed_of
from ._engine.calibration import calibrate
from ._engine.fit import solve
from ._engine.options import Options
from ._engine.run import Run, progress
from ._errors import warn
from ._inference.outliers import row_weights
from ._inference.review import review
from ._objective import Objective
from ._result import Fit
from ._simulator import Simulator
from ._source import Source


class MMD:
    """Robust estimation by minimum maximum mean discrepancy. The defaults need no tuning.

    Args:
        model: An ordinary NumPyro model, or a `Simulator`.
        estimator: ``"tilde"``, the paper's eq. (3), or ``"hat"``, its eq. (2).
        kernel: The kernel on the response. With a bandwidth, it is used exactly as given.
            Without one, each row's bandwidth comes from the model's spread.
        covariate_kernel: For ``"hat"``, the kernel on X. With a bandwidth, it is applied to the
            covariates as they are; otherwise to robustly standardised ones.
        covariates: For ``"hat"``, the names of the arguments that form X.
        num_heavy_pairs: For ``"hat"``, the paper's M₁: how many pairs are always summed.
        num_sampled_pairs: For ``"hat"``, the paper's M₂: how many are sampled at each step.
        contamination: The share of outliers, estimated or fixed. 0 gives the paper's objective.
        gradient: The route to the gradient. One that would be biased is refused.
        use_priors: Whether ``sample`` sites keep their priors.
        marginalize: The latent sites to simulate per row. By default, those with a value per row.
        init_params: Start here, and skip the search for a start.
        optim: A NumPyro or Optax optimiser to use instead of the built-in solver.
        batch_size: The most rows to work on at once. With ``optim``, the size of a minibatch.
        max_steps: The most steps that the solver may take.
        progress_bar: Whether to show one once a fit has taken a few seconds.
    """

    def __init__(
        self,
        model: Callable[..., Any] | Simulator,
        *,
        estimator: Literal["tilde", "hat"] = "tilde",
        kernel: Callable[..., Any] | None = None,
        covariate_kernel: Callable[..., Any] | None = None,
        covariates: Sequence[str] | None = None,
        num_heavy_pairs: int | None = None,
        num_sampled_pairs: int | None = None,
        contamination: float | Literal["auto"] = "auto",
        gradient: Literal["auto", "exact", "pathwise", "score"] = "auto",
        use_priors: bool = True,
        marginalize: Collection[str] | None = None,
        init_params: Mapping[str, Any] | None = None,
        optim: Any = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        progress_bar: bool = True,
    ) -> None:
        if not (callable(model) or isinstance(model, Simulator)):
            raise ValueError(f"model must be a NumPyro model or a Simulator; got {model!r}.")
        if isinstance(model, Simulator) and marginalize is not None:
            raise ValueError("marginalize names a NumPyro model's sites; a Simulator has none.")
        # Handlers copy a function's attributes, so make sure that this one is its own.
        decorated, original = getattr(model, "_undecorated", (None, model))
        options = Options(
            estimator=estimator,
            kernel=kernels.Gaussian() if kernel is None else kernel,
            covariate_kernel=covariate_kernel,
            covariates=[covariates] if isinstance(covariates, str) else covariates,
            num_heavy_pairs=num_heavy_pairs,
            num_sampled_pairs=num_sampled_pairs,
            contamination=contamination,
            gradient=gradient,
            use_priors=use_priors,
            marginalize=[marginalize] if isinstance(marginalize, str) else marginalize,
            init_params=init_params,
            optim=optim,
            batch_size=batch_size,
            max_steps=max_steps,
            progress_bar=progress_bar,
        )
        self._source = Source(original if decorated is model else model, options)

    def run(self, rng_key: jax.Array, *args: Any, **kwargs: Any) -> Fit:
        """Fit the model, which gets every argument after the key."""
        return self._fit(rng_key, args, kwargs)

    def objective(self, rng_key: jax.Array, *args: Any, **kwargs: Any) -> Objective:
        """The loss that `run` would minimise, with its bandwidths set and its robust start."""
        seed, options = seed_of(rng_key), self._source.options
        with precise(), progress(options) as bar:
            target, theta, *_ = calibrate(Run(*self._source.bind(args, kwargs), options, seed, bar))
        return Objective(target, theta)

    def _fit(
        self, rng_key: jax.Array, args: tuple, kwargs: dict[str, Any], for_sampling: bool = False
    ) -> Fit:
        seed, options = seed_of(rng_key), self._source.options
        with precise(), progress(options) as bar:
            program, data = self._source.bind(args, kwargs)
            solution = solve(Run(program, data, options, seed, bar))
            converged, problems = review(solution, for_sampling)
            for problem in problems:
                warn(problem)
            arguments = (
                (args, kwargs) if program.template.form == "raw" else as_arrays((args, kwargs))
            )
            return Fit(self._source, arguments, solution, *row_weights(solution), converged)
