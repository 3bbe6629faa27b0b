"""Each form of data must reach the model, and be labelled, as the clean form is; or be refused by name."""

import datetime
import io
import re

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan

import ppl_rom
from ppl_rom.data.records import read_data
from ppl_rom.sampling.binding import read_experiments

SENSORS = ["s2", "s10", "s1"]  # in no order that sorting would find
HOURS = pd.date_range("2021-03-27 22:00", periods=6, freq="h")
Y = np.arange(36.0).reshape(2, 6, 3) ** 2 % 17
Y[0, 1, 2] = Y[:, 3] = np.nan
CLEAN = xr.Dataset(
    {"y": (("experiment", "time", "sensor"), Y)}, {"experiment": ["b", "a"], "time": HOURS, "sensor": SENSORS}
)
ONE = CLEAN.isel(experiment=0, drop=True)
WIDE = ONE.y.to_pandas()
LONG = CLEAN.y.to_series()
ORDER = {"coords": {"sensor": SENSORS}}
SHUFFLE = [4, 0, 5, 2, 1, 3]


def decay(y, push=None):
    def step(x, row):
        x = numpyro.deterministic("x", 0.8 * x + (0 if push is None else row[1]))
        numpyro.sample("y", dist.Normal(x, 2.0).to_event(1), obs=row[0])
        return x, None

    scan(step, numpyro.sample("start", dist.Normal(jnp.arange(3.0), 5).to_event(1)), (y, push))


def level(y, dt=None, time=None, shape=()):
    def step(x, row):
        x = numpyro.sample("x", dist.Normal(x, 1 if dt is None else row[1] ** 0.5).expand(shape))
        numpyro.sample("y", dist.Normal(x), obs=row[0])
        return x, None

    scan(step, jnp.zeros(shape), (y, dt))


def read(data, model=decay, dims=(), coords=(), **options):
    return read_data(model, data, dict(dims), dict(coords), **options)


def assert_same(found, expected):
    assert found.size("experiment") == expected.size("experiment")
    for number in range(expected.size("experiment") or 1):
        received, wanted = found.experiment(number), expected.experiment(number)
        assert received.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_array_equal(received[name], wanted[name], strict=True)
    for name, labels in expected.coords.items():
        np.testing.assert_array_equal(found.coords[name], labels)


def packed():
    """As netCDF keeps it: scaled whole numbers, with a fill value."""
    attrs = {"scale_factor": 0.5, "_FillValue": -99}
    return CLEAN.assign(y=(CLEAN.y * 2).fillna(-99).astype(np.int16).assign_attrs(attrs))


RENAMED = CLEAN.rename(experiment="campaign", time="when")
SEVERAL = {
    "time last": (CLEAN.transpose("sensor", "experiment", "time"), {}),
    "usual names": (CLEAN.rename(experiment="run", time="date").transpose("sensor", "run", "date"), {}),
    "stated names": (RENAMED.transpose(), {"experiment_dim": "campaign", "time_dim": "when"}),
    "a named array": (CLEAN.y, {}),
    "float32": (CLEAN.astype(np.float32), {}),
    "float16": (CLEAN.astype(np.float16), {}),
    "big-endian": (CLEAN.astype(">f8"), {}),
    "dask": (CLEAN.chunk(), {}),
    "decoded fill values": (xr.decode_cf(packed()), {}),
    "undecoded fill values": (packed(), {}),
    "unsorted": (CLEAN.isel(time=SHUFFLE), {}),
    "newest first": (CLEAN.isel(time=slice(None, None, -1)), {}),
    "a skipped time": (CLEAN.drop_isel(time=3), {"time_step": "1h"}),
    "a timedelta as the step": (CLEAN.drop_isel(time=3), {"time_step": np.timedelta64(60, "m")}),
    "times along another dim": (CLEAN.isel(time=SHUFFLE).swap_dims(time="index"), {}),
    "other sensor order": (CLEAN.sortby("sensor"), ORDER),
    "other experiment order": (CLEAN.sortby("experiment"), {"coords": {"experiment": ["b", "a"]}}),
    "a list": ([CLEAN.isel(experiment=0), CLEAN.isel(experiment=1).transpose()], {}),
    "a list in two orders": ([CLEAN.isel(experiment=0).sortby("sensor"), CLEAN.isel(experiment=1)], ORDER),
    "long": (LONG, {}),
    "long frame": (LONG.to_frame(), {}),
    "long, other levels first": ({"y": LONG.reorder_levels([2, 1, 0])}, {}),
    "long, nullable": (LONG.astype("Int64"), {}),
    "long, with rows dropped": (LONG.dropna(), {"time_step": "1h"}),
    "long, shuffled": (
        LONG.sample(frac=1, random_state=0),
        {"coords": {"experiment": ["b", "a"], "sensor": SENSORS}},
    ),
    "long, in columns": (
        LONG.rename_axis(["run", "date", "sensor"]).reset_index([0, 1]),
        {"experiment_dim": "run"},
    ),
    "long by experiment, wide by sensor": ({"y": LONG.unstack(sort=False)}, {}),
    "columns of two levels": (
        {
            "y": pd.concat(
                dict(zip("ba", [WIDE, CLEAN.y[1].to_pandas()], strict=True)), axis=1, names=["experiment"]
            )
        },
        {},
    ),
    "masked rows": (
        {"y": list(np.ma.array(np.nan_to_num(Y, nan=-999), mask=np.isnan(Y)))},
        {"dims": {"y": CLEAN.y.dims}, "coords": CLEAN.coords},
    ),
}


