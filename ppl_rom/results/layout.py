"""The names that make up the InferenceData layout, shared by its writer and its readers.

Groups (a flat tree):

- ``posterior``, ``prior``: equally weighted draws, ``(chain, draw, [experiment], [time], ...)``.
- ``particles``: the same dims plus `LOG_WEIGHTS` ``(chain, draw, [experiment])``, where weights are unequal.
  Weights are normalised over all chains and draws of one experiment.
- ``sample_stats``: `LOG_EVIDENCE` and other figures per experiment.
- ``log_likelihood``: one variable per observed site, ``(chain, draw, <site>_point)``, observed points only.
- ``observed_data``, ``constant_data``: the model's arguments, each stored once; see `ARGUMENT`.
- ``omitted``: for sites that are left out of the draws, their coordinates and one example of each experiment:
  the latents of its first draw, and under each omitted site's name a numerical checksum of that draw's value
  (see `sketches.sketch`).
"""

from ppl_rom.data import names

# Groups.
DRAW_GROUPS = ("posterior", "particles", "prior")
OMITTED = "omitted"

# Dimensions.
CHAIN, DRAW, EXPERIMENT, TIME = "chain", "draw", names.EXPERIMENT, names.TIME
PATH_TIME = "path_time"  # the scan axis with the first state in front: one longer than TIME
DATA_TIME = "data_time"  # the data's time axis, where it fits neither TIME nor PATH_TIME
SKETCH = "omitted_sketch"  # along the few numbers of an omitted site's checksum

# Attributes of groups.
VERSION = "ppl_rom_layout"
UNRELIABLE = "unreliable"  # what `sample` said, if some draws failed their checks
NOT_DATES = "ppl_rom_not_dates"  # JSON: the units of variables that are numbers, but look like dates

# Attributes of variables.
TIME_DIM = "time_dim"  # the variable's time dimension, where it has one
ARGUMENT = "argument"  # on data: the model's keyword argument that this variable holds
READING = "reading"  # in constant_data: 1 where a site observes a function of the argument
STATIC = names.STATIC  # on data: 1 where the argument was a plain Python number or string
SITE_DIMS, SITE_DTYPE = "site_dims", "site_dtype"  # an omitted site's, on its checksum; dims are JSON
ROLE = "role"  # on draws: one of the three below
PARAMETER = "parameter"  # sampled outside the scan
STEP_LATENT = "step_latent"  # sampled at each step: a state or its noise
DETERMINISTIC = "deterministic"
COORDINATE = "coordinate"  # in constant_data: an auxiliary coordinate, which ArviZ 1 refuses on draws

# Variables.
LOG_WEIGHTS = "log_weights"
LOG_EVIDENCE = "log_marginal_likelihood"  # ([experiment]); NaN where it can't be estimated
LOG_EVIDENCE_ERROR = "log_marginal_likelihood_se"  # its Monte Carlo standard error
TOTAL_LOG_LIKELIHOOD = "total_log_likelihood"  # log p(y | draw), in sample_stats and in particles
LENGTH = names.LENGTH  # in constant_data, (experiment): steps that count, where lengths differ; NaN follows
STEP_TIMES = names.STEP_TIMES  # a coordinate (experiment, time), where experiments run on different clocks
ESS = "ess"  # ([experiment]), like the next five: effective sample size, the worst coordinate's or weights'
WEIGHT_ESS = "weight_ess"
ACCEPTANCE = "acceptance_rate"
VARIANCE_DIAGNOSTIC = "variance_diagnostic"
PARETO_K = "pareto_k"
STAGES = "tempering_stages"
FAILED_SOLVES = "failed_solves"  # ([experiment]): the share that fail one standard deviation from the draws
RELIABLE = "reliable"  # ([experiment]): whether the draws passed their checks
METHOD = "method"  # ([experiment]): the sampler that method="auto" ended with
JOINT_EVIDENCE = "joint_log_marginal_likelihood"  # of all experiments, where they share parameters
JOINT_EVIDENCE_ERROR = "joint_log_marginal_likelihood_se"
DIVERGING = "diverging"  # (chain, draw): in any experiment; DIVERGING_IN has the detail
DIVERGING_IN = "diverging_by_experiment"
