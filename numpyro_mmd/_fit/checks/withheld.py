"""A figure that a failed check knows to be wrong is not shown. The check gives the remedy."""

from dataclasses import replace

from ..._stages.state import FitState
from ..._variational import is_shrunk
from ..estimate import Estimate, Fitted


def from_estimate(state: FitState, fitted: Fitted, failed: set[str]) -> Estimate:
    """A joint mode that the options ask for is the answer wanted, so it stands."""
    estimate, options, program = fitted.estimate, state.context.options, fitted.problem.program
    # A scale for each coefficient is only a factor of it, and their product is estimated well.
    pooled = program.pooled and not is_shrunk(fitted.problem)
    scales = (program.hyper | program.bounded if pooled else program.hyper) - program.pooled
    asked = options.optim is not None or options.marginalize is not None or not options.adapts
    if estimate.exact:
        return estimate
    if failed & {"effects", "joint_mode"} and not asked:
        return replace(estimate, withheld=tuple(sorted(scales)), rough=True)
    if "survey_weights" in failed:
        # Under a link, the coefficients depend on the scales.
        linear = all(response.normal for response in program.responses)
        names = program.bounded if linear else program.layout.names
        return replace(estimate, withheld=tuple(sorted(names)))
    if "incidental_parameters" in failed and not asked:
        return replace(estimate, withheld=tuple(sorted(program.bounded)))
    return estimate
