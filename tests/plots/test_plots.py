"""What is on the axes, against the numbers that went in."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import example, given, settings
from hypothesis import strategies as st
from matplotlib.cbook import is_math_text

import ppl_rom
from ppl_rom import plots
from ppl_rom.transport import AffineMap, Target

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def draws():
    """The means lie along the first cell with variance 9, and the spread along the second with variance 1."""
    x = np.zeros((2, 2, 3, 2))
    x[..., 0], x[..., 1] = np.array([3, -3])[:, None], np.array([1, -1])[:, None, None]
    return xr.DataArray(x, dims=("draw", "experiment", "time", "cell"), name="x")


def drawn(ax):
    return {line.get_label(): line.get_ydata() for line in ax.lines}


def legend(ax):
    return [entry.get_text() for entry in ax.get_legend().get_texts()]


def edges(band, x):
    """A filled band's lowest and highest point above `x`."""
    corners = band.get_paths()[0].vertices
    return sorted(set(corners[corners[:, 0] == x, 1]))


def test_the_spectrum_splits_each_mode_into_means_and_spread(draws):
    _, ax = plt.subplots()
    assert plots.spectrum(ppl_rom.build_rom(draws, rank=2, method="pod"), ax=ax) is ax
    lines = {label: np.nan_to_num(values) for label, values in drawn(ax).items()}
    np.testing.assert_allclose(list(lines.values()), [[0.9, 0.1], [0.9, 0], [0, 0.1]], atol=1e-12)
    assert legend(ax) == ["total", "of the means", "of the spread"]
    assert list(drawn(plots.spectrum(ppl_rom.build_rom(draws[0], method="pod")))) == ["total"]


def test_a_roms_errors_are_those_of_its_summary():
    x = xr.DataArray(RNG.standard_normal((6, 4, 5)), dims=("experiment", "time", "cell"))
    rom = ppl_rom.build_rom(x, rank=3)
    ax, summary = plots.errors(rom), rom.summary()
    np.testing.assert_allclose(drawn(ax)["one step"], summary["one_step_error"])
    error, spread = summary["projection_error"][0].item(), 2 * summary["projection_error_se"][0].item()
    assert edges(ax.collections[0], 1) == pytest.approx([error - spread, error + spread])
    (rollout,) = (each for each in ax.containers if each.get_label() == "rollout")
    assert rollout[0].get_xydata().tolist() == [[3, summary["rollout_error"].item()]]


def test_a_comparison_has_a_curve_for_each_source_and_method():
    dims, error = ("source", "rom_method", "rank"), np.array([[[0.4, 0.2]], [[np.inf, 0.1]]])
    result = xr.Dataset(
        {"error": (dims, error), "error_se": (dims, error / 10), "program_error": 0.05},
        {"source": ["prior", "$posterior$"], "rom_method": ["dmd"], "rank": [2, 8]},
        {"scored_on": "held-out observations"},
    )
    ax = plots.errors(result)
    assert legend(ax) == ["dmd, prior", r"dmd, \$posterior\$", "the program itself"]
    np.testing.assert_equal([line.get_ydata() for line in ax.lines], [[0.4, 0.2], [np.nan, 0.1], [0.05] * 2])
    assert ax.get_ylabel() == "relative error on held-out observations"
    assert len(plots.errors(result.sel(source="prior")).lines) == 2


def test_a_comparison_at_one_rank_has_its_own_markers_and_bars():
    coords = {"source": ["posterior", "prior"], "rom_method": ["galerkin", "dmd"], "rank": [3]}
    error = xr.DataArray([[[0.2], [0.3]], [[0.21], [np.inf]]], coords)
    ax = plots.errors(xr.Dataset({"error": error, "error_se": error / 10}, attrs={"scored_on": "readings"}))
    marks = [each.lines[0] for each in ax.containers]
    assert len({(mark.get_marker(), mark.get_color()) for mark in marks}) == 4
    assert len({mark.get_xdata()[0] for mark in marks}) == 4
    np.testing.assert_allclose(ax.containers[1].lines[2][0].get_segments()[0][:, 1], [0.24, 0.36])


def test_steps_and_dates_never_share_an_axis():
    dated = xr.DataArray(np.ones(3), {"time": np.arange("2023-09-01", "2023-09-04", dtype="M8[D]")})
    with pytest.raises(ValueError, match="estimate are numbers, and those of truth are dates"):
        plots.trajectory(dated.drop_vars("time"), truth=dated)