@pytest.mark.parametrize("form", SEVERAL)
def test_several_experiments(form):
    data, options = SEVERAL[form]
    assert_same(read(data, **options), read(CLEAN))


SINGLE = {
    "wide": ({"y": WIDE}, {}),
    "wide, unnamed": ({"y": WIDE.rename_axis(index=None, columns=None)}, {"dims": {"y": ["sensor"]}}),
    "wide, transposed": ({"y": WIDE.T}, {}),
    "wide, dates in a column": ({"y": WIDE.iloc[SHUFFLE].rename_axis("stamp").reset_index()}, {}),
    "wide, nullable": ({"y": WIDE.convert_dtypes()}, {}),
    "wide, None": ({"y": WIDE.astype(object).where(WIDE.notna(), None)}, {}),
    "wide, other order": ({"y": WIDE.sort_index(axis=1)}, ORDER),
    "wide, unnamed, other order": ({"y": WIDE.sort_index(axis=1).rename_axis(columns=None)}, ORDER),
    "variables over sensors": (pd.concat({"y": WIDE, "other": WIDE}, axis=1), {}),
    "datetime objects": ({"y": WIDE.set_axis(pd.Index(HOURS.to_pydatetime(), object))}, {}),
    "a time zone": ({"y": WIDE.tz_localize("UTC").tz_convert("Europe/Paris")}, {}),
    "periods": ({"y": WIDE.to_period()}, {}),
    "categories": ({"y": WIDE.set_axis(pd.CategoricalIndex(WIDE.columns), axis=1)}, {}),
    "unsorted coords=": (
        {"y": Y[0, SHUFFLE]},
        {"dims": {"y": ["sensor"]}, "coords": {"time": HOURS[SHUFFLE], "sensor": SENSORS}},
    ),
}


@pytest.mark.parametrize("form", SINGLE)
def test_one_experiment(form):
    data, options = SINGLE[form]
    assert_same(read(data, **options), read(ONE))


def test_narrow_types_are_widened(precision):
    for dtype, expected in [("u1", "int32"), ("i2", "int32"), ("f4", precision), ("Float32", precision)]:
        y = read(pd.DataFrame({"y": [200, 3]}, dtype=dtype), level).experiment(0)["y"]
        np.testing.assert_array_equal(y, np.array([200, 3], expected), strict=True)


@pytest.mark.parametrize("name", ["day", "k"])
def test_the_scan_shows_which_numbers_are_times(name):
    numbered = ONE.assign_coords(time=0.1 * np.arange(6))
    messy = numbered.isel(time=[4, 0, 5, 2, 1]).rename(time=name)
    assert_same(read(messy, time_step=0.1), read(numbered))
    with pytest.raises(ValueError, match=r"goes from 0\.2 to 0\.4.*time_step=0\.1"):
        read(messy)


def test_a_square_array_is_turned_unless_the_model_turns_it():
    square = ONE.isel(time=slice(3))
    assert_same(read(square.transpose()), read(square))
    received = read(square.transpose(), lambda y: decay(y.T)).experiment(0)["y"]
    np.testing.assert_array_equal(received, Y[0, :3].T)


def test_a_square_array_that_cannot_be_followed_is_refused():
    with pytest.raises(ValueError, match="Put time first"):
        ppl_rom.sample(lambda y: decay(y, np.ones(3)), ONE.isel(time=slice(3)).transpose())


