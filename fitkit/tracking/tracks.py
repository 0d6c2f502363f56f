"""The public track fits: `KalmanTrack` for one track, and `fit_tracks` for an array of tracks."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fitkit.errors import FitError, InputError, import_extra
from fitkit.kalman.state_estimates import State, States
from fitkit.tracking.arguments import build_sample
from fitkit.tracking.detector import PION_MASS, Detector
from fitkit.tracking.fitter import fit_sample
from fitkit.tracking.hit_sample import STATUS_MESSAGES, Status
from fitkit.tracking.hit_table import HitTable
from fitkit.tracking.layers import Perigee
from fitkit.tracking.track_results import TrackResults

_SINGLE_TRACK_OUTPUTS = ("smoothed values", "smoothed errors", "smoothed factor")


class KalmanTrack(TrackResults):
    """The Kalman fit of one charged track, with multiple scattering and energy loss.

    The state is loc0, loc1, phi, theta and qop = charge / |p|, on arrival at each layer. The fit is seeded
    from the hits and iterated, with the scattering at the smoothed momentum, so the result is independent of
    the seed.

    Parameters
    ----------
    detector : Detector
    hits : array_like or table
        Shape (layers, 2), with NaN for holes; or the rows of one track, as for `fit_tracks`.
    mass : float, optional
        The mass hypothesis in GeV. The default is that of a charged pion.
    momentum, charge : optional
        `momentum` fixes |p| on the first layer and, in a field, requires `charge`, in units of e. Without
        `momentum` only the magnitude of `charge` is used, and the sign is fitted.
    errors : array_like, optional
        Standard deviations of the hits, which replace the resolutions of the layers.
    covariance : array_like, optional
        In place of `errors`: the 2 × 2 covariance of the two values of a hit, or one such matrix per hit.
    prior : Estimate or (mean, covariance), optional
        Independent information on the state on the first layer.
    outlier_chi2 : float, optional
        A hit whose leave-one-out chi-square exceeds this is treated as a hole.
    iterate : bool, optional
        False runs a single pass, linearised at the filtered states. That requires `prior`.

    Raises
    ------
    FitError
        If the track cannot be fitted.

    Examples
    --------
    >>> import fitkit as fk
    >>> layers = [fk.Cylinder(r, (0.01, 0.1), fk.Material.silicon(0.3)) for r in (40, 80, 160, 320)]
    >>> barrel = fk.Detector(layers, field=(0, 0, 2))
    >>> track = fk.KalmanTrack(barrel, barrel.simulate(2.0, charge=-1, seed=1).hits)
    >>> track.charge, round(track.momentum.value, 1), track.ndf
    (-1, 2.0, 3)
    """

    _is_single = True

    def __init__(
        self,
        detector: Detector,
        hits: Any,
        mass: float = PION_MASS,
        *,
        momentum: float | None = None,
        charge: float | None = None,
        errors: ArrayLike | None = None,
        covariance: ArrayLike | None = None,
        prior: Any = None,
        outlier_chi2: float | None = None,
        iterate: bool = True,
    ) -> None:
        sample = build_sample(
            detector, hits, mass, momentum=momentum, charge=charge, errors=errors, covariance=covariance,
            prior=prior, outlier_chi2=outlier_chi2, iterate=iterate, is_single=True,
        )  # fmt: skip
        if isinstance(sample, HitTable):
            sample = sample.build_chunk(np.arange(1))[0]
        for status, mask in sample.find_invalid_values().items():
            for _, layer, column in np.argwhere(mask):
                raise InputError(f"KalmanTrack: at hits[{layer}, {column}], {STATUS_MESSAGES[status]}.")
        super().__init__(sample, fit_sample(sample, _SINGLE_TRACK_OUTPUTS))
        if not self.valid:
            value_count = sample.count_measured_values()[0]
            raise FitError(f"KalmanTrack with {value_count} measured values: {self.reason}.")

    def _build_report(self) -> tuple[list[str], State | States | None]:
        if not self.valid:
            return [f"Invalid track: {self.reason}"], None
        hit_count = np.count_nonzero(~np.isnan(self.hits).all(axis=1) & ~self.outliers)
        outliers = (
            f", outliers on layers {np.flatnonzero(self.outliers).tolist()}" * self.outliers.any().item()
        )
        header = f"Track with {hit_count} hits{outliers}, chi2/ndf = {self.chi2:.4g}/{self.ndf}"
        header += f", p = {self.momentum} GeV" if self.charge else ""
        return [header], self.perigee if self.charge and not self.detector.is_along_z else self.smoothed


class Perigees(States):
    """The perigees of `Tracks`. `get_tracks` returns that fit, whose layers a vertex fit needs."""

    def __init__(self, states: States, get_tracks: Callable[[], Tracks]) -> None:
        vars(self).update(vars(states))
        self.get_tracks = get_tracks

    def __getitem__(self, key: Any) -> Any:
        selection = super().__getitem__(key)
        if isinstance(selection, States) and selection.values.ndim == 2:
            rows = np.arange(len(self))[key]
            return Perigees(selection, functools.partial(_select_tracks, self.get_tracks, rows))
        return selection


def _select_tracks(get_tracks: Callable[[], Tracks], rows: Any) -> Any:
    return get_tracks()[rows]


class Tracks(TrackResults):
    """The result of `fit_tracks`: the attributes of `KalmanTrack` as arrays with a leading track axis.

    `tracks[i]` is a `KalmanTrack`, and `tracks[mask]` a selection. For hits from a table, the arrays with a
    row per layer, such as `smoothed.values`, have no track axis: their rows are those of the table.

    Parameters
    ----------
    sample, results
        The validated input and the output arrays, which `fit_tracks` supplies.

    Examples
    --------
    >>> import fitkit as fk
    >>> barrel = fk.Detector([fk.Cylinder(r, (0.01, 0.1)) for r in (40, 80, 160, 320)], field=(0, 0, 2))
    >>> tracks = fk.fit_tracks(barrel, barrel.simulate([1.0, 2.0, 3.0], seed=1).hits)
    >>> len(tracks[tracks.momentum.value > 1.5])
    2
    """

    def __len__(self) -> int:
        return len(self.sample)

    def __iter__(self) -> Iterator[KalmanTrack]:
        # One pass for all tracks takes less time than their construction, and spares a refit of each.
        self._get_raw_output("smoothed values", "smoothed errors")
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        is_single = isinstance(key, int | np.integer)
        rows = [range(len(self))[operator.index(key)]] if is_single else key
        selection = object.__new__(KalmanTrack if is_single else Tracks)
        sample, results = self.sample.select_tracks(rows), self.sample.select_results(self._results, rows)
        if is_single and isinstance(sample, HitTable):
            sample = sample.build_chunk(np.arange(1))[0]
        TrackResults.__init__(selection, sample, results)
        return selection

    @functools.cached_property
    def perigee(self) -> Any:
        """d0, z0, phi, theta and qop at the closest approach to the z axis, before all material."""
        # A new object on the same arrays avoids a reference cycle, which would delay their release.
        get_tracks = functools.partial(Tracks, self.sample, self._results)
        return Perigees(self._build_target_state(Perigee(), self._results), get_tracks)

    @property
    def identifiers(self) -> Any:
        """The sorted values of a table's column track, or else the indices of the tracks."""
        if isinstance(self.sample, HitTable):
            return self._format_output(self.sample.layout.identifiers)
        return np.arange(len(self))

    @property
    def track_indices(self) -> Any:
        """The index of the track of each row of `hits`."""
        return self._format_steps(self.sample.track_indices)

    def to_pandas(self) -> Any:
        """Convert to a pandas data frame with a row per track, indexed by `identifiers`.

        Returns
        -------
        pandas.DataFrame
            The perigee parameters, momentum and pt, each with a column "..._error"; and charge, chi2, ndf,
            p_value, hit_count, outlier_count, valid and reason. hit_count excludes the outliers.

        Examples
        --------
        >>> import fitkit as fk
        >>> barrel = fk.Detector([fk.Cylinder(r, (0.01, 0.1)) for r in (40, 80, 160, 320)], field=(0, 0, 2))
        >>> tracks = fk.fit_tracks(barrel, barrel.simulate([1.0, 2.0], seed=1).hits)
        >>> tracks.to_pandas()["pt"].round(1).tolist()
        [1.0, 2.0]
        """
        pandas, columns = import_extra("pandas", "to_pandas"), dict[str, Any]()
        estimates = {name: self.perigee[name] for name in self.perigee.names}
        for name, estimate in (estimates | {"momentum": self.momentum, "pt": self.pt}).items():
            columns |= {name: estimate.value, f"{name}_error": estimate.error}
        columns |= {"charge": self.charge, "chi2": self.chi2, "ndf": self.ndf, "p_value": self.p_value}
        is_used = ~np.isnan(self.hits).all(axis=-1) & ~self.outliers
        for name, mask in (("hit_count", is_used), ("outlier_count", self.outliers)):
            columns[name] = np.bincount(self.track_indices[mask], minlength=len(self))
        columns |= {"valid": self.valid, "reason": self.reason}
        return pandas.DataFrame(columns, index=pandas.Index(self.identifiers, name="track"))

    def _build_report(self) -> tuple[list[str], None]:
        counts, chi2 = np.bincount(self._results["status"], minlength=len(Status)), np.nansum(self.chi2)
        lines = [f"{len(self)} tracks, {counts[0]} valid, chi2/ndf = {chi2:.6g}/{self.ndf.sum()}"]
        return lines + [
            f"  {counts[k]} invalid: {STATUS_MESSAGES[k]}" for k in Status if k and counts[k]
        ], None


