"""Each form of plain trajectories must give the ROM that the clean form gives, or be refused by name."""

import io

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan

import ppl_rom
from ppl_rom import build_rom, load_rom
from ppl_rom.data.records import read_data

DAYS = pd.date_range("2021-03-25", periods=8)
LENGTHS = [6, 8, 5]
# Noise, so that the ROM depends on every snapshot, on their order and on where each experiment ends.
CLEAN = xr.DataArray(
    np.random.default_rng(0).normal(size=(3, 8, 4)),
    {"time": DAYS, "cell": list("dacb")},
    ("experiment", "time", "cell"),
    "x",
)
RUNS = [CLEAN[number, :length] for number, length in enumerate(LENGTHS)]
LATER = [run.assign_coords(time=run.time + pd.Timedelta(days=3 * at)) for at, run in enumerate(RUNS)]
PADDED = xr.concat(RUNS, "experiment", join="outer")
BOUNDS = (("time", "nv"), np.c_[np.arange(8), np.arange(1, 9)])
OWN_DATES = (("experiment", "obs"), np.array([DAYS + pd.Timedelta(days=40 * at) for at in range(3)]))
BY_ROW = CLEAN.drop_vars("time").rename(time="obs")
GAPPY = xr.DataArray(np.ones((3, 8, 9)), dims=("experiment", "time", "sensor")).shift(time=-2)
BLOWN_UP = CLEAN * xr.DataArray(
    [[1] * 8, [1, 1, 1, 30, 1e5, np.nan, np.nan, np.nan], [1] * 8], dims=CLEAN.dims[:2]
)


def operator(data, **options):
    """The ROM's map on the four cells."""
    return build_rom(data, rank=4, cutoff=0, **options).predict(np.eye(4), 1).values[:, 0]


def least_squares(runs):
    before, after = (np.concatenate([run.values[part] for run in runs]) for part in np.s_[:-1, 1:])
    return np.linalg.lstsq(before, after)[0]


EQUAL = {
    "a run dimension": CLEAN.rename(experiment="run"),
    "members": CLEAN.rename(experiment="member"),
    "runs after time": CLEAN.rename(experiment="run").transpose("time", ...),
    "runs among draws": CLEAN.rename(experiment="run").expand_dims(["chain", "draw"]),
    "experiments labelled by dates": CLEAN.assign_coords(experiment=DAYS[:3]),
    "dated runs": CLEAN.rename(experiment="run", time="when").assign_coords(run=DAYS[:3]),
    "newest first": CLEAN[:, ::-1],
    "newest first, in a zone": CLEAN.assign_coords(time=DAYS.tz_localize("Europe/Paris"))[:, ::-1],
    "newest first, as periods": CLEAN.assign_coords(time=DAYS.to_period())[:, ::-1],
    "newest first, in a coordinate": CLEAN.swap_dims(time="obs")[:, ::-1],
    "newest first, beside row numbers": BY_ROW[:, ::-1].assign_coords(obs=range(8), time=("obs", DAYS[::-1])),
    "newest first, on own dates": BY_ROW.assign_coords(time=OWN_DATES)[:, ::-1],
    "time marked by CF": CLEAN.rename(time="k").assign_coords(k=("k", np.arange(8), {"axis": "T"})),
    "declared bounds": xr.Dataset({"x": CLEAN, "edges": BOUNDS}).assign_coords(
        time=CLEAN.time.assign_attrs(bounds="edges")
    ),
    "bounds by name": xr.Dataset({"x": CLEAN, "time_bnds": BOUNDS}),
    "a list": list(CLEAN),
    "labels in columns": CLEAN.to_series().unstack(sort=False).rename_axis(["run", "date"]).reset_index(),
}


@pytest.mark.parametrize("form", EQUAL)
def test_a_form_gives_the_clean_rom(form):
    assert_allclose(operator(EQUAL[form]), least_squares(CLEAN), atol=1e-10)


