"""The result of a fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
import pandas as pd

from . import kernels
from ._arrays import estimate, frozen, precise, seed_of
from ._engine.fit import Solution, solve
from ._engine.options import check_choice, check_count
from ._engine.run import Run, progress
from ._errors import listing
from ._inference.bootstrap import bootstrap
from ._inference.normal import Approximation
from ._inference.posterior import Posterior
from ._inference.review import shares
from ._inference.score import distance, kernel_scores
from ._interface import Params, Program
from ._model import calibrated_model
from ._source import Source, public_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Method = Literal["normal", "bootstrap", "nuts"]


def _by_response(program: Program, columns: Sequence[np.ndarray]) -> Any:
    """An array in the shape of the rows or, for several observed sites, a dict of them."""
    arrays = {
        public_name(site): frozen(column.reshape(response.shape))
        for response, column in zip(program.responses, columns, strict=True)
        for site in response.sites or [response.name]
    }
    return arrays if len(arrays) > 1 else arrays.popitem()[1]


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The immutable result of `MMD.run`. Its arrays are NumPy arrays in double precision."""

    _source: Source
    _arguments: tuple[tuple, dict[str, Any]]
    _solution: Solution
    _weights: list[np.ndarray]
    _flags: list[np.ndarray]
    #: False always comes with a warning that gives the cause.
    converged: bool

    @property
    def _program(self) -> Program:
        return self._solution.target.space.program

    @cached_property
    def _approximation(self) -> Approximation:
        return Approximation(self._solution)

    @cached_property
    def _posterior(self) -> Posterior:
        with jax.core.eval_context(), precise():
            return Posterior.of(
                self._solution, self._flags, self._source.options.gradient == "auto"
            )

    @cached_property
    def _estimates(self) -> np.ndarray:
        with jax.core.eval_context(), precise():
            return self._solution.target.space.constrained(self._solution.theta)

    def _as_params(self, flat: np.ndarray) -> Params:
        with precise():
            return jax.tree.map(estimate, self._solution.target.space.layout.unravel(flat))

    @property
    def params(self) -> Params:
        """The estimates by site name, on the constrained scale."""
        return self._as_params(self._estimates)

    @property
    def std_errors(self) -> Params:
        """Sandwich standard errors, like `params`. NaN, with a warning, where there is none."""
        with precise():
            return self._as_params(self._approximation.errors())

    @property
    def contamination(self) -> float:
        """The share of outliers, over all observed sites."""
        given = self._source.options.contamination
        if not isinstance(given, str):
            return float(given)
        counts = self._solution.target.space.data.weights.sum(axis=0)
        return float(np.average(shares(self._solution), weights=counts))

    @property
    def weights(self) -> Any:
        """How much each row counted, from 0 to 1. A dict by site if there are several."""
        return _by_response(self._program, self._weights)

    @property
    def outliers(self) -> Any:
        """Whether each row is an outlier, like `weights`. A masked row is not."""
        return _by_response(self._program, self._flags)

    @property
    def gradient(self) -> str | dict[str, str]:
        """The gradient route that was used. A dict by site if the sites differ."""
        routes = zip(self._program.responses, self._solution.target.loss.spec.routes, strict=True)
        names = {public_name(response.name): route.name for response, route in routes}
        return names if len(set(names.values())) > 1 else names.popitem()[1]

    @property
    def losses(self) -> np.ndarray:
        """The loss per row after each step."""
        return frozen(self._solution.losses)

    @cached_property
    def distance(self) -> float:
        """The MMD between the data and the fitted model, scaled down by the outlier share.

        For θ̂ it is that between the joint laws of X and Y. For θ̃ it is the root mean square of
        the rows' own.
        """
        with precise():
            return distance(self._solution)

    @cached_property
    def model(self) -> Callable[..., Any]:
        """A NumPyro model whose likelihood is this fit's calibrated loss, for the same data."""
        with precise():
            return calibrated_model(self._posterior, self._source.model, *self._arguments)

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Each parameter's estimate, standard error and interval, which obeys its constraint."""
        if not 0 < prob < 1:
            raise ValueError(f"prob must lie between 0 and 1; got {prob}.")
        with precise():
            lower, upper = self._approximation.intervals(prob)
            columns = {"estimate": self._estimates, "std_error": self._approximation.errors()}
            labels = self._solution.target.space.layout.labels()
        return pd.DataFrame(columns | {"lower": lower, "upper": upper}, index=labels)

    def __repr__(self) -> str:
        options, flagged = self._source.options, sum(int(flags.sum()) for flags in self._flags)
        rows = np.count_nonzero(self._solution.target.space.data.weights)
        state = "converged" if self.converged else "NOT CONVERGED"
        if self._approximation.ready:
            table = self.summary().rename(columns={"lower": "2.5%", "upper": "97.5%"})
        else:
            with precise():
                labels = self._solution.target.space.layout.labels()
            table = pd.DataFrame({"estimate": self._estimates}, index=labels)
        return (
            f"MMD fit ({options.estimator}, {self.gradient} gradient): {state}\n"
            f"{rows} rows, contamination {self.contamination:.3f}, {flagged} flagged\n\n"
            + table.to_string(float_format="{:.4g}".format, max_rows=40)
        )

    def _thetas(
        self, rng_key: jax.Array, count: int, method: Method, num_chains: int, num_warmup: int
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Draws (chains, count, p) on the unconstrained scale, and any sampler statistics."""
        check_choice("method", method, ("normal", "bootstrap", "nuts"))
        check_count("num_samples", count)
        check_count("num_chains", num_chains)
        check_count("num_warmup", num_warmup)
        rng, options = np.random.default_rng(seed_of(rng_key)), self._source.options
        if method == "nuts":
            return self._posterior.sample(
                rng_key, count, num_chains, num_warmup, options.progress_bar
            )
        if method == "normal":
            return self._approximation.draws(rng, count * num_chains)[None], {}
        with progress(options, desc="bootstrap", total=count * num_chains) as bar:
            return bootstrap(self._solution, rng, count * num_chains, bar)[None], {}

    def _draws(self, thetas: np.ndarray, derived: bool = True) -> Params:
        return self._source.draws(self._program, self._solution.target.space.data, thetas, derived)

    def get_samples(
        self,
        rng_key: jax.Array,
        num_samples: int = 1000,
        method: Method = "normal",
        *,
        num_chains: int = 1,
        num_warmup: int = 500,
    ) -> Params:
        """Draws of the parameters and deterministic sites, as `MCMC.get_samples` gives them.

        Args:
            num_samples: The number of draws per chain.
            method: ``"normal"`` draws from the sandwich approximation, ``"bootstrap"`` refits
                under Dirichlet weights, and ``"nuts"`` samples the MMD posterior.
            num_chains, num_warmup: As for `MCMC`.
        """
        with precise():
            thetas, _ = self._thetas(rng_key, num_samples, method, num_chains, num_warmup)
            return self._draws(np.concatenate(thetas))

    def predict(
        self,
        rng_key: jax.Array,
        *args: Any,
        num_samples: int = 1000,
        posterior_samples: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> dict[str, np.ndarray]:
        """Predictive draws by observed site, draws first, with the parameters' uncertainty.

        The model gets the other arguments. The parameters come from ``posterior_samples`` if
        given, and otherwise from the Normal approximation.
        """
        with precise():
            if posterior_samples is None:
                thetas, _ = self._thetas(rng_key, num_samples, "normal", 1, 1)
                posterior_samples = self._draws(thetas[0], derived=False)
            if missing := self.params.keys() - posterior_samples.keys():
                raise ValueError(f"posterior_samples lacks {listing(sorted(missing))}.")
            draws = {name: posterior_samples[name] for name in self.params}
            return self._source.predict(self._program, draws, rng_key, args, kwargs)

    def score(
        self,
        rng_key: jax.Array,
        *args: Any,
        kernel: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """The kernel score of each held-out row: a bounded counterpart of the log score.

        Higher is better. The model gets the other arguments, the observations among them. An
        automatic bandwidth comes from those observations alone, so scores of different models on
        the same rows can be compared.
        """
        kernel = kernels.Gaussian() if kernel is None else kernel
        kernels._check(kernel, "kernel")
        with precise():
            program, data = self._source.bind(args, kwargs)
            fitted = self._program
            if program.layout != fitted.layout or len(program.responses) != len(fitted.responses):
                raise ValueError(
                    "With these arguments the model has other parameters or observed sites than "
                    "it was fitted with. Pass the number of groups as an argument."
                )
            space = replace(self._solution.target.space, program=program, data=data)
            theta = space.unconstrain(self.params, self._solution.theta, check=False)
            c = 1 - shares(self._solution)
            return _by_response(program, kernel_scores(program, data, theta, c, kernel, rng_key))

    def to_arviz(
        self,
        rng_key: jax.Array | None = None,
        num_samples: int = 1000,
        method: Method = "normal",
        *,
        num_chains: int = 1,
        num_warmup: int = 500,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> Any:
        """Draws, predictions, data and row diagnostics, in what the installed ArviZ works on.

        The first arguments are those of `get_samples`. Plates name the dimensions, unless
        ``dims`` does.
        """
        from ._arviz import export  # ArviZ is slow to import.

        key, other = jax.random.split(jax.random.key(0) if rng_key is None else rng_key)
        with precise():
            thetas, stats = self._thetas(key, num_samples, method, num_chains, num_warmup)
            return export(self, thetas, stats, method, other, coords or {}, dims or {})

    def plot(self, site: str | None = None) -> "Figure":
        """Convergence, row weights, residuals against fitted values, and a quantile plot."""
        from ._plots import diagnostics

        with precise():
            return diagnostics(self, site)

    def plot_bandwidth(
        self,
        factors: Sequence[float] = (0.25, 0.5, 1, 2, 4, 8, 16),
        var_names: Sequence[str] | None = None,
    ) -> "Figure":
        """The estimates and their intervals when the bandwidth is multiplied by each factor."""
        from ._plots import bandwidth_path

        if not len(factors) or min(factors) <= 0:
            raise ValueError(f"factors must be positive numbers; got {factors}.")
        return bandwidth_path(
            self, {factor: self._widened(factor) for factor in factors}, var_names
        )

    def _widened(self, factor: float) -> "Fit":
        solution = self._solution
        with precise(), progress(self._source.options) as bar:
            data = solution.target.space.data
            run = Run(self._program, data, self._source.options, solution.seed, bar)
            refit = solve(run, factor)
        return replace(self, _solution=refit, converged=refit.failure is None)
