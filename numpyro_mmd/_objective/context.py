"""What the stages of one fit share besides its problem."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tqdm import tqdm

from .._jax.cache import WHILE_COMPILING
from .options import Options

#: Seconds before a progress bar shows, so that a quick fit prints nothing.
_DELAY = 5
STAGES = ("start", "screening", "bandwidth", "fit", "errors")


def progress(options: Options, **settings: Any) -> tqdm:
    return tqdm(disable=not options.progress_bar, delay=_DELAY, leave=False, **settings)


class RunContext(NamedTuple):
    options: Options
    seed: int
    bar: tqdm
    widen: float = 1.0  #: a factor on the bandwidth that the fit would choose
    for_objective: bool = False  #: the user will minimise the loss, so it must hold everywhere

    def announce(self, stage: str) -> None:
        text = f"stage {STAGES.index(stage) + 1} of {len(STAGES)}: {stage}"
        self.bar.set_description_str(text, refresh=False)
        self._show()

    def _show(self) -> None:
        # tqdm skips an update that follows closely on the last.
        bar = self.bar
        if not (bar.disable or bar.update(0)) and bar.format_dict["elapsed"] > _DELAY:
            bar.refresh()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        self.bar.set_postfix_str("compiling", refresh=False)
        self._show()
        yield
        self.bar.set_postfix_str("", refresh=False)


@contextmanager
def run_context(options: Options, seed: int) -> Iterator[RunContext]:
    style = "{desc}, {n} {unit}{postfix} [{elapsed}]"
    with progress(
        options, desc="reading the model", bar_format=style, unit="steps", miniters=0
    ) as bar:
        context = RunContext(options, seed, bar)
        token = WHILE_COMPILING.set(context.compiling)
        try:
            yield context
        finally:
            WHILE_COMPILING.reset(token)