UNEQUAL = {
    "a list": RUNS,
    "a tuple of Datasets": tuple(run.to_dataset() for run in RUNS),
    "a list without labels": [run.drop_vars(["time", "cell"]) for run in RUNS],
    "a list in several orders": [RUNS[0], RUNS[1].sortby("cell").T, RUNS[2][::-1]],
    "a list of frames": [run.to_pandas() for run in RUNS],
    "a list on own dates": LATER,
    "a list of padded runs": list(PADDED),
    "a list on disk": [run.chunk() for run in RUNS],
    "a list packed in two ways": [(RUNS[0] * 2).assign_attrs(scale_factor=0.5), *RUNS[1:]],
    "a list of files of one member": [run.expand_dims(member=[at]) for at, run in enumerate(RUNS)],
    "xr.concat": PADDED,
    "padding by a fill value": PADDED.fillna(-9999).assign_attrs(_FillValue=-9999.0),
    "chunks with their lengths": PADDED.chunk().to_dataset().assign(n_steps=("experiment", LENGTHS)),
    "xr.concat of runs, newest first": PADDED.rename(experiment="run")[:, ::-1],
    "xr.concat on own dates": xr.concat(LATER, "experiment", join="outer"),
    "a list on own dates of another name": [run.rename(time="when") for run in LATER],
    "pd.concat with a column of dates": pd.concat(
        [run.to_pandas().reset_index() for run in RUNS], keys=range(3), names=["run"]
    ),
    "pd.concat with a column of runs": pd.concat(
        [run.to_pandas().rename_axis(None).assign(run=at) for at, run in enumerate(RUNS)]
    ),
    "pd.concat": pd.concat([run.to_pandas() for run in RUNS], keys=range(3)),
    "pd.concat on own dates": pd.concat([run.to_pandas() for run in LATER], keys=list("abc"), names=["run"]),
}


@pytest.mark.parametrize("form", UNEQUAL)
def test_runs_of_unequal_length_give_the_clean_rom(form):
    assert_allclose(operator(UNEQUAL[form]), least_squares(RUNS), atol=1e-10)


@pytest.mark.parametrize("method", ["pod", "dmd", "opinf"])
def test_unequal_runs_count_as_they_do_in_the_results_of_sample(method, tmp_path):
    groups = {
        "posterior": CLEAN.to_dataset(),
        "constant_data": xr.Dataset({"n_steps": ("experiment", LENGTHS)}),
    }
    expected = build_rom(xr.DataTree.from_dict(groups), method=method, rank=2)
    PADDED.rename(experiment="run").to_netcdf(tmp_path / "runs.nc", engine="h5netcdf")
    for data in (RUNS, tmp_path / "runs.nc"):
        found = build_rom(data, method=method, rank=2)
        xr.testing.assert_allclose(found.summary().data, expected.summary().data)


def test_square_runs_are_stacked_by_the_names_of_their_dims():
    square = CLEAN[:, :4].drop_vars("cell")
    assert_allclose(operator([square[0], square[1].T, square[2]]), least_squares(square), atol=1e-10)


def test_a_mask_is_no_padding():
    masked = PADDED.where(PADDED.cell != "d")
    rom = build_rom(masked, rank=3, cutoff=0)
    found = rom.predict(np.eye(4)[1:], 1).values[:, 0, 1:]
    assert_allclose(found, least_squares([run[:, 1:] for run in RUNS]), atol=1e-10)


def test_a_list_keeps_its_labels_and_its_clock(tmp_path):
    runs = [run.rename(time="when").assign_coords(run=name) for run, name in zip(LATER, "bca", strict=True)]
    build_rom(runs, time_dim="when", rank=2).save(tmp_path / "rom.nc")
    rom = load_rom(tmp_path / "rom.nc")
    assert rom.summary().data.experiment.values.tolist() == list("bca")
    assert (rom.predict(runs[2][-1], 2).when == pd.date_range("2021-04-05", periods=2)).all()


