"""Whether the solver found a minimum, and the data determine it."""

from collections.abc import Callable

import numpy as np

from ..._base.status import Outcome, Status, Verdict, failed_if, passed, skipped
from ..._covariance.sandwich import Sandwich
from ..._objective.algebra import MATRIX_LIMIT, with_matrices
from ..._objective.labels import class_probabilities
from ..._objective.problem import Problem
from ..._objective.separation import separated
from ..._stages.state import FitState
from ..estimate import Fitted

#: A parameter has run away if its error is this many times what it is at the first guess.
_LOST = 10

_SADDLE = "T" + Status.SADDLE.value[1:]
_UNIDENTIFIED = (
    "The data do not determine {}: the curvature is singular, as with collinear or constant "
    "columns. Their estimates are arbitrary and they have no standard errors. Drop redundant "
    "parameters, or give them priors."
)
_AT_BOUND = (
    "The estimate of {} lies at the boundary of its range, so it has no standard error. The "
    "others' errors take it as fixed."
)
_NO_OVERDISPERSION = (
    " If it is a dispersion, the counts show no overdispersion: use a Poisson or a binomial."
    " If it is for extra zeros, some rows show none, or nothing else."
)


def curvature_problems(problem: Problem, shape: Sandwich) -> list[str]:
    faults = (
        (_SADDLE, shape.saddle),
        (_UNIDENTIFIED, shape.unidentified),
        (_AT_BOUND, shape.at_bound),
    )
    return [text.format(problem.space.names(entries)) for text, entries in faults if entries.any()]


def _has_a_perfect_part(problem: Problem, theta: np.ndarray) -> bool:
    """Whether the yes-or-no part of some response, such as a selection, is never mispredicted."""
    for t, (response, y) in enumerate(zip(problem.program.responses, problem.data.y, strict=True)):
        if response.has_classes and response.kind != "labels":
            right = class_probabilities(problem, t, theta).argmax(axis=1) == y[:, -1]
            if right[problem.data.weights[: len(y), t] > 0].all():
                return True
    return False


def _runaway(problem: Problem, theta: np.ndarray, shape: Sandwich | None) -> Outcome | None:
    """Whether parameters that the data inform at the first guess have left for where they don't."""
    nothing = np.zeros(theta.size, bool)
    unidentified, unknown = (shape.unidentified, shape.unknown) if shape else (nothing, nothing)
    suspect = unidentified | _has_a_perfect_part(problem, theta)
    if not (loose := suspect & ~problem.space.bounded).any():
        return None
    here = problem.preconditioner(theta)
    back = problem.preconditioner(np.where(suspect | unknown, problem.data.guess, theta))
    lost = loose & ~back.undetermined & (here.undetermined | (here.lengths > _LOST * back.lengths))
    return Outcome(Status.RUNAWAY, problem.space.names(lost)) if lost.any() else None


def diagnose(state: FitState, outcome: Outcome) -> Outcome:
    """The solver's outcome, unless the fit has a fault that the solver cannot see."""
    problem, theta, shape = state.problem, state.theta, state.sandwich
    if state.scales.exact or outcome.status is Status.UNSETTLED:
        return outcome
    problem = with_matrices(problem) if shape else problem
    if found := separated(problem, theta) or _runaway(problem, theta, shape):
        return found
    if outcome.converged and shape and shape.saddle.any():
        return Outcome(Status.SADDLE, problem.space.names(shape.saddle))
    return outcome


def convergence(state: FitState, fitted: Fitted) -> Verdict:
    return failed_if([] if fitted.outcome.converged else [fitted.outcome.advice])


def separation(state: FitState, fitted: Fitted) -> Verdict:
    outcome = fitted.estimate.outcome
    return failed_if([outcome.advice] * (outcome.status in (Status.SEPARATED, Status.RUNAWAY)))


def _of_curvature(fault: str, text: str) -> Callable[[FitState, Fitted], Verdict]:
    def check(state: FitState, fitted: Fitted) -> Verdict:
        estimate = fitted.estimate
        if estimate.exact:
            return skipped("an exact fit has no curvature")
        if (shape := estimate.sandwich or estimate.random_effects) is None:
            return skipped(f"beyond {MATRIX_LIMIT} parameters it waits for the standard errors")
        entries = getattr(shape, fault)
        return failed_if(
            [text.format(fitted.problem.space.names(entries))] if entries.any() else []
        )

    return check


identification = _of_curvature("unidentified", _UNIDENTIFIED)


def boundary(state: FitState, fitted: Fitted) -> Verdict:
    found, shape = _of_curvature("at_bound", _AT_BOUND)(state, fitted), state.sandwich
    counts = all(response.kind == "counts" for response in state.problem.program.responses)
    own = shape is not None and (shape.at_bound & ~state.problem.held).any()
    return found._replace(
        detail=found.detail + _NO_OVERDISPERSION * bool(counts and own and found.status == "failed")
    )


def minimum(state: FitState, fitted: Fitted) -> Verdict:
    if fitted.outcome.status is Status.SADDLE:
        return convergence(state, fitted)
    return _of_curvature("saddle", _SADDLE)(state, fitted)


def exact_fit(state: FitState, fitted: Fitted) -> Verdict:
    if not fitted.estimate.exact:
        return passed()
    middle = float(np.median(y := (data := state.problem.data).y[0]))
    return Verdict(
        "failed",
        "Most rows lie exactly on the fit, so the scale has fallen to 0, and with it the standard "
        "errors. Every other row counts as an outlier."
        + (data.remedy("heap", middle) if np.mean(y == middle) >= 0.5 else ""),
    )