def fit_tracks(
    detector: Detector,
    hits: Any,
    mass: ArrayLike = PION_MASS,
    *,
    momentum: ArrayLike | None = None,
    charge: ArrayLike | None = None,
    errors: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    prior: Any = None,
    outlier_chi2: float | None = None,
    iterate: bool = True,
) -> Tracks:
    """Fit many tracks as `KalmanTrack` does, in vector lanes and threads.

    A track that cannot be fitted is not `valid`, has a `reason`, and does not affect the others.

    Parameters
    ----------
    detector : Detector
    hits : array_like or table
        Shape (tracks, layers, 2), with NaN for holes. Or a `Dataset`, data frame or mapping with the columns
        track, surface, loc0 and loc1: a row per crossed surface, each track's rows in crossing order, and NaN
        where nothing was measured. The tracks are then in the order of their sorted identifiers.
    mass, momentum, charge
        As for `KalmanTrack`: one for all tracks, one per track, or the name of a column of the table.
    errors, covariance
        As for `KalmanTrack`: one for all hits, or one per hit.
    prior
        As for `KalmanTrack`: one for all tracks, or one per track.
    outlier_chi2, iterate
        As for `KalmanTrack`.

    Returns
    -------
    Tracks

    Examples
    --------
    >>> import numpy as np, fitkit as fk
    >>> barrel = fk.Detector([fk.Cylinder(r, (0.01, 0.1)) for r in (40, 80, 160, 320)], field=(0, 0, 2))
    >>> hits = barrel.simulate([1.0, 2.0, 3.0], seed=1).hits
    >>> hits[1, 1:] = np.nan
    >>> fk.fit_tracks(barrel, hits).momentum.value.round(1)
    array([ 1., nan,  3.])
    """
    sample = build_sample(
        detector, hits, mass, momentum=momentum, charge=charge, errors=errors, covariance=covariance,
        prior=prior, outlier_chi2=outlier_chi2, iterate=iterate,
    )  # fmt: skip
    return Tracks(sample, fit_sample(sample, []))
