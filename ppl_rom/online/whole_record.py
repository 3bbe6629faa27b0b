"""The last resort of an `Assimilator`'s readers: `sample`, on the record that it has kept."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ppl_rom.online.series import Rows, TracedStep
from ppl_rom.results import layout
from ppl_rom.samplers.auto import SamplingError
from ppl_rom.sampling.sample import sample

_CHAINS, _LEAST_DRAWS = 4, 250


class Answer(NamedTuple):
    values: dict[str, np.ndarray]  # by site, (draws, ...)
    log_evidence: float


def sample_record(stepper: TracedStep, rows: Rows, draws: int, seed: int) -> Answer:
    """Raises `SamplingError` if no method passes its checks."""
    model, each = partial(stepper.model, **stepper.constants), max(-(-draws // _CHAINS), _LEAST_DRAWS)
    try:
        idata = sample(model, rows, draws=each, chains=_CHAINS, seed=seed, progress=False)
    except SamplingError as error:
        raise SamplingError(
            "The Assimilator's filters failed their checks, and so did `sample` on its record. It still "
            f"holds all its data. {error}",
            error.idata,
            error.failed,
        ) from error
    kept = np.random.default_rng(seed).permutation(_CHAINS * each)[:draws]
    values = {
        str(name): variable.values.reshape(_CHAINS * each, *variable.shape[2:])[kept]
        for name, variable in idata["posterior"].data_vars.items()
    }
    return Answer(values, float(idata["sample_stats"].get(layout.LOG_EVIDENCE, np.nan)))
