"""Stage 6: every check on every fit. One that cannot fail for a model passes, and says why."""

from collections.abc import Callable
from dataclasses import replace

from ..._base.status import Check, Status, Verdict, passed, skipped
from ..._stages.state import FitState
from ..estimate import Fitted
from . import family, joint_mode, ordinary, residuals, solution, withheld

Rule = Callable[[FitState, Fitted], Verdict]


def _of_a_stage(name: str, otherwise: str) -> Rule:
    return lambda state, fitted: state.verdicts.get(name, passed(otherwise))


_RULES: dict[str, Rule] = {
    "convergence": solution.convergence,
    "separation": solution.separation,
    "minimum": solution.minimum,
    "identification": solution.identification,
    "boundary": solution.boundary,
    "exact_fit": solution.exact_fit,
    "majority": family.majority,
    "contamination": family.contamination,
    "prior": _of_a_stage("prior", ""),
    "covariates": _of_a_stage("covariates", ""),
    "near_outliers": _of_a_stage("near_outliers", ""),
    "factor_levels": family.factor_levels,
    "dispersion": family.dispersion,
    "equal_spread": residuals.equal_spread,
    "heaps": residuals.heaps,
    "ordinary_fit": ordinary.ordinary_fit,
    "sample_size": residuals.sample_size,
    "effects": joint_mode.effects,
    "joint_mode": joint_mode.many_latents,
    "incidental_parameters": joint_mode.incidental_parameters,
    "survey_weights": _of_a_stage("survey_weights", "no survey weights meet group effects"),
    "recursion": family.recursion,
    "sampler": _of_a_stage("sampler", "the fit rests on no table of a sampler's draws"),
}
NAMES = tuple(_RULES)
#: Faults of a point estimate, which do not trouble a sampler that it only calibrates.
_OF_A_MODE = ("minimum", "identification", "boundary", "effects", "incidental_parameters")
#: Checks that separation would fail, or confuse, for no reason of their own.
_OF_A_FINITE_FIT = ("minimum", "identification", "boundary", "factor_levels", "sample_size")


def run(state: FitState, fitted: Fitted) -> Fitted:
    outcome = solution.diagnose(state, fitted.estimate.outcome)
    fitted = Fitted(fitted.objective, replace(fitted.estimate, outcome=outcome))
    verdicts = {name: rule(state, fitted) for name, rule in _RULES.items()}
    if verdicts["separation"].status == "failed":
        verdicts |= {name: skipped("the estimate is infinite") for name in _OF_A_FINITE_FIT}
    checks = tuple(Check(name, *verdict) for name, verdict in verdicts.items())
    failed = {name for name, verdict in verdicts.items() if verdict.status == "failed"}
    estimate = withheld.from_estimate(state, fitted, failed)
    return Fitted(fitted.objective, replace(estimate, checks=checks))


def warnings_of(fitted: Fitted, *, for_sampling: bool) -> list[str]:
    failed = {c.name: c.detail for c in fitted.estimate.checks if c.status == "failed"}
    if for_sampling:
        outcome = fitted.estimate.outcome
        harmless = outcome.converged or outcome.status is Status.SADDLE
        failed = {name: text for name, text in failed.items() if name not in _OF_A_MODE}
        failed["convergence"] = "" if harmless else outcome.advice
    return [text for text in dict.fromkeys(failed.values()) if text]
