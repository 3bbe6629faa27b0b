"""An `Assimilator`'s last resort when its filters fail: run `sample` on all the data that it has kept."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ppl_rom.online.series import Rows, TracedStep
from ppl_rom.results import layout
from ppl_rom.samplers.auto import SamplingError
from ppl_rom.sampling.sample import sample
from ppl_rom.types import Arrays

_CHAINS, _LEAST_DRAWS = 4, 250


class Answer(NamedTuple):
    """Draws of a program's sites, and the log evidence of the data that they were given."""

    values: Arrays  # by site, (draws, ...)
    log_evidence: float


def sample_record(stepper: TracedStep, rows: Rows, draws: int, seed: int) -> Answer:
    """Draw the posterior given all of `rows` at once. Raises `SamplingError` if it fails its checks."""
    model = partial(stepper.model, **stepper.constants)
    each = max(-(-draws // _CHAINS), _LEAST_DRAWS)
    try:
        idata = sample(model, rows, draws=each, chains=_CHAINS, seed=seed, progress=False)
    except SamplingError as error:
        raise SamplingError(
            "The Assimilator's filters failed their checks, and so did `sample` on its record. It still "
            f"holds all its data. {error}",
            error.idata,
            error.failed,
        ) from error
    kept = np.divmod(np.random.default_rng(seed).permutation(_CHAINS * each)[:draws], each)
    values = {str(name): site.values[kept] for name, site in idata["posterior"].items()}
    return Answer(values, float(idata["sample_stats"].get(layout.LOG_EVIDENCE, np.nan)))