def test_the_order_of_a_grid_is_found_or_asked_for():
    grid = xr.Dataset({"y": (("time", "lat", "lon"), Y.reshape(6, 2, 3))})
    assert_same(read(grid.transpose(), lambda y: level(y, shape=(2, 3))), read(grid, level))
    square, model = grid.isel(lon=[0, 1]), lambda y: level(y, shape=(2, 2))
    with pytest.raises(ValueError, match=r"several orders.*dims="):
        read(square.transpose(), model)
    assert_same(read(square.transpose(), model, {"y": ["time", "lat", "lon"]}), read(square, model))


def test_experiments_are_never_pooled_by_a_guess():
    for data in (RENAMED, CLEAN.rename(experiment="run").transpose("time", ...)):
        with pytest.raises(ValueError, match=r"does '(campaign|run)' count separate experiments"):
            read(data)
    pooled = read(RENAMED, dims={"y": ["when", "campaign", "sensor"]})
    np.testing.assert_array_equal(pooled.experiment(0)["y"], np.float32(Y.swapaxes(0, 1)))


def test_an_argument_without_time_gives_the_sensors_order():
    gains = xr.DataArray([1.0, 2, 3], {"sensor": SENSORS})
    found = read({"y": WIDE[["s1", "s2"]], "gains": gains}, lambda y, gains: decay(y))
    np.testing.assert_array_equal(found.experiment(0)["y"], Y[0] * [1, np.nan, 1])


@pytest.mark.parametrize(("labels", "name"), [(HOURS, "date"), (pd.Index(np.arange(6) / 2), None)])
def test_tables_are_paired_by_label_whatever_their_index_is_called(labels, name):
    push = pd.Series(np.arange(6.0), labels.rename(name)).iloc[SHUFFLE]
    assert read({"y": WIDE.set_axis(labels), "push": push}).experiment(0)["push"].tolist() == [
        0,
        1,
        2,
        3,
        4,
        5,
    ]


def test_arrays_keep_their_own_times_when_the_dimension_is_renamed():
    push = xr.DataArray(np.arange(6.0), {"when": HOURS})[SHUFFLE]
    found = read({"y": ONE.y.rename(time="when"), "push": push}, time_dim="when")
    assert found.experiment(0)["push"].tolist() == [0, 1, 2, 3, 4, 5]


def test_series_on_different_times_are_joined():
    def model(a, b):
        level(a)
        numpyro.sample("b", dist.Normal(), obs=b)

    found = read({"a": WIDE.s2[:4], "b": WIDE.s10[2:]}, model).experiment(0)
    np.testing.assert_array_equal(found["a"], [*Y[0, :4, 0], np.nan, np.nan])
    np.testing.assert_array_equal(found["b"], [np.nan, np.nan, *Y[0, 2:, 1]])


def test_a_long_table_may_hold_unequal_lengths_and_a_value_for_each_experiment():
    def model(y, gain):
        decay(gain * y)

    found = read({"y": LONG[:-6], "gain": pd.Series({"a": 2.0, "b": 1.0}).rename_axis("experiment")}, model)
    records = [
        CLEAN.isel(experiment=0).assign(gain=1.0),
        CLEAN.isel(experiment=1, time=slice(4)).assign(gain=2.0),
    ]
    assert_same(found, read(records, model))


def test_a_column_of_numbers_is_the_time_if_its_name_says_so():
    frame = pd.DataFrame(
        {"run": list("aabab"), "year": [1990, 1991, 1990, 1992, 1991], "y": [1.0, 2, 4, 3, 5]}
    )
    found = read(frame, lambda y, year: level(y))
    assert [found.experiment(number)["y"].tolist() for number in (0, 1)] == [[1, 2, 3], [4, 5]]
    assert found.experiment(1)["year"].tolist() == [1990, 1991]
    assert read(frame.iloc[[3, 0, 1]], level).experiment(0)["y"].tolist() == [1, 2, 3]
    heated = pd.DataFrame({"t": [21.0, 19, 20], "y": [1.0, 2, 3]})
    assert read(heated, lambda y, t: level(y, t)).experiment(0)["y"].tolist() == [1, 2, 3]


def test_each_experiment_of_a_dataset_may_have_its_own_times():
    late = CLEAN.isel(experiment=1, time=slice(4)).assign_coords(time=HOURS[:4] + pd.Timedelta(days=9))
    clocks = np.stack([HOURS, late.indexes["time"].append(pd.DatetimeIndex([None, None]))])
    data = CLEAN.drop_vars("time").rename(time="k").assign(date=(("experiment", "k"), clocks))
    assert_same(read(data.isel(k=SHUFFLE)), read([CLEAN.isel(experiment=0), late]))


