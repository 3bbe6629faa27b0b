import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import cond, scan

from ppl_rom.program.sites import find_sites


def switching(data):
    rate = numpyro.sample("rate", dist.Uniform(0, 1))
    cond(rate > 0.5, *[lambda x: numpyro.deterministic("branch", x)] * 2, rate)

    def step(level, y):
        regime = numpyro.sample("regime", dist.Categorical(np.ones(3) / 3))
        jump = numpyro.sample("jump", dist.Bernoulli(rate).expand([2]))
        return numpyro.sample("y", dist.Normal(level + regime + jump.sum()), obs=y), None

    numpyro.deterministic("last", scan(step, 0.0, data["y"])[0])


def test_each_site_is_described():
    found, lengths = find_sites(switching, {"y": np.zeros(4, np.float32)})
    sites = {site.name: site for site in found}
    assert lengths == [4]
    assert [site.name for site in found if site.in_scan] == ["regime", "jump", "y"]
    assert [site.name for site in found if not site.after_scan] == ["rate", "branch"]
    assert [(site.family, site.values, site.dependent) for site in found if site.kind == "latent"] == [
        (dist.Uniform, None, False),
        (dist.CategoricalProbs, range(3), False),
        (dist.BernoulliProbs, range(2), True),
    ]
    assert sites["jump"].block_shape == (4, 2)
    assert (sites["y"].arguments, sites["y"].feeds) == (("y",), "y")