def test_eigenvalues_are_told_apart_at_the_unit_circle():
    steps = np.arange(12)
    x = xr.DataArray([0.8**steps * np.cos(steps), 0.8**steps * np.sin(steps), 1.1**steps], dims=("s", "time"))
    ax = plots.eigenvalues(ppl_rom.build_rom(x, rank=3, cutoff=0))
    decaying, growing = (each.get_offsets() for each in ax.collections)
    np.testing.assert_allclose(decaying, 0.8 * np.array([[np.cos(1), np.sin(1)], [np.cos(1), -np.sin(1)]]))
    np.testing.assert_allclose(growing, [[1.1, 0]], atol=1e-9)
    np.testing.assert_allclose(np.hypot(*ax.lines[0].get_data()), 1)


def test_the_diagnostics_are_drawn_as_returned():
    x = xr.DataArray(RNG.standard_normal((2, 30, 3, 2, 4)), dims=("group", "draw", "experiment", "time", "s"))
    idata = xr.DataTree.from_dict(
        {"prior": x[0].to_dataset(name="x"), "posterior": x[1].to_dataset(name="x")}
    )
    moves, found = ppl_rom.basis_stability(idata, 3, replicates=5), ppl_rom.uninformed_directions(idata)
    lines = drawn(plots.stability(moves))
    np.testing.assert_equal(
        [lines["with other draws"], lines["with other experiments"]], moves["angle"].values
    )
    assert list(plots.information(found).containers[0][0].get_ydata()) == list(found["variance_ratio"].values)
    assert plots.modes(found, [1])[0, 0].get_title() == "direction 1"
    with pytest.raises(TypeError, match="basis_stability"):
        plots.stability(found)


def test_images_keep_their_orientation_mask_and_units():
    values = RNG.standard_normal((3, 2, 4, 5))
    values[..., 0, 1] = np.nan
    coords = {"field": ["u", "v"], "lat": ("lat", [30, 20, 10, 0], {"units": "°N"}), "lon": np.arange(5.0)}
    fields = xr.DataArray(values, coords, ("mode", "field", "lat", "lon"), "wind", {"units": "m/s"})
    grid = plots.modes(fields, [2, 0])
    assert grid.shape == (2, 2)
    ax, image = grid[0, 1], grid[0, 1].collections[0]
    np.testing.assert_equal(image.get_array().filled(np.nan), values[2, 1, ::-1])
    assert image.get_clim() == tuple(np.nanmax(abs(values[[2, 0], 1])) * np.array([-1, 1]))
    assert (ax.get_title(), ax.get_xlabel(), ax.get_ylabel()) == ("mode 2, field = v", "lon", "lat [°N]")
    assert ax.figure.axes[-1].get_ylabel() == "wind [m/s]"
    assert plots.modes(fields, 1, x="lat")[0, 0].collections[0].get_array().shape == (5, 4)


def test_each_variable_and_complex_part_gets_a_panel():
    fields = xr.Dataset(
        {"h": (("mode", "s"), [[1, 2j, 3]]), "mix": (("mode", "gas"), [[4, 5]]), "level": ("mode", [6])},
        {"s": [0.5, 0.1, 0.9], "gas": ["CO2", "CH4"]},
    )
    _, given_axes = plt.subplots(4)
    real, imaginary, bars, scalar = plots.modes(fields, ax=given_axes)[0]
    assert real is given_axes[0]
    assert real.lines[0].get_xydata().tolist() == [[0.1, 0], [0.5, 1], [0.9, 3]]
    assert (imaginary.get_title(), imaginary.lines[0].get_ydata()[0]) == ("mode 0, h, imaginary", 2)
    assert [bar.get_height() for bar in (*bars.patches, *scalar.patches)] == [4, 5, 6]
    assert [label.get_text() for label in bars.get_xticklabels()] == ["CO2", "CH4"]


@pytest.mark.parametrize(
    ("dims", "options", "message"),
    [
        (("mode", "a", "b", "c"), {}, "select all but two"),
        (("a", "b"), {}, "one of the dimensions"),
        (("mode", "a"), {"x": "b"}, "not among"),
        (("mode", "a"), {"ax": [None] * 3}, "holds 3 axes"),
    ],
)
def test_fields_that_cannot_be_drawn_are_refused(dims, options, message):
    with pytest.raises(ValueError, match=message):
        plots.modes(xr.DataArray(np.ones([2] * len(dims)), dims=dims), **options)


