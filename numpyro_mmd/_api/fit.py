"""The result of a fit."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd

from .._analysis import effects
from .._analysis.effects import WaldTest
from .._analysis.goodness import FitTest, goodness_of_fit
from .._analysis.residuals import residuals
from .._arrays import estimate, frozen
from .._base.errors import listing
from .._base.types import Params
from .._inference import draws
from .._inference.score import distance
from .._jax.devices import seed_of
from .._jax.keys import seeded_key
from .._jax.precision import precise
from .._kernels.kernels import Gaussian, check_kernel
from .._record import FitRecord
from .._stages.screening.report import Suspect
from . import formulas, new_data, report, sampling
from .calibrated import CalibratedModel
from .new_data import ByRow
from .sampling import Method

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The immutable result of `MMD.run`. Its arrays are NumPy arrays in double precision."""

    _record: FitRecord

    def __reduce__(self) -> tuple:
        return Fit, (self._record,)

    def _by_row(self, columns: Sequence[np.ndarray]) -> ByRow:
        problem = self._record.fitted.problem
        return self._indexed(new_data.by_response(problem.program, problem.data, columns))

    def _indexed(self, values: ByRow) -> ByRow:
        design = self._record.design
        return values if design is None else pd.Series(values, design.index, name=design.site)

    def _as_params(self, flat: np.ndarray) -> Params:
        with precise():
            return jax.tree.map(estimate, self._record.fitted.problem.space.layout.unravel(flat))

    @property
    def converged(self) -> bool:
        """False always comes with a warning that gives the cause."""
        return self._record.fitted.outcome.converged

    @property
    def checks(self) -> pd.DataFrame:
        """Each check's ``status``, which is passed, failed or skipped, and its ``detail``.

        Every fit lists the same checks in the same order. A failure's detail is its warning.
        """
        table = pd.DataFrame(self._record.estimate.checks, columns=["check", "status", "detail"])
        return table.set_index("check")

    @property
    def params(self) -> Params:
        """The estimates by site name, on the constrained scale.

        One that is known to be wrong is NaN, and a failed check gives the remedy.
        """
        return self._as_params(self._record.reported)

    @property
    def std_errors(self) -> Params:
        """Sandwich standard errors, like `params`. NaN, with a warning, where there is none."""
        with precise():
            return self._as_params(self._record.approximation.errors())

    @property
    def contamination(self) -> float:
        """The share of outliers, over all observed sites."""
        return self._record.contamination

    @property
    def weights(self) -> ByRow:
        """How much each row counted, from 0 to 1. A dict by site if there are several."""
        return self._by_row(self._record.estimate.weights)

    @property
    def leverage_weights(self) -> ByRow:
        """The factor that each row's covariates alone earned it, like `weights`, which includes it.

        It is 0 for a row that was set aside for its covariates, and 1 elsewhere.
        """
        weights, data = self._record.estimate.leverage_weights, self._record.fitted.problem.data
        return self._by_row([weights[: len(y), t] for t, y in enumerate(data.y)])

    @property
    def suspect_covariates(self) -> pd.DataFrame:
        """A line for each interval of a covariate whose values may be wrong.

        It has the ``covariate``, its ``lower`` and ``upper`` values, the number of ``rows``,
        whether they were ``set_aside``, and ``shift``: how many standard errors the opposite
        decision moves an estimate, at most. Each takes a refit, on first use. It is NaN for a value
        whose distance decided.
        """
        table = pd.DataFrame(self._record.suspects, columns=Suspect._fields)
        return table.astype(Suspect.__annotations__)

    @property
    def outliers(self) -> ByRow:
        """Whether each row is an outlier, like `weights`. A masked row is not."""
        return self._by_row(self._record.estimate.flags)

    @property
    def outlying_groups(self) -> dict[str, np.ndarray]:
        """Whether each group is an outlier, by the site of each set of group effects.

        Such a group keeps its own effect, which says nothing of the others' mean or scale.
        """
        levels = self._record.estimate.random_effects
        flags = {
            site: frozen(groups) for site, groups in (levels.outlying if levels else {}).items()
        }
        for term in self._record.design.groups if self._record.design and levels else ():
            own = flags[term.site].reshape(len(term.levels), -1).any(axis=1)
            flags[term.site] = pd.Series(own, term.names)
        return flags | {site.removesuffix("_decentered"): groups for site, groups in flags.items()}

    @property
    def gradient(self) -> str | dict[str, str]:
        """The gradient route that was used. A dict by site if the sites differ."""
        return report.route_of(self._record)

    @property
    def losses(self) -> np.ndarray:
        """The loss per row after each step."""
        return frozen(self._record.estimate.losses)

    @cached_property
    def distance(self) -> float:
        """The MMD between the data and the fitted model, scaled down by the outlier share.

        For θ̂ it is that between the joint laws of X and Y. For θ̃ it is the root mean square of
        the rows' own.
        """
        with self._record.live() as fitted:
            return distance(fitted)

    @cached_property
    def model(self) -> Callable[..., Any]:
        """A NumPyro model whose likelihood is this fit's calibrated loss, for the same data."""
        if self._record.clusters is not None:
            raise ValueError(
                "fit.model takes the rows as independent. For draws that allow for the clusters, "
                'use get_samples(rng_key, method="nuts").'
            )
        self._record.posterior  # noqa: B018  A fit with no posterior is refused now.
        return CalibratedModel(self._record)

    @cached_property
    def fitted(self) -> ByRow:
        """`expected` at the fitted rows."""
        args, kwargs = ((), {}) if self._record.design else self._record.arguments
        return self.expected(*args, **kwargs)

    @cached_property
    def residuals(self) -> ByRow:
        """Quantile residuals, which are standard Normal if the model is right.

        They have the response's shape, and are NaN where a row is masked. Those of discrete or
        censored rows are randomised, under the fit's own key.
        """
        with self._record.live() as fitted:
            return self._indexed(new_data.by_site(residuals(fitted.problem, fitted.estimate)))

    def summary(
        self, prob: float = 0.95, labels: Mapping[str, Any] | None = None, *, tests: bool = False
    ) -> pd.DataFrame:
        """A DataFrame of ``estimate``, ``std_error``, ``lower`` and ``upper`` by parameter.

        Args:
            prob: The interval's probability. It obeys the parameter's constraint.
            labels: Names for a site's entries, such as ``{"beta": X.columns}``; for a matrix, a
                list for each axis. A deterministic site that is named is added to the table.
            tests: Whether to add each coefficient's ``statistic`` and ``pvalue`` against 0.
        """
        return report.summary(self._record, prob, labels, tests=tests)

    @cached_property
    def _versus_mle(self) -> pd.DataFrame:
        return report.versus_mle(self._record)

    def versus_mle(self) -> pd.DataFrame:
        """The ``robust`` estimates beside the ``mle`` on all rows, named as in the print-out.

        The ``shift`` is robust less mle, in the robust fit's standard errors. Both fits have the
        same priors, if the model has any.
        """
        return self._versus_mle[["robust", "mle", "shift"]].copy()

    def plot_versus_mle(self) -> "Figure":
        """A Matplotlib figure of both fits' 95% intervals, for the parameters that differ most."""
        from .._io.plots import two_fits

        ends = self.summary()[["lower", "upper"]].set_axis(self._versus_mle.index)
        table = self._versus_mle.assign(**ends)
        return two_fits(table[~report.is_an_effect(self._record)])

    def marginal_effects(self, prob: float = 0.95, *, tests: bool = False) -> pd.DataFrame:
        """For a formula's fit: each raw variable's average effect on the response's mean.

        That is a slope for a number, and a contrast with the first level for a factor or a dummy.
        The table and the arguments are like those of `summary`. Rows that were set aside for their
        covariates do not count.
        """
        report.check_prob(prob)
        return formulas.marginal_effects(self._record, prob, tests=tests)

    def term_tests(self) -> pd.DataFrame:
        """For a formula's fit: `test` that each fixed term's coefficients are 0, given the rest."""
        return formulas.term_tests(self._record)

    def covariance(self) -> pd.DataFrame:
        """The estimates' covariance on the constrained scale, labelled as `summary` is."""
        with precise():
            matrix = pd.DataFrame(self._record.approximation.covariance())
            return report.by_name(self._record, report.by_name(self._record, matrix).T)

    def clustered(self, ids: Any, other: Any = None) -> "Fit":
        """The same fit, with every error, test and draw allowing for dependence within clusters.

        Args:
            ids: A label for each row, or a dict of them by observed site. For a formula's fit,
                also the name of a column.
            other: The same for a second way of clustering, such as years beside firms.
        """
        with precise():
            return Fit(self._record.clustered(ids, other))

    def _linearised(self, function: Callable[[Params], Any]) -> effects.Linearised:
        if self._record.design is not None:
            function = formulas.with_columns(self._record.design, function)
        with self._record.live() as fitted:
            return effects.linearise(function, fitted.problem, self._record.approximation)

    def estimate(self, function: Callable[[Params], Any], prob: float = 0.95) -> pd.DataFrame:
        """A table like `summary` for a smooth function of the params dict, by the delta method.

        The function may also read deterministic sites. It returns a number, an array, a dict of
        them or a Series.
        """
        report.check_prob(prob)
        return effects.table(self._linearised(function), prob)

    def test(self, function: Callable[[Params], Any]) -> WaldTest:
        """Wald's test that such a function is 0: its ``statistic``, ``df`` and ``pvalue``."""
        found = self._linearised(function)
        with self._record.live():  # With clusters, it differentiates the function again.
            return effects.wald(found)

    def goodness_of_fit(self, rng_key: jax.Array) -> FitTest:
        """The ``statistic`` and ``pvalue`` of a kernel test of the model on the rows that count.

        It sees a wrong mean, spread or shape, and does not hold gross outliers against the model.
        """
        record, rng = self._record, np.random.default_rng(seed_of(rng_key))
        with record.live() as fitted:
            shape = None if record.estimate.random_effects else record.sandwich
            clusters = record.one_way("goodness_of_fit")
            return goodness_of_fit(
                fitted, shape, clusters, lambda: record.approximation.draws(rng, 1)[0], rng
            )

    def __repr__(self) -> str:
        return report.print_out(self._record)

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
            num_chains: As for `MCMC`.
            num_warmup: As for `MCMC`.
        """
        with self._record.live() as fitted:
            thetas, _ = sampling.thetas(
                self._record, rng_key, num_samples, method, num_chains, num_warmup
            )
            problem = fitted.problem
            found = draws.sites(problem.program, problem.data.inputs, thetas)
            return jax.tree.map(
                np.concatenate, found | sampling.latents(self._record, thetas, method)
            )

    def predict(
        self,
        rng_key: jax.Array,
        *args: Any,
        num_samples: int = 1000,
        posterior_samples: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> dict[str, np.ndarray]:
        """Predictive draws of the observed and deterministic sites, draws first.

        The model gets the other arguments. The parameters come from ``posterior_samples`` if
        given, and otherwise from the Normal approximation. A ``sample`` site that they lack is
        drawn from the model, and so are the effects of groups beyond those that were fitted.
        """
        with self._record.live() as fitted:
            space = fitted.problem.space
            if posterior_samples is None:
                thetas, _ = sampling.thetas(self._record, rng_key, num_samples, "normal", 1, 1)
                posterior_samples = draws.parameters(space.program, space.inputs, thetas[0])
            found = partial(
                new_data.predictions,
                self._record,
                rng_key,
                samples=posterior_samples,
                count=num_samples,
            )
            design, given = self._record.design, (args, kwargs)
            return formulas.predictions(design, given, found) if design else found(given)

    def expected(self, *args: Any, **kwargs: Any) -> ByRow:
        """The response's mean at the estimate, for the model's arguments. A dict for several sites.

        It is exact where the law has a mean, and otherwise an average of fixed draws. Fitted
        groups have their effects at the mode, and a censored response is the one before censoring.
        A formula's fit takes a frame, and gives a Series; for ordered classes, their probabilities.
        """
        with self._record.live():
            means = formulas.means if self._record.design else new_data.means
            return means(self._record, (args, kwargs))

    def score(
        self,
        rng_key: jax.Array,
        *args: Any,
        kernel: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> ByRow:
        """The kernel score of each held-out row: a bounded counterpart of the log score.

        Higher is better. The model gets the other arguments, the observations among them. An
        automatic bandwidth comes from those observations alone, so scores of different models on
        the same rows can be compared. If they have no spread, as with one row, it comes from the
        fitted observations.
        """
        seed_of(rng_key)  # A key that was left out would shift every other argument.
        kernel = Gaussian() if kernel is None else kernel
        check_kernel(kernel, "kernel")
        with self._record.live():
            scores = formulas.scores if self._record.design else new_data.scores
            return scores(self._record, rng_key, (args, kwargs), kernel)

    def save(self, path: str | os.PathLike) -> None:
        """Write the fit and its data to one netCDF file, for `load`. ArviZ opens it too."""
        from .._io.netcdf import write  # xarray is slow to import.

        write(self._record, path)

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
        ``dims`` does. Data frames' columns and index label them, unless ``coords`` does.
        """
        from .._io.arviz import Extras, export  # ArviZ is slow to import.

        record = self._record
        key, other = jax.random.split(seeded_key(0) if rng_key is None else rng_key)
        with record.live() as fitted:
            thetas, stats = sampling.thetas(
                self._record, key, num_samples, method, num_chains, num_warmup
            )
            attributes = {
                "inference_library": "numpyro_mmd",
                "method": method,
                "estimator": record.options.estimator,
                "contamination": self.contamination,
                "converged": int(self.converged),
            }
            extras = Extras(
                new_data.with_cleaned_past(record, record.source.for_prediction(record.arguments)),
                record.design.for_export if record.design else record.named_arguments(),
                attributes,
                sampling.latents(record, thetas, method),
                record.names,
                record.row_index,
            )
            return export(fitted, extras, thetas, stats, other, coords or {}, dims or {})

    def plot(self, site: str | None = None) -> "Figure":
        """A Matplotlib figure of convergence, row weights, residuals, their quantiles and leverage.

        It shows the observed site ``site``, by default the first.
        """
        from .._io.plots import diagnostics

        with self._record.live() as fitted:
            return diagnostics(fitted, site, self._record.row_index)

    def plot_bandwidth(
        self,
        factors: Sequence[float] = (0.25, 0.5, 1, 2, 4, 8, 16),
        var_names: Sequence[str] | None = None,
    ) -> "Figure":
        """A Matplotlib figure of the estimates when the bandwidth is multiplied by each factor.

        It shows the sites ``var_names``, by default the first few parameters.
        """
        from .._io.plots import Candidate, bandwidth_path

        if not len(factors) or min(factors) <= 0:
            raise ValueError(f"factors must be positive numbers; got {factors}.")
        record, candidates = self._record, []
        with record.live() as fitted:
            owners = fitted.problem.space.layout.sites()
            wanted = [var_names] if isinstance(var_names, str) else list(var_names or owners)
            if unknown := set(wanted) - set(owners):
                raise ValueError(f"{listing(sorted(unknown))} is not among {listing(self.params)}.")
            for factor in sorted(factors):
                seed = record.estimate.seed
                other = FitRecord.run(record.source, record.options, record.arguments, seed, factor)
                fit = Fit(replace(other, clusters=record.clusters, crossing=record.crossing))
                shown = report.by_name(record, pd.DataFrame(np.isin(owners, wanted)))[0]
                table = fit.summary()[shown.to_numpy()]
                candidates.append(Candidate(factor, table, fit.contamination, fit.converged))
        return bandwidth_path(candidates)
