"""Each test pins one undocumented part of NumPyro, and is named after it.

If one fails on a new release, mend `ppl_rom/internals/of_numpyro.py` before raising the version cap.
"""

import runpy
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.ops.pytree import PytreeTrace
from scipy import stats

from ppl_rom.internals import of_numpyro
from ppl_rom.program.running import intercept, run_model

XS = np.array([1.0, 2.0, 3.0], np.float32)


def add_up(total, x):
    numpyro.sample("y", dist.Normal(total), obs=x)
    return total + x, 2 * x


def running_sum():
    numpyro.deterministic("before", 0.0)
    result = scan(add_up, 0.0, XS)
    numpyro.deterministic("after", 0.0)
    return result


def collected(read, model=running_sum):
    """What `read` makes of each message that announces a scan or a cond."""
    found = []

    def note(msg):
        if msg["type"] == "control_flow":
            found.append(read(msg))

    run_model(model, intercept(note))
    return found


def test_keys_of_a_sample_message():
    def model():
        with handlers.scale(scale=2.0):
            numpyro.sample("a", dist.Normal(np.zeros(2)), sample_shape=(3,), infer={"note": 1})

    site = run_model(model, handlers.seed(rng_seed=0)).trace["a"]
    assert set(of_numpyro.Message.__annotations__) <= set(site)
    assert (site["type"], site["scale"], site["infer"]) == ("sample", 2.0, {"note": 1})
    assert of_numpyro.is_latent(site)
    assert of_numpyro.value_shape(site) == of_numpyro.draw_value(site, jax.random.key(0)).shape == (3, 2)


def test_constraint_in_the_kwargs_of_a_param_message():
    def model():
        numpyro.param("free", 1.0)
        numpyro.param("positive", 1.0, constraint=dist.constraints.positive)

    found = map(of_numpyro.constraint_of, run_model(model).trace.values())
    assert list(found) == [dist.constraints.real, dist.constraints.positive]


def test_control_flow_done_marks_the_sites_of_a_scan():
    trace = run_model(running_sum).trace
    assert [name for name, site in trace.items() if of_numpyro.is_replayed(site)] == ["y"]


def test_a_renamed_control_flow_done_stops_the_import(monkeypatch):
    def renamed(cls, aux_data, children):
        return cls({"site": {"type": "deterministic", "_done": True}})

    changed = type("Changed", (PytreeTrace,), {"tree_unflatten": classmethod(renamed)})
    monkeypatch.setattr("numpyro.ops.pytree.PytreeTrace", jax.tree_util.register_pytree_node_class(changed))
    with pytest.raises(ImportError, match="_control_flow_done"):
        runpy.run_path(of_numpyro.__file__)


def test_scan_wrapper_and_the_args_of_its_message():
    (call,) = collected(of_numpyro.scan_call)
    assert call[:2] == (add_up, 0.0) and call.xs is XS and (call.length, call.reverse) == (3, False)


def test_a_scan_runs_the_args_of_its_message():
    def double(msg):
        if of_numpyro.scan_call(msg):
            of_numpyro.replace_step(msg, lambda total, inputs: add_up(total, sum(inputs)), XS)

    assert run_model(running_sum, intercept(double)).result[0] == 12


def test_pytree_trace_and_the_form_of_a_scans_result():
    result, trace = run_model(running_sum, intercept(partial(of_numpyro.skip_scan, "carry", "stacked")))
    assert result == ("carry", "stacked") and list(trace) == ["before", "after"]


def test_cond_wrapper_and_the_args_of_its_message():
    def model():
        return cond(True, lambda x: x + 1, lambda x: x, 1.0)

    assert collected(of_numpyro.scan_call, model) == [None]
    scaled = partial(of_numpyro.wrap_bodies, run=lambda body, row: row * body(), rows=10.0)
    assert run_model(model, intercept(scaled)).result == 20


