from concurrent.futures import ThreadPoolExecutor
from time import sleep

import numpyro
import pytest
from numpyro import handlers

from ppl_rom.program.running import run_model


def test_a_run_is_hidden_from_the_handlers_around_it():
    with handlers.trace() as outer, handlers.scope(prefix="outer"):
        result, trace = run_model(lambda: numpyro.deterministic("x", 1.0), handlers.scope(prefix="own"))
    assert (result, list(trace), list(outer)) == (1.0, ["own/x"], [])


def test_threads_see_only_their_own_sites():
    def sites_seen(name):
        def model():
            for step in range(3):
                numpyro.deterministic(f"{name}{step}", 0.0)
                sleep(0.002)

        return list(run_model(model).trace)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(sites_seen, "ab")) == [["a0", "a1", "a2"], ["b0", "b1", "b2"]]


def test_a_model_that_raises_leaves_no_handler_behind():
    with pytest.raises(ZeroDivisionError):
        run_model(lambda: 1 / 0, handlers.substitute(data={"x": 2.0}))
    assert numpyro.deterministic("x", 1.0) == 1.0
