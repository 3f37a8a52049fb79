"""How each status arises, and what it advises."""

from dataclasses import dataclass, field, replace

import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest

from benchmarks.common import linear, logistic, predictor
from numpyro_mmd._base.status import Outcome, Status
from numpyro_mmd._covariance.sandwich import sandwich
from numpyro_mmd._fit import pipeline
from numpyro_mmd._fit.checks.solution import diagnose
from numpyro_mmd._objective.loss import Loss
from numpyro_mmd._stages.solve import solve
from tests.unit.problems import context_with, line, problem_of

REMEDIES = {
    Status.MAX_STEPS: "Raise max_steps",
    Status.NOT_FINITE: "give init_params",
    Status.STALLED: "may not be smooth",
    Status.NOISY: "less per-row noise",
    Status.UNSETTLED: "try priors",
    Status.OPTIMISER_SHORT: "change its step size",
    Status.OPTIMISER_DIVERGED: "Lower its step size",
    Status.SEPARATED: "drop the covariate",
    Status.RUNAWAY: "informative priors",
    Status.EFFECTS_UNSETTLED: "fit one row for each group",
    Status.COLLAPSED: 'method="nuts"',
    Status.SADDLE: "priors or init_params",
}
WITHOUT_DETAIL = {
    Status.UNSETTLED,
    Status.MAX_STEPS,
    Status.NOT_FINITE,
    Status.OPTIMISER_DIVERGED,
    Status.EFFECTS_UNSETTLED,
}


@pytest.mark.parametrize(
    "status", [s for s in Status if s is not Status.CONVERGED], ids=lambda s: s.name
)
def test_every_failure_has_its_advice(status):
    outcome = Outcome(status, "beta[3]")
    assert not outcome.converged and outcome.advice.startswith("The fit did not converge: ")
    assert REMEDIES[status] in outcome.advice and "{" not in outcome.advice
    assert ("beta[3]" in outcome.advice) == (status not in WITHOUT_DETAIL)


@pytest.fixture
def calibration():
    """Of a line, from a start that is some ten standard errors off."""
    found = pipeline.calibrate(problem_of(linear, *line()), context_with())
    return replace(found, theta=found.theta + 0.3)


def status_of(calibration, **options):
    solved = solve(replace(calibration, context=context_with(**options)))
    return diagnose(solved, solved.outcome).status


@pytest.mark.parametrize(
    "options, status",
    [
        ({}, Status.CONVERGED),
        ({"max_steps": 1}, Status.MAX_STEPS),
        ({"optim": optax.sgd(1e-6), "max_steps": 200}, Status.OPTIMISER_SHORT),
        ({"optim": optax.sgd(np.inf), "max_steps": 200}, Status.OPTIMISER_DIVERGED),
    ],
)
def test_the_solvers_outcomes(calibration, options, status):
    assert status_of(calibration, **options) is status


@dataclass(frozen=True, eq=False, kw_only=True)
class Disturbed(Loss):
    """A loss whose gradient gets ``error(theta, seed)`` added to it."""

    error: object
    noisy: bool
    seen: dict = field(default_factory=dict)

    @property
    def random(self):
        return self.noisy

    def evaluate(self, theta, seed, anchor=None):
        key = theta.tobytes(), None if anchor is None else anchor.tobytes()
        if key not in self.seen:
            self.seen[key] = super().evaluate(theta, seed, anchor)
        found = self.seen[key]
        return found._replace(grad_b=found.grad_b - self.error(theta, seed) / 2)


def disturbed(calibration, error, *, noisy=False):
    loss = calibration.objective.loss
    fields = {name: getattr(loss, name) for name in loss.__dataclass_fields__}
    loss = Disturbed(**fields, error=error, noisy=noisy)
    return replace(calibration, loss=loss)


def test_an_undefined_gradient(calibration):
    assert status_of(disturbed(calibration, lambda theta, seed: np.nan)) is Status.NOT_FINITE


def test_a_gradient_that_jumps_at_the_minimum(calibration):
    best = solve(calibration).theta
    jumping = disturbed(calibration, lambda theta, seed: np.where(theta > best, 5.0, -5.0))
    assert status_of(jumping) is Status.STALLED


@pytest.mark.parametrize("size, status", [(1, Status.CONVERGED), (1000, Status.NOISY)])
def test_noise_is_averaged_away_if_it_can_be(calibration, size, status):
    def noise(theta, seed):
        # The first seeds are spared, or the descent and the curvature would be lost as well.
        return (seed > 50) * size * np.random.default_rng(seed).normal(size=3)

    assert status_of(disturbed(calibration, noise, noisy=True)) is status


def test_a_point_where_the_loss_curves_downwards(calibration):
    def diagnosed(theta):
        shape = sandwich(calibration.objective, theta, 0)
        return diagnose(replace(calibration, theta=theta, sandwich=shape), calibration.outcome)

    best = solve(calibration).theta
    assert diagnosed(best).converged
    outcome = diagnosed(best + [2, 0, 0])
    assert outcome.status is Status.SADDLE and "beta[0]" in outcome.detail


def outcome_of(model, *args, **options):
    return pipeline.fit(problem_of(model, *args), context_with(**options)).outcome


def test_a_level_without_events():
    level = np.arange(200) < 20
    y = (np.arange(200) % 2) * ~level
    outcome = outcome_of(logistic, np.c_[np.ones(200), level], y, init_params={"beta": [0.0, 0]})
    assert outcome == Outcome(Status.SEPARATED, "beta[1]")


def test_an_empty_component():
    def contaminated(X, y):
        shares = dist.Categorical(logits=numpyro.param("odds", 0.0) * np.array([0, 1]))
        parts = [dist.Normal(predictor(X), 0.5), dist.Normal(100.0, 1.0)]
        numpyro.sample("y", dist.MixtureGeneral(shares, parts), obs=y)

    outcome = outcome_of(contaminated, *line(), init_params={"beta": [1.0, 2], "odds": -60.0})
    assert outcome == Outcome(Status.RUNAWAY, "odds")


def test_groups_that_do_not_differ():
    def grouped(group, y):
        scale = numpyro.sample("scale", dist.HalfNormal(1.0))
        effects = numpyro.sample("effects", dist.Normal(0, scale).expand([5]).to_event(1))
        numpyro.sample("y", dist.Normal(effects[group]), obs=y)

    y = np.repeat(np.linspace(-1.5, 1.5, 40), 5)
    outcome = outcome_of(grouped, np.arange(200) % 5, y, init_params={"scale": 1.0})
    assert outcome == Outcome(Status.COLLAPSED, "scale")
