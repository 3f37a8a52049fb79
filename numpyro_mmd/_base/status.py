"""How a fit ended, and what to do about it."""

from enum import Enum
from typing import Literal, NamedTuple

USE_NUTS = 'Use fit.get_samples(rng_key, method="nuts"), which integrates over the effects.'


class Status(Enum):
    """Each value is the advice, with a gap for the `Outcome`'s detail."""

    CONVERGED = ""
    MAX_STEPS = "it ran out of steps. Raise max_steps."
    NOT_FINITE = "the loss or its gradient is not finite. Check the model, or give init_params."
    STALLED = (
        "the solver stalled {} standard errors from a minimum. The model may not be smooth in its "
        "parameters."
    )
    NOISY = (
        "simulation noise leaves an error of {} standard errors. Write the response's distribution "
        "with less per-row noise, or with none."
    )
    UNSETTLED = (
        "fresh draws of the sampler keep moving it. The data may hardly determine some "
        "parameter: try priors, or init_params nearer the fit."
    )
    OPTIMISER_SHORT = (
        "the optimiser ended {} standard errors from the minimum. Raise max_steps, change its step "
        "size, or leave optim unset."
    )
    OPTIMISER_DIVERGED = "the optimiser diverged. Lower its step size, or leave optim unset."
    SEPARATED = (
        "the data are separated. The model predicts the rows that count with near certainty, so "
        "the data set no bound on {}. Use informative priors, or drop the covariate."
    )
    RUNAWAY = (
        "the data set no bound on {}, as when a yes-or-no part of the response is separated or a "
        "component of a mixture is empty. Use informative priors."
    )
    EFFECTS_UNSETTLED = (
        "the group effects do not settle. If a yes-or-no response is the same throughout each "
        "group, the data set no bound on their scale: fit one row for each group, without effects."
    )
    COLLAPSED = (
        "the hierarchical scale {} collapses to 0, where the joint mode is degenerate. It is held "
        "at a rough moment estimate. " + USE_NUTS
    )
    SADDLE = (
        "the loss curves downwards along {}, so this is not a minimum and they have no standard "
        "errors. The model may be weakly identified: try priors or init_params."
    )


class Outcome(NamedTuple):
    status: Status
    detail: str = ""

    @property
    def converged(self) -> bool:
        return self.status is Status.CONVERGED

    @property
    def advice(self) -> str:
        return f"The fit did not converge: {self.status.value.format(self.detail)}"


CONVERGED = Outcome(Status.CONVERGED)


class Verdict(NamedTuple):
    """What a check found. The detail of a failure is its warning."""

    status: Literal["passed", "failed", "skipped"]
    detail: str = ""


class Check(NamedTuple):
    """A line of `Fit.checks`."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


def passed(detail: str = "") -> Verdict:
    return Verdict("passed", detail)


def skipped(reason: str) -> Verdict:
    return Verdict("skipped", reason)


def failed_if(warnings: list[str]) -> Verdict:
    return Verdict("failed", " ".join(warnings)) if warnings else passed()