def test_predictions_from_reversed_dates_go_forward():
    predicted = build_rom(CLEAN[:, ::-1], rank=2).predict(CLEAN[0, -1], 2)
    assert (predicted.time == pd.date_range("2021-04-02", periods=2)).all()


def test_in_a_programs_draws_an_axis_after_time_stays_in_the_state():
    draws = CLEAN.rename(experiment="draw", cell="member").expand_dims("chain")
    assert build_rom(draws, rank=2).basis.dims == ("mode", "member")


@pytest.mark.parametrize("dims", [("time", "member"), ("case", "time"), ("time", "member", "cell")])
def test_members_that_may_be_parts_stay_in_the_state_with_a_warning(dims):
    data = xr.DataArray(np.random.default_rng(0).normal(size=[5] * len(dims)), dims=dims)
    with pytest.warns(UserWarning, match=r"part of its state.*\.rename\((member|case)='experiment'\)"):
        assert build_rom(data, rank=2).center.dims == tuple(dim for dim in dims if dim != "time")


def test_only_the_state_shows_where_an_experiment_ends():
    found = operator(xr.Dataset({"x": CLEAN, "y": GAPPY}), var_names="x")
    assert_allclose(found, least_squares(CLEAN), atol=1e-10)


def test_columns_go_into_the_index_only_if_they_are_labels():
    frame = CLEAN[0].to_pandas().rename(columns={"d": "cases"}).assign(cases=[1, 1, 1, 2, 2, 2, 5, 5])
    assert_allclose(operator(frame), least_squares([frame]), atol=1e-10)
    numbered = frame.reset_index(drop=True).assign(k=range(8))
    assert_allclose(operator(numbered, time_dim="k"), least_squares([frame]), atol=1e-10)


def test_growth_is_no_blow_up():
    growing = [run * xr.DataArray(3.0 ** np.arange(len(run)), dims="time") for run in RUNS]
    found = operator(xr.concat(growing, "experiment", join="outer"))
    assert_allclose(found, least_squares(growing), atol=1e-8)


@pytest.mark.parametrize("method", ["dmd", "opinf"])
def test_a_lists_coordinates_may_drive_the_dynamics(method):
    runs = [
        run.assign_coords(nu=float(at), u=("time", np.sin(at + np.arange(len(run)))))
        for at, run in enumerate(RUNS)
    ]
    variables = [run.reset_coords(["nu", "u"]) for run in runs]
    forecasts = []
    for data in (
        runs,
        xr.concat(variables, "run", join="outer", data_vars="all").isel(time=slice(None, None, -1)),
    ):
        rom = build_rom(data, method=method, rank=2, var_names="x", params="nu", inputs="u")
        forecasts.append(rom.predict(RUNS[1][2], 3, params={"nu": 1.0}, inputs=variables[1].u))
    xr.testing.assert_allclose(*forecasts)


def test_own_dates_label_a_forecast():
    data = BY_ROW.assign_coords(date=OWN_DATES)
    predicted = build_rom(data, rank=2, time_dim="obs").predict(data[1, -1], 2)
    assert (predicted.obs == pd.date_range("2021-05-12", periods=2)).all()


def test_a_list_too_large_to_stack_is_sent_to_dask():
    endless = xr.DataArray(np.broadcast_to(np.ones(10**5), (10**8, 10**5)), dims=("time", "cell"))
    with pytest.raises(MemoryError, match=r"Stacking 2 experiments.*Dask"):
        build_rom([endless, endless[:5]])