def test_a_trajectory_shows_quantiles_readings_and_truth():
    draws = xr.DataArray(
        np.arange(101.0)[:, None] * [1, 2], {"time": [5, 6], "s": 0.25}, ("draw", "time"), "T"
    )
    readings = xr.DataArray([np.nan, 7, 8], {"time": [4, 5, 6]})
    ax = plots.trajectory(draws.assign_attrs(units="K"), readings, draws[0], prob=0.8)
    np.testing.assert_equal(drawn(ax), {"estimate (80%)": [50, 100], "truth": [0, 0], "observed": [7, 8]})
    assert edges(ax.collections[0], 6) == pytest.approx([20, 180])
    assert (ax.get_ylabel(), ax.get_title("left")) == ("T [K]", "s = 0.25")

    bands = xr.DataArray([[1, 2], [3, 4], [8, 9]], {"band": ["lower", "center", "upper"], "time": [6, 7]})
    plots.trajectory(bands, label="_rom", ax=ax)
    assert (edges(ax.collections[1], 7), list(ax.lines[-1].get_ydata())) == ([2, 9], [3, 4])
    assert legend(ax)[-1].strip() == "_rom"
    with pytest.raises(ValueError, match="Select one cell"):
        plots.trajectory(draws.expand_dims(cell=2))


@pytest.mark.parametrize(
    ("times", "label", "expected"),
    [
        (pd.date_range("1970-01-02", periods=2), "time", [1, 2]),
        (pd.to_timedelta([1, 2], "min"), "time [s]", [60, 120]),
        (xr.date_range("2000", periods=2, freq="90D", calendar="360_day"), "time [year]", [2000, 2000.25]),
    ],
)
def test_dates_and_durations_make_a_time_axis(times, label, expected):
    ax = plots.trajectory(xr.DataArray([1, 2], {"time": times}))
    assert (ax.get_xlabel(), ax.lines[0].get_xydata()[:, 0].tolist()) == (label, expected)


@settings(max_examples=6)
@given(st.text("$\\_^{a ", min_size=1, max_size=6))
@example(r"$\nosuch{$")
@example(r"\$a$ $")
def test_names_never_become_formulas(name):
    fields = xr.DataArray(np.ones((1, 2)), {f"{name} dim": [name, "b"]}, ("mode", f"{name} dim"), name)
    series = xr.DataArray([1, 2], {"time": ("time", [0, 1], {"units": name}), "at": name}, "time", name)
    figure, (left, right) = plt.subplots(1, 2, figsize=(1, 1))
    plots.modes(fields, ax=left), plots.trajectory(series, label=name, ax=right)
    texts = [each.get_text() for each in figure.findobj(plt.Text)]
    assert not any(map(is_math_text, texts))
    assert right.get_ylabel().replace(r"\$", "$") == name
    figure.canvas.draw()


def test_a_filters_health_is_drawn_at_its_readings():
    variables = {
        "observed": [True, False, True],
        "weight_ess": [9, 50, 4],
        "log_marginal_likelihood": [-1, 0, -3],
    }
    health = xr.Dataset({name: ("time", values) for name, values in variables.items()}, {"time": [1, 2, 3]})
    assert plots.filter_health(health).lines[0].get_xydata().tolist() == [[1, 9], [3, 4]]
    assert list(plots.filter_health(health, "log_marginal_likelihood").lines[0].get_ydata()) == [-1, -3]
    with pytest.raises(ValueError, match="weight_ess"):
        plots.filter_health(health, "variance_diagnostic")


def test_a_pull_back_has_circles_only_if_the_map_is_exact():
    scales = np.array([3, 1, 0.5])
    target = Target.of(lambda z: -(((z - 1) / scales) ** 2).sum() / 2, 3)
    for error in (1, 2):
        ax = plots.pull_back(AffineMap(np.ones(3), np.diag(scales * [1, 1, error])), target, (2, 0))
        for radius, contour in zip((3, 2, 1), ax.collections[1].get_paths(), strict=True):
            np.testing.assert_allclose(np.hypot(*(contour.vertices * [error, 1]).T), radius, 0.01)
    with pytest.raises(ValueError, match="two different coordinates"):
        plots.pull_back(AffineMap(np.ones(3), np.eye(3)), target, (1, 3))
