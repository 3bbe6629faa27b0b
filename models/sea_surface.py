"""Real sea-surface temperatures: 54 months of the equatorial belt, seen by a few noisy sensors.

The state is each cell's anomaly from its own mean. The prior knows only that the field is smooth and
persists: it is a sum of 144 cosine modes, whose coefficients are independent stationary AR(1) series.

The data are the Met Office's OSTIA analysis (UK Open Government Licence), from `iris-sample-data`.
"""

from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr
from jax.typing import ArrayLike
from numpyro.contrib.control_flow import scan

WAVES = (3, 48)  # cosines in latitude and in longitude
PERSISTENCE = 0.85  # the AR(1) coefficient, per month
NOISE = 0.3  # K


@dataclass(frozen=True, eq=False)
class SeaSurface:
    """`model` is the program. `records` holds its data `y`, and the full field `x` to judge results by."""

    records: xr.Dataset
    latitude_waves: np.ndarray  # (latitude, 3)
    longitude_waves: np.ndarray  # (longitude, 48)
    sea: np.ndarray  # (latitude, longitude), False on land
    sensor_modes: np.ndarray  # (sensor, 144): each mode's value at each sensor
    scales: np.ndarray  # (144,): the coefficients' prior sds, in K

    def model(self, y: ArrayLike | None = None, length: int | None = None) -> None:
        """The NumPyro program. `y` has dims (time, sensor); without it, give `length`."""
        shock_scales = self.scales * np.sqrt(1 - PERSISTENCE**2)

        def step(previous: jax.Array, y_t: jax.Array | None) -> tuple[ArrayLike, None]:
            now = numpyro.sample(
                "coefficients", dist.Normal(PERSISTENCE * previous, shock_scales).to_event(1)
            )
            numpyro.deterministic("x", self.field(now))
            numpyro.sample("y", dist.Normal(self.sensor_modes @ now, NOISE).to_event(1), obs=y_t)
            return now, None

        scan(step, numpyro.sample("start", dist.Normal(0, self.scales).to_event(1)), y, length=length)

    def field(self, coefficients: ArrayLike) -> jax.Array:
        """The anomaly (latitude, longitude) that 144 coefficients describe, with NaN on land."""
        anomaly = self.latitude_waves @ jnp.reshape(coefficients, WAVES) @ self.longitude_waves.T
        return jnp.where(self.sea, anomaly, jnp.nan)


def load(seed: int = 0, sensors: int = 120, missing: float = 0.2) -> SeaSurface:
    """Put `sensors` in random sea cells, add noise, and lose each reading with probability `missing`."""
    x = anomalies()
    sea = x.notnull().all("time").values
    rng = np.random.default_rng(seed)
    rows, columns = rng.choice(np.argwhere(sea), sensors, replace=False).T
    y = x.values[:, rows, columns] + NOISE * rng.standard_normal((x.sizes["time"], sensors))
    y[rng.random(y.shape) < missing] = np.nan
    records = xr.Dataset(
        {"y": (("time", "sensor"), y, {"long_name": "measured anomaly", "units": "K"}), "x": x},
        coords={
            "sensor": np.arange(sensors),
            "sensor_latitude": ("sensor", x.latitude.values[rows]),
            "sensor_longitude": ("sensor", x.longitude.values[columns]),
        },
    )

    latitude_waves, longitude_waves = map(_cosines, sea.shape, WAVES)
    j, i = np.indices(WAVES)
    scales = 1 / (1 + (i / 12) ** 2 + j**2)
    variance = latitude_waves**2 @ scales**2 @ longitude_waves.T**2
    at_sensors = latitude_waves[rows, :, None] * longitude_waves[columns, None, :]
    typical = np.sqrt(variance[sea].mean())
    return SeaSurface(
        records=records,
        latitude_waves=latitude_waves,
        longitude_waves=longitude_waves,
        sea=sea,
        sensor_modes=at_sensors.reshape(sensors, -1),
        scales=scales.ravel() / typical,
    )


def anomalies() -> xr.DataArray:
    """The full field (time, latitude, longitude) less each cell's mean, with NaN on land."""
    try:
        import iris_sample_data
    except ImportError as error:
        raise ImportError("The sea-surface data need `pip install iris-sample-data`.") from error

    ostia = xr.load_dataset(Path(iris_sample_data.path) / "ostia_monthly.nc", engine="h5netcdf")
    temperature = ostia.surface_temperature.reset_coords(drop=True).drop_encoding().astype(np.float64)
    anomaly = (temperature - temperature.mean("time")).rename("x")
    anomaly.attrs = {"long_name": "sea-surface temperature anomaly", "units": "K"}
    anomaly.time.attrs.clear()  # they point to variables that are left behind
    return anomaly


def _cosines(cells: int, waves: int) -> np.ndarray:
    return np.cos(np.pi * np.outer(np.arange(cells) + 0.5, np.arange(waves)) / cells)