def survey():
    """Padded campaigns with their dates in a coordinate, and the same as a list."""
    late = CLEAN.isel(experiment=1, time=slice(5)).assign_coords(time=HOURS[:5] + pd.Timedelta(days=9))
    clocks = np.stack([HOURS, late.indexes["time"].append(pd.DatetimeIndex([None]))])
    data = CLEAN.drop_vars("time").rename(time="obs", experiment="campaign")
    return data.assign_coords(taken=(("campaign", "obs"), clocks)), [CLEAN.isel(experiment=0), late]


@pytest.mark.parametrize(
    ("change", "time_dim"),
    [
        (lambda data: data, "obs"),
        (lambda data: data, "taken"),
        (lambda data: data, None),
        (lambda data: data.transpose(), "obs"),
        (lambda data: data.rename(obs="time"), None),
        (lambda data: {"y": data.y}, "obs"),
        (lambda data: data.assign_coords(obs=np.arange(data.sizes["obs"])), "obs"),
        (lambda data: data.assign_coords(lead=(data.taken - data.taken[:, 0])[0].variable), "obs"),
    ],
)
def test_dates_along_the_time_dimension_are_its_times(change, time_dim):
    (data, clean), options = survey(), {"experiment_dim": "campaign", "time_dim": time_dim}
    assert_same(read(change(data), **options), read(clean))
    holed = change(data.drop_isel(obs=3))
    assert_same(read(holed, time_step="1h", **options), read(clean))
    with pytest.raises(ValueError, match=r"'taken' goes from .* in experiment 'b'.*time_step='1h'"):
        read(holed, **options)


def test_a_coordinate_named_time_survives_the_renaming_of_its_dimension():
    messy = ONE.isel(time=SHUFFLE).swap_dims(time="obs")
    assert_same(read({"y": messy.y}), read(ONE))
    assert_same(read(messy, time_dim="obs"), read(ONE))


def test_lengths_may_accompany_padded_dates():
    (data, clean), options = survey(), {"experiment_dim": "campaign", "time_dim": "obs"}
    assert_same(read(data, lengths=[6, 5], **options), read(clean))
    assert read(data, lengths=[6, 2], **options).lengths.tolist() == [6, 2]
    with pytest.raises(ValueError, match=r"only \[6, 5\] rows have times"):
        read(data, lengths=[6, 6], **options)


def test_one_of_several_clocks_must_be_named():
    data = ONE.drop_vars("time").assign_coords(taken=("time", HOURS))
    assert_same(read(data), read(ONE))
    data = data.assign_coords(sent=("time", HOURS[SHUFFLE]))
    with pytest.raises(ValueError, match=r"'taken' and 'sent'.*time_dim='taken'"):
        read(data)
    assert_same(read(data, time_dim="taken"), read(ONE))


@pytest.mark.parametrize(("dim", "time_dim"), [("obs", "obs"), ("time", None)])
def test_an_assimilator_follows_the_dates_along_its_time_dimension(dim, time_dim):
    data = ONE.rename(time="taken").swap_dims(taken=dim)
    online = ppl_rom.Assimilator(decay, time_dim=time_dim, time_step="1h")
    online.extend(data.isel({dim: [0, 1]}))
    online.extend(data.isel({dim: [2, 4]}))
    assert online.steps == 5


def test_a_model_that_cannot_take_the_data_is_told_its_dims():
    data = survey()[0].transpose("campaign", "sensor", "obs")
    for options, fixes in [({}, "experiment_dim=.*"), ({"experiment_dim": "campaign"}, "")]:
        with pytest.raises((TypeError, ValueError)) as raised:
            ppl_rom.sample(decay, data, **options)
        (note,) = (note for note in raised.value.__notes__ if "dims" in note)
        assert re.search(f"'campaign': 2, 'sensor': 3, 'obs': 6.*{fixes}time_dim=", note)
        assert ("experiment_dim=" in note) == bool(fixes)


@pytest.mark.parametrize("shared", [[], ["start"]])
def test_a_gap_in_an_input_is_named_with_its_experiment_and_time(shared):
    data = [each.assign(push=xr.ones_like(each.time, float), spare=np.nan) for each in survey()[1]]
    data[1]["push"][2] = np.nan
    with pytest.raises(
        ValueError, match=r"^'push' holds NaN in experiment 'a', first at time=2021-04-06, and"
    ):
        ppl_rom.sample(lambda spare, y, push: decay(y, push), data, shared=shared)