def test_a_scan_stacks_intermediates_and_keeps_other_keys():
    def mark(row, site):
        of_numpyro.attach(site, row)
        site["own key"], site["infer"] = "kept", {"note": "kept"}

    def run(body, row):
        with intercept(partial(mark, row)):
            return body()

    site = run_model(running_sum, intercept(partial(of_numpyro.wrap_bodies, run=run, rows=-XS))).trace["y"]
    np.testing.assert_array_equal(of_numpyro.attached(site), -XS)
    assert site["own key"] == site["infer"]["note"] == "kept"


def test_substitute_stack():
    def choose(site):
        return None

    data = {"other": 1.0}
    model = handlers.substitute(handlers.condition(running_sum, data), substitute_fn=choose)
    assert collected(of_numpyro.substitutions, model) == [[("condition", data), ("substitute", choose)]]


def test_pyro_stack():
    with handlers.trace() as trace, (outer := handlers.scope(prefix="a")), (inner := handlers.scale(scale=2)):
        assert of_numpyro.handlers_inside(outer) == [inner]
        with of_numpyro.outside_of(outer):
            numpyro.deterministic("x", 0.0)
        numpyro.deterministic("y", 0.0)
    assert list(trace) == ["x", "a/y"]


def test_attributes_of_the_mask_and_scale_handlers():
    kept = XS > 1
    assert of_numpyro.weights_of(handlers.mask(mask=kept)) is kept
    assert of_numpyro.weights_of(handlers.scale(scale=XS)) is XS
    assert of_numpyro.weights_of(handlers.trace()) is None


def test_mask_of_a_masked_distribution():
    np.testing.assert_array_equal(of_numpyro.mask_of(dist.Normal(XS).mask(XS > 1)), XS > 1)


def test_promote_batch_shape_and_batch_shape():
    class Own(dist.Normal):
        pass

    @of_numpyro.after_stacking
    def stacked(fn: Own):
        return of_numpyro.with_batch_shape(fn, (1, 3))

    def model():
        scan(lambda carry, x: (carry, numpyro.sample("y", Own(x), obs=x)), 0.0, XS)

    assert run_model(model).trace["y"]["fn"].batch_shape == (1, 3)


@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_validate_args():
    fn = dist.Exponential(validate_args=False)
    assert of_numpyro.refuses_validation(fn) and not of_numpyro.refuses_validation(dist.Exponential())
    assert fn.log_prob(-1.0) == 1
    of_numpyro.set_validation(fn, True)
    assert fn.log_prob(-1.0) == -np.inf


def test_gather_pytree_fields():
    fn = dist.Normal()
    fn.extra = 1
    assert of_numpyro.undeclared_attributes(fn) == {"extra": 1}
    assert not hasattr(jax.tree.map(lambda leaf: leaf, fn), "extra")


def test_attributes_by_which_constraints_are_told_apart():
    """The likelihood asks whether a constraint has these, so a rename would pass for their absence."""
    interval = dist.constraints.interval(1.0, 2.0)
    assert (interval.lower_bound, interval.upper_bound) == (1, 2)
    assert (dist.constraints.positive.lower_bound, dist.constraints.less_than(3).upper_bound) == (0, 3)
    assert dist.constraints.independent(interval, 1).base_constraint is interval
    assert set(dist.Uniform.arg_constraints) == {"low", "high"} <= set(vars(dist.Uniform()))


def test_inverse_of_a_transform():
    exp = of_numpyro.FunctionTransform(jnp.exp, jnp.log, lambda x, _: x)
    found = dist.TransformedDistribution(dist.Normal(), exp).log_prob(XS)
    np.testing.assert_allclose(found, stats.lognorm(1).logpdf(XS), rtol=1e-5)


def test_psis_khat():
    weights = stats.genpareto(0.6).ppf((np.arange(20_000) + 0.5) / 20_000)
    assert of_numpyro.pareto_shape(np.log(weights)) == pytest.approx(0.6, abs=0.02)


def test_is_prng_key():
    key = jax.random.key(0)
    assert of_numpyro.is_single_key(key) and not of_numpyro.is_single_key(jax.random.split(key))
