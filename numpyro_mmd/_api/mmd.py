"""The front door: `MMD`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import jax

from .._base.errors import warn
from .._base.types import Arguments, Array
from .._fit import pipeline
from .._fit.checks import warnings_of
from .._jax.devices import seed_of
from .._jax.precision import precise
from .._kernels.kernels import Gaussian
from .._model.arguments import kept
from .._model.simulator import Simulator
from .._model.source import Source, undecorated
from .._objective.algebra import make_problem
from .._objective.context import run_context
from .._objective.options import Options
from .._record import FitRecord
from .fit import Fit
from .objective import Objective


class MMD:
    """Robust estimation by minimum maximum mean discrepancy. The defaults need no tuning.

    Args:
        model: An ordinary NumPyro model, or a `Simulator`.
        estimator: ``"tilde"``, the paper's eq. (3), or ``"hat"``, its eq. (2).
        kernel: The kernel on the response, by default `Gaussian`. With a bandwidth, it is used
            exactly as given. Without one, each row's bandwidth comes from the model's spread.
        covariate_kernel: For ``"hat"``, the kernel on X. With a bandwidth, it is applied to the
            covariates as they are; otherwise to robustly standardised ones.
        covariates: For ``"hat"``, the names of the arguments that form X.
        num_heavy_pairs: For ``"hat"``, the paper's M₁: how many pairs are always summed.
        num_sampled_pairs: For ``"hat"``, the paper's M₂: how many are sampled at each step.
        contamination: The share of outliers, estimated or fixed. 0 gives the paper's objective,
            and sets no row aside.
        gradient: The route to the gradient. One that would be biased is refused.
            ``"difference"`` needs only draws, and ``"auto"`` falls back to it.
        use_priors: Whether ``sample`` sites keep their priors.
        marginalize: The latent sites to simulate per row. By default, those with a value per row;
            ``[]`` estimates them all.
        init_params: Constrained values to start from. They replace the random subsets or, if the
            objective is fixed, the whole search for a start.
        optim: A NumPyro or Optax optimiser to use instead of the built-in solver.
        batch_size: The most rows to work on at once. With ``optim``, the size of a minibatch.
        max_steps: The most steps from the calibrated start: by default 1,000, or 10,000 with
            ``optim`` or for a network without a prior, or 9,000 in a variational fit.
        progress_bar: Whether to show one once a fit has taken five seconds.
        adaptive: Whether to choose the bandwidth and the leverage weights from the data. ``False``
            gives the fixed automatic bandwidth, and no leverage weights. A kernel that is given
            with a bandwidth is never adapted.
        weighting: What an observed site's ``scale`` means: ``"frequency"`` for repeated rows, or
            ``"sampling"`` for survey weights, in any unit.
        screening: What happens to suspect covariates: ``"auto"`` sets aside the clearly wrong,
            ``"eager"`` also the doubtful, and ``"off"`` none. ``adaptive=False`` implies ``"off"``.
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
        gradient: Literal["auto", "exact", "pathwise", "score", "difference"] = "auto",
        use_priors: bool = True,
        marginalize: Collection[str] | None = None,
        init_params: Mapping[str, Any] | None = None,
        optim: Any = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        progress_bar: bool = True,
        adaptive: bool = True,
        weighting: Literal["frequency", "sampling"] = "frequency",
        screening: Literal["auto", "eager", "off"] = "auto",
    ) -> None:
        if not (callable(model) or isinstance(model, Simulator)):
            raise ValueError(f"model must be a NumPyro model or a Simulator; got {model!r}.")
        if isinstance(model, Simulator) and marginalize is not None:
            raise ValueError("marginalize names a NumPyro model's sites; a Simulator has none.")
        options = Options(
            estimator=estimator,
            kernel=Gaussian() if kernel is None else kernel,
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
            adaptive=adaptive,
            weighting=weighting,
            screening=screening,
        )
        self._source = Source(undecorated(model), options.marginalize, use_priors, weighting)
        self._options = options

    def run(self, rng_key: jax.Array, *args: Any, **kwargs: Any) -> Fit:
        """A `Fit` of the model, which gets every later argument. The same key gives the same."""
        return Fit(record_of(self, rng_key, (args, kwargs), for_sampling=False))

    def objective(self, rng_key: jax.Array, *args: Any, **kwargs: Any) -> Objective:
        """The `Objective` that `run` would minimise, with its bandwidths and its robust start."""
        with precise(), run_context(self._options, seed_of(rng_key)) as context:
            program, data = self._source.bind(kept((args, kwargs)))
            problem = make_problem(program, data, self._options.batch_size)
            state = pipeline.calibrate(problem, context._replace(for_objective=True))
            return Objective._of(state)


def record_of(mmd: MMD, rng_key: Array, arguments: Arguments, *, for_sampling: bool) -> FitRecord:
    """One fit, with the warnings that it calls for."""
    return with_warnings(unchecked(mmd, rng_key, arguments), for_sampling=for_sampling)


def unchecked(mmd: MMD, rng_key: Array, arguments: Arguments) -> FitRecord:
    with precise():
        return FitRecord.run(mmd._source, mmd._options, arguments, seed_of(rng_key))


def with_warnings(record: FitRecord, *, for_sampling: bool) -> FitRecord:
    with precise():
        for problem in warnings_of(record.fitted, for_sampling=for_sampling):
            warn(problem)
    return record
