"""An `Assimilator`'s health at each step, worked out from the records that it keeps."""

import numpy as np
import xarray as xr

from ppl_rom.diagnostics.weights import weight_ess
from ppl_rom.online.checkpoint import Memory
from ppl_rom.online.filters import Runner
from ppl_rom.online.series import Stepper
from ppl_rom.results import layout
from ppl_rom.threads import one_blas_thread
from ppl_rom.transport.quality import Quality

# By method: the figure's name, and its function of a step's log weights.
_FIGURES = {
    "smc": (layout.WEIGHT_ESS, weight_ess),
    "transport": (layout.VARIANCE_DIAGNOSTIC, lambda log_weights: Quality.of(log_weights).diagnostic),
}


def step_diagnostics(stepper: Stepper, runner: Runner, memory: Memory, seed: int) -> xr.Dataset:
    name, judge = _FIGURES[memory.settings["method"]]
    keys = np.random.default_rng(seed).integers(2**32, size=(len(memory.rows), 2), dtype=np.uint32)
    with one_blas_thread():
        figures = [
            judge(np.asarray(runner.log_weights(*memory.records[t : t + 2], stepper.space.args(row), key)))
            for t, (row, key) in enumerate(zip(memory.rows, keys, strict=True))
        ]
    observed = [
        not stepper.readings or any(not np.isnan(row[reading]).all() for reading in stepper.readings)
        for row in memory.rows
    ]
    variables = {"observed": observed, layout.LOG_EVIDENCE: memory.log_evidence[1:], name: figures}
    return xr.Dataset(
        {key: (layout.TIME, np.array(values)) for key, values in variables.items()},
        {layout.TIME: np.array(memory.times)},
    )