def test_a_gap_that_the_model_steps_around_is_allowed():
    def model(y, push):
        decay(y, jnp.nan_to_num(push))

    data = ONE.assign(push=("time", [1, np.nan, 1, 1, 1, 1]))
    found, clean = (read_experiments(model, read(d, model))[0] for d in (data, data.fillna({"push": 0})))
    z = np.zeros((16, 3))
    np.testing.assert_array_equal(*(e.program.evaluate(z, e.data)["values"]["x"] for e in (found, clean)))


@pytest.mark.parametrize(("name", "options"), [("run", {}), ("campaign", {"experiment_dim": "campaign"})])
@pytest.mark.parametrize("labels", [["b", "a"], [7, 3], HOURS[:2].as_unit("ns")])
def test_a_scalar_coordinate_labels_the_entries_of_a_list(name, options, labels):
    clean = CLEAN.assign_coords(experiment=labels)
    entries = [clean.isel(experiment=number).rename(experiment=name) for number in range(2)]
    assert_same(read(entries, **options), read(clean))


def test_a_scalar_coordinate_that_repeats_labels_nothing():
    assert "experiment" not in read([ONE.assign_coords(run=1)] * 2).coords


def test_a_spreadsheets_empty_rows_are_dropped():
    frame = csv("date,y\n2020-01-02,2\n,\n2020-01-01,1\n,\n", parse_dates=["date"])
    assert read(frame, level).experiment(0)["y"].tolist() == [1, 2]


UNEVEN = xr.Dataset({"y": ("time", [0.0, 1, 2, 4, 5])}, {"time": [0.0, 1, 2, 4, 5]})


def test_uneven_times_pass_if_the_model_is_told_of_them():
    for data, model, options in [
        (UNEVEN.assign(dt=("time", [1.0, 1, 1, 2, 1])), lambda y, dt: level(y, dt), {}),
        (UNEVEN, lambda y, time: numpyro.sample("y", dist.Normal(time), obs=y), {}),
        (UNEVEN.assign_coords(time=[0, 0.3, 1, 1.2, 3]), level, {}),
        (UNEVEN, lambda y: level(y), {"time_step": "row"}),
        (UNEVEN.assign_coords(time=[9, 8, 7, 6, 5]), lambda y: level(y), {"time_step": "row"}),
    ]:
        assert read(data, model, **options).experiment(0)["y"].tolist() == [0, 1, 2, 4, 5]
    with pytest.raises(ValueError, match=r"from 2\.0 to 4\.0"):  # its scan may just look up a forcing
        read(UNEVEN, level)
    assert read(UNEVEN, level, time_step=1).experiment(0)["time"].tolist() == [0, 1, 2, 3, 4, 5]


def csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