REFUSED = {
    r"number 1 reaches .* NaN from snapshot number 5. Did the simulator blow up\?": BLOWN_UP,
    "pass a list of them without the NaN": list(BLOWN_UP),
    "not finite at experiment=0, time=2021-03-31.*pass a list": PADDED.chunk(),
    r"stacks \['experiment', 'time'\].*unstack": CLEAN.stack(sample=["experiment", "time"]),
    "laid end to end, pass them as a list": xr.concat(RUNS, "time"),
    "'obs' goes from 2021-03-26 to 2021-03-28": BY_ROW.assign_coords(time=OWN_DATES)[:, [0, 1, 3, 4, 5]],
    r"Which of the dims \['member', 'run'\]": CLEAN.rename(experiment="run").expand_dims(member=2),
    "does 'campaign' count trajectories": CLEAN.rename(experiment="campaign"),
    "no time axis.*time_dim=": [run.drop_vars("time").rename(time="k") for run in RUNS],
    "'cell' labels differ from those of the first": [RUNS[0], RUNS[1].assign_coords(cell=list("abce"))],
    "different kinds of 'time'": [RUNS[0], RUNS[1].drop_vars("time")],
    "even, increasing time steps": [RUNS[0], RUNS[1][::2]],
    "Each entry of a list is one experiment": [CLEAN, CLEAN],
    "Label a plain array": [run.values for run in RUNS],
    "not finite at experiment=1, time=2021-03-27": PADDED.where(PADDED[1, 2] != PADDED),
    "not finite at experiment=0, time=2021-03-30": PADDED.where(PADDED[0, 5, 0] != PADDED),
    "is empty: it has no experiments": [],
    "is empty: the table": RUNS[0].to_pandas()[:0],
    "is empty: its sizes": CLEAN[:, :0],
    "entry of the list is empty": [RUNS[0], RUNS[1][:0]],
    "number 2 is empty": PADDED.where(PADDED.experiment < 2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_could_be_misread_is_refused_by_name(message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_rom(REFUSED[message])


def decay(y, rate=0.9):
    def step(x, y_t):
        numpyro.deterministic("x", x)
        numpyro.sample("y", dist.Normal(x, 0.5).to_event(1), obs=y_t)
        return rate * x, None

    scan(step, numpyro.sample("x0", dist.Normal().expand([4]).to_event(1)), y)


def test_sampled_experiments_may_be_labelled_by_dates(tmp_path):
    data = CLEAN.rename("y").assign_coords(experiment=DAYS[:3])
    idata = ppl_rom.sample(decay, data, draws=25, progress=False)
    for options in ({}, {"model": decay}):
        build_rom(idata, rank=4, **options).save(tmp_path / "rom.nc")
        assert_allclose(load_rom(tmp_path / "rom.nc").predict(np.ones(4), 1), 0.9, rtol=1e-3)


@pytest.mark.parametrize("form", ["pd.concat with a column of dates", "pd.concat with a column of runs"])
def test_sample_reads_concatenated_tables_as_experiments(form):
    records = read_data(decay, {"y": UNEQUAL[form]}, {}, {})
    assert records.lengths.tolist() == LENGTHS
    assert_allclose(records.experiment(2)["y"], RUNS[2], rtol=1e-6)


HEADER = pd.read_csv(io.StringIO("run,date,probe,y\n"), parse_dates=["date"])
EMPTY = {
    "a plain array": {"y": np.zeros((0, 4))},
    "beside a constant": {"y": np.zeros((0, 4)), "rate": np.ones(4)},
    "an entry of a list": [{"y": np.zeros((3, 4))}, {"y": np.zeros((0, 4))}],
    "a slice of dates": CLEAN.rename("y").sel(time=slice("2030", None)),
    "no experiments": CLEAN.rename("y")[:0],
    "an empty list": [],
    "a wide table": {"y": RUNS[0].to_pandas()[:0]},
    "a long table": HEADER.drop(columns="run").set_index(["date", "probe"]),
    "a long table of runs": HEADER.set_index(["run", "date", "probe"]),
}


@pytest.mark.parametrize("form", EMPTY)
def test_an_empty_record_is_called_empty(form):
    with pytest.raises(ValueError, match="The data is empty"):
        ppl_rom.sample(decay, EMPTY[form])


def test_an_empty_batch_is_called_empty():
    for y in (np.zeros((0, 4)), RUNS[0][:0], RUNS[0].to_pandas()[:0]):
        with pytest.raises(ValueError, match="The data is empty"):
            ppl_rom.Assimilator(decay).extend(y=y)