WITH_PUSH = ONE.assign(push=("time", np.ones(6)))
REFUSED = {
    r"from 2021-03-28 to 2021-03-28 02:00:00.*time_step='1h'": (ONE.drop_isel(time=3), {}),
    "in experiment 'a', but its usual step": (
        [CLEAN.isel(experiment=0), CLEAN.isel(experiment=1, time=[0, 2])],
        {},
    ),
    "'time' is repeated.*23:00:00": (ONE.isel(time=[0, 1, 1, 2]), {}),
    "repeated rows for time=.*, sensor=s2": (pd.concat([LONG, LONG[:1]]), {}),
    "runs backwards": (ONE.assign_coords(time=-np.arange(6)), {}),
    "blank in 1 of 6 rows, first in row 2": (ONE.assign_coords(time=HOURS.where(HOURS[2] != HOURS)), {}),
    "not a whole number of steps of time_step='2h'": (ONE, {"time_step": "2h"}),
    "must be a frequency": (ONE, {"time_step": 1}),
    "must be a positive number": (ONE.assign_coords(time=np.arange(6)), {"time_step": "1h"}),
    "needs labels": (ONE.drop_vars("time"), {"time_step": 1}),
    "'push' has no value for some": (WITH_PUSH.drop_isel(time=3), {"time_step": "1h"}),
    "'push' has no times to go by": ({"y": WIDE.iloc[SHUFFLE], "push": np.ones(6)}, {}),
    "different kinds of 'time'": ({"y": WIDE, "push": WIDE.s2.tz_localize("UTC")[1:]}, {}),
    "lengths= counts rows": (CLEAN.isel(time=SHUFFLE), {"lengths": [6, 3]}),
    r"other 'sensor' labels.*coords=": ([ONE, ONE.sortby("sensor")], {}),
    r"\['s1'\], which are not in coords=": (ONE, {"coords": {"sensor": ["s2", "s10", "S1"]}}),
    "'sensor' labels in no fixed order": (LONG.sample(frac=1, random_state=0), {}),
    "in experiment 'b' is at 2021-03-27 23:00:00": (LONG[3:], {}),
    "Two experiments have the label 'a'": (CLEAN.assign_coords(experiment=["a", "a"]), {}),
    "time_dim='date' is not among": (ONE, {"time_dim": "date"}),
    r"pass \{'y': frame\}": (WIDE, {}),
    "no name, and is out of order": (pd.DataFrame({"y": [3.0, 1, 2]}).sort_values("y"), {"model": level}),
    "'Y ' may be 'y'": (csv("Y \n1"), {}),
    "stacked with other labels": (xr.Dataset(LONG.to_frame()), {}),
    "skiprows=": (csv("A title,\nday,y\n1,1"), {}),
    "goes from 1 to 3": ([{"y": Y[0, :4]}, {"y": Y[0, :3]}], {"coords": {"time": [0, 1, 3, 4]}}),
    "sep=": (csv("date;y\n2020-01-01;1"), {}),
    "'day' holds times as text": (csv("day,y\n02/01/2020,1\n01/01/2020,2"), {}),
    "'time' holds times as text": (ONE.assign_coords(time=HOURS.astype(str)), {}),
    r"'y' holds text.*'-' at 1.*na_values=": (csv("y\n1.5\n-\n2"), {}),
    r"'y\.b' holds text.*'1,5'.*decimal=": ({"y": csv("a;b\n1;1,5", sep=";")}, {}),
    "all hold times": (pd.DataFrame({"y": 1.0, "sent": HOURS, "received": HOURS}), {}),
    "from 1 to 3, but": (pd.DataFrame({"y": [1, 2, None, 4, 5]}).dropna(), {"model": level}),
    "holds dates": ({"y": Y[0], "push": [datetime.date(2020, 1, 1)] * 6}, {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_could_be_misread_is_refused_by_name(message):
    data, options = REFUSED[message]
    with pytest.raises(ValueError, match=message):
        read(data, **options)


def test_a_step_in_the_wrong_unit_is_refused_at_once():
    with pytest.raises(MemoryError, match="steps of time_step='1ns'"):
        read(ONE, time_step="1ns")


@settings(max_examples=10)
@given(st.permutations(range(6)), st.permutations(range(3)), st.permutations(CLEAN.y.dims))
def test_no_order_of_rows_sensors_or_dims_matters(rows, sensors, dims):
    messy = CLEAN.isel(time=[row for row in rows if row != 3], sensor=sensors).transpose(*dims)
    assert_same(read(messy, time_step="1h", **ORDER), read(CLEAN))


def test_a_messy_table_gives_the_clean_draws_and_predictions_on_its_own_clock(tmp_path):
    options = {"draws": 20, "progress": False}
    clean = ppl_rom.sample(decay, CLEAN, dims={"x": ["sensor"]}, **options)
    table = LONG.dropna().astype("Int64").rename_axis(["run", "date", "sensor"]).reset_index()
    table["date"] = table["date"].dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")
    table = table.sort_values(["run", "date"], ascending=False).set_index(["run", "date", "sensor"])
    idata = ppl_rom.sample(decay, table, dims={"x": ["date", "sensor"]}, time_step="1h", **ORDER, **options)
    xr.testing.assert_equal(idata.posterior["x"], clean.posterior["x"])
    xr.testing.assert_equal(idata.observed_data["y"], clean.observed_data["y"])

    idata.to_netcdf(str(tmp_path / "draws.nc"))
    ppl_rom.build_rom(tmp_path / "draws.nc", rank=3).save(tmp_path / "rom.nc")
    start = idata.posterior["x"].isel(chain=0, draw=0, time=-1)
    predicted = ppl_rom.load_rom(tmp_path / "rom.nc").predict(start, 2)
    expected = pd.date_range("2021-03-28 06:00", periods=2, freq="h", tz="Europe/Paris")
    assert list(map(str, predicted.indexes["time"])) == list(map(str, expected))
    np.testing.assert_allclose(predicted.isel(time=0), 0.8 * start, rtol=1e-3)
