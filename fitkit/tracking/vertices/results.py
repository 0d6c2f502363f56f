"""`Vertices`: the positions, refitted momenta and parents from `fit_vertices`."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
lazy from scipy import special

from fitkit.data import Dataset
from fitkit.errors import InputError, import_extra
from fitkit.estimates.covariance import set_read_only
from fitkit.estimates.formatting import Tabular
from fitkit.graph import Array
from fitkit.kalman.batch_arrays import Arrays
from fitkit.kalman.state_estimates import ComponentEstimates, State, States
from fitkit.tracking.extrapolation import compute_square_factors
from fitkit.tracking.vertices.fitter import STATUS_MESSAGES, Status, VertexFitter
from fitkit.tracking.vertices.sample import VertexSample

_MOMENTUM_NAMES = ("phi", "theta", "qop")


class Vertices(Tabular):
    """The result of `fit_vertices`, as arrays in the order of `identifiers`.

    `vertices[k]` is an `Estimate` of x, y, z and of phi_i, theta_i and qop_i for the i-th track of vertex k,
    with their full covariance. `vertices[mask]` is a selection. The numbers of a vertex that is not `valid`
    are NaN. `mass`, `momentum`, `pt`, `decay_length` and `decay_time` describe the parent, which is the sum
    of the tracks, and have the arrays `.value` and `.error`.

    Parameters
    ----------
    sample, results
        The validated input and the output arrays, which `fit_vertices` supplies.

    Examples
    --------
    >>> import fitkit as fk
    >>> barrel = fk.Detector([fk.Cylinder(r, (0.01, 0.01)) for r in (40, 80, 160, 320)], field=(0, 0, 2))
    >>> hits = barrel.simulate(1.0, phi=[-0.2, 0.2], charge=[1, -1], vertex=(20, 0, 0), seed=1).hits
    >>> kaons = fk.fit_vertices(fk.fit_tracks(barrel, hits), origin=(0, 0, 0))
    >>> kaons.mass.value.round(2), kaons.decay_length.value.round()
    (array([0.49]), array([20.]))
    """

    names = ("x", "y", "z")

    def __init__(self, sample: VertexSample, results: Arrays | None = None) -> None:
        self.sample = sample
        results = VertexFitter(sample).fit_sample() if results is None else results
        self._results = {name: set_read_only(array) for name, array in results.items()}
        self._parent_outputs: Arrays = {}

    def __len__(self) -> int:
        return len(self.sample)

    def __iter__(self) -> Iterator[State]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._positions[key]
        if isinstance(key, int | np.integer):
            return self._build_estimate(range(len(self))[operator.index(key)])
        indices = np.arange(len(self))[key]
        if indices.ndim != 1:
            raise InputError(
                f"Vertices: the index {key!r:.60} must select vertices. For entries, use .values."
            )
        return Vertices(*self.sample.select_vertices(indices, self._results))

    @property
    def identifiers(self) -> Any:
        """The sorted distinct values of `vertex`."""
        return self.sample.identifiers

    @property
    def values(self) -> Array:
        """x, y and z in mm, of shape (vertices, 3)."""
        return self._results["position"]

    @property
    def errors(self) -> Array:
        """The standard deviations of `values`."""
        return self._positions.errors

    @functools.cached_property
    def covariance(self) -> Array:
        """The covariances of `values`, of shape (vertices, 3, 3)."""
        return set_read_only(self._position_factor @ self._position_factor.mT)

    @property
    def chi2(self) -> Array:
        """The minimum chi-square, with the terms of the beam spot and the constraints."""
        chi2 = self._results["totals"][:, 0]
        return chi2 + self._results["constraint chi2"][:, 0] if self.sample.constraint_count else chi2

    @property
    def ndf(self) -> Any:
        """Twice the sum of the weights, less 3 without a beam spot, plus the number of constraints."""
        sample = self.sample
        count = sample.track_counts if sample.outlier_chi2 is None else self._results["totals"][:, 1]
        return np.where(
            self.valid, 2 * count - 3 * ("beam spot" not in sample.arrays) + sample.constraint_count, 0
        )

    @property
    def p_value(self) -> Array:
        """The probability of a larger `chi2`."""
        return np.asarray(special.chdtrc(self.ndf, self.chi2))

    @property
    def valid(self) -> Any:
        """Whether the fit succeeded. If not, `reason` gives the cause."""
        return self._results["status"][:, 0] == Status.VALID

    @property
    def reason(self) -> Any:
        """The cause of failure as text; empty for a valid fit."""
        return np.array(STATUS_MESSAGES, dtype=object)[self._results["status"][:, 0].astype(int)]

    @property
    def vertex_indices(self) -> Any:
        """The index of the vertex of each track."""
        return self.sample.vertex_indices.copy()

    @property
    def weights(self) -> Array:
        """The weight of each track, from 0 to 1. It is 1 unless the fit is adaptive."""
        return self._results["weights"][:, 0]

    @property
    def track_chi2(self) -> Array:
        """The chi-square of the distance of each track from its fitted vertex."""
        return self._results["weights"][:, 1]

    @functools.cached_property
    def momenta(self) -> States:
        """phi, theta and qop of each track, refitted at its vertex."""
        indices, (gain, factor) = self.sample.vertex_indices, self._get_conditional_distribution(slice(None))
        rows = np.concatenate([gain @ self._results["factor"].reshape(-1, 3, 3)[indices], factor], axis=-1)
        covariance = rows @ rows.mT
        if count := self.sample.constraint_count:
            by_vertex = self._results["projections"].reshape(-1, count, self.sample.parent_size)[
                indices, :, :3
            ]
            by_track = self._results["track projections"].reshape(len(indices), count, factor.shape[-1])
            explained = rows @ np.concatenate([by_vertex, by_track], axis=-1).mT
            covariance -= explained @ explained.mT
        return _build_states(_MOMENTUM_NAMES, self._get_momenta(slice(None)), covariance)

    @property
    def charge(self) -> Array:
        """The charge of the parent in units of e."""
        return self._get_parent_output("kinematics")[:, -1]

    @property
    def mass(self) -> ComponentEstimates:
        """The invariant mass in GeV."""
        if "parent mass" in self.sample.arrays:
            zeros = np.where(self.valid, 0, np.nan)
            return ComponentEstimates(self.sample.arrays["parent mass"][:, 0] + zeros, zeros)
        return self._get_parent_estimates("kinematics", 0)

    @property
    def momentum(self) -> ComponentEstimates:
        """|p| of the parent in GeV."""
        return self._get_parent_estimates("kinematics", 1)

    @property
    def pt(self) -> ComponentEstimates:
        """The momentum of the parent transverse to the z axis, in GeV."""
        return self._get_parent_estimates("kinematics", 2)

    @property
    def decay_length(self) -> ComponentEstimates:
        """The signed path length of the parent in mm, from its closest approach to `origin` to the vertex."""
        return self._get_parent_estimates("flight", 0)

    @property
    def decay_time(self) -> ComponentEstimates:
        """The proper time in ps: decay_length · mass / (momentum · c)."""
        return self._get_parent_estimates("flight", 1)

    @functools.cached_property
    def parent(self) -> States:
        """The perigee and the mass of the parent. For a neutral parent, qop is 1/|p|."""
        columns = self._get_parent_output("parent track")
        values, covariance = columns[:, :6].copy(), columns[:, 6:-1].reshape(-1, 6, 6).copy()
        if "parent mass" in self.sample.arrays:
            values[:, 5], covariance[:, 5], covariance[:, :, 5] = self.mass.value, 0, 0
        return _build_states(("d0", "z0", *_MOMENTUM_NAMES, "mass"), values, covariance)

    def to_dataset(self) -> Dataset:
        """Convert the valid vertices to a `Dataset`.

        Returns
        -------
        Dataset
            x, y, z, mass, momentum, pt and, with an `origin`, decay_length and decay_time, each with a column
            "..._error"; and charge, chi2, ndf and p_value. Without measured momenta it has no parent columns.

        Examples
        --------
        >>> import fitkit as fk
        >>> barrel = fk.Detector([fk.Cylinder(r, (0.01, 0.01)) for r in (40, 80, 160, 320)], field=(0, 0, 2))
        >>> tracks = fk.fit_tracks(barrel, barrel.simulate(1.0, phi=[-0.2, 0.2], seed=1).hits)
        >>> fk.fit_vertices(tracks).to_dataset()["mass"].round(2)
        array([0.49])
        """
        return Dataset({name: column[self.valid] for name, column in self._build_columns().items()})

    def to_pandas(self) -> Any:
        """Convert to a pandas data frame with a row per vertex, indexed by `identifiers`.

        Returns
        -------
        pandas.DataFrame
            The columns of `to_dataset`, and valid and reason.

        Examples
        --------
        >>> import fitkit as fk
        >>> barrel = fk.Detector([fk.Cylinder(r, (0.01, 0.01)) for r in (40, 80, 160, 320)], field=(0, 0, 2))
        >>> tracks = fk.fit_tracks(barrel, barrel.simulate(1.0, phi=[0, 1, 2], seed=1).hits)
        >>> fk.fit_vertices(tracks, vertex=[7, 7, 9]).to_pandas()["valid"].to_dict()
        {7: True, 9: False}
        """
        pandas = import_extra("pandas", "to_pandas")
        columns = self._build_columns() | {"valid": self.valid, "reason": self.reason}
        return pandas.DataFrame(columns, index=pandas.Index(self.identifiers, name="vertex"))

    def _build_columns(self) -> Arrays:
        estimates, columns = {name: self[name] for name in self.names}, dict[str, Array]()
        has_momenta = (
            not np.isnan(self.sample.arrays["particle"][:, 1]).any() or self.sample.detector.has_field
        )
        if has_momenta:
            estimates |= {"mass": self.mass, "momentum": self.momentum, "pt": self.pt}
        if has_momenta and "origin" in self.sample.arrays:
            estimates |= {"decay_length": self.decay_length, "decay_time": self.decay_time}
        for name, estimate in estimates.items():
            columns |= {name: estimate.value, f"{name}_error": estimate.error}
        columns |= {"charge": self.charge} if has_momenta else {}
        return columns | {"chi2": self.chi2, "ndf": self.ndf, "p_value": self.p_value}

    @property
    def _position_factor(self) -> Array:
        if self.sample.constraint_count:
            size = self.sample.parent_size
            return self._results["constrained factor"].reshape(-1, size, size)[:, :3]
        return self._results["factor"].reshape(-1, 3, 3)

    @functools.cached_property
    def _positions(self) -> States:
        factor = self._position_factor
        errors = np.sqrt(np.einsum("vij,vij->vi", factor, factor))
        return States(self.names, self.values, errors, functools.partial(compute_square_factors, factor))

    def _get_conditional_distribution(self, rows: Any) -> tuple[Array, Array]:
        """Return the gain and the factor of φ, θ and q/p given the vertex, for the tracks `rows`."""
        count, columns = self.sample.size - 2, self._results["conditional"][rows]
        gain, factor = columns[:, count : 4 * count], columns[:, 4 * count :]
        return gain.reshape(-1, count, 3)[:, :3], factor.reshape(-1, count, count)[:, :3]

    def _get_momenta(self, rows: Any) -> Array:
        momenta = self._results["momenta"][rows, :3].copy()
        momenta[np.isnan(self.sample.arrays["particle"][rows, 1]), 2] = np.nan
        return momenta

    def _build_estimate(self, index: int) -> State:
        """Build the joint factor, whose columns are the z of the parent and then those of each track."""
        sample, results = self.sample, self._results
        rows = sample.track_rows[sample.offsets[index] : sample.offsets[index + 1]]
        (gain, track_factor), vertex_factor = (
            self._get_conditional_distribution(rows),
            results["factor"][index].reshape(3, 3),
        )
        factor = np.zeros((3 + 3 * len(rows), sample.parent_size + track_factor[:, 0].size))
        factor[:, :3] = np.vstack([np.eye(3), *gain]) @ vertex_factor
        blocks = np.einsum("ab,aij->aibj", np.eye(len(rows)), track_factor)
        factor[3:, sample.parent_size :] = blocks.reshape(3 * len(rows), -1)
        if count := sample.constraint_count:
            by_tracks = results["track projections"][rows].reshape(len(rows), count, -1)
            projections = np.hstack([results["projections"][index].reshape(count, -1), *by_tracks])
            projections[:, 3 : sample.parent_size - 3] = 0  # the z of the tracks replace those of their sum
            factor -= factor @ projections.T @ projections
        names = [*self.names, *(f"{name}_{k}" for k in range(len(rows)) for name in _MOMENTUM_NAMES)]
        values = np.concatenate([self.values[index], *self._get_momenta(rows)])
        errors = np.where(np.isnan(values), np.inf, np.linalg.norm(factor, axis=1))
        return State(names, values, errors, compute_square_factors(factor))

    def _get_parent_output(self, name: str) -> Array:
        if name not in self._parent_outputs:
            columns = VertexFitter(self.sample).compute_parent(self._results, name)
            columns[~self.valid] = np.nan
            self._parent_outputs[name] = set_read_only(columns)
        return self._parent_outputs[name]

    def _get_parent_estimates(self, name: str, column: int) -> ComponentEstimates:
        if name == "flight" and "origin" not in self.sample.arrays:
            raise InputError(
                "Vertices: decay_length and decay_time need the production point. Pass origin= to "
                "fit_vertices."
            )
        columns = self._get_parent_output(name)
        return ComponentEstimates(columns[:, column], columns[:, column + columns.shape[1] // 2])

    def _format_caption(self) -> list[str]:
        counts = np.bincount(self._results["status"][:, 0].astype(int), minlength=len(Status))
        header = f"{len(self)} vertices, {counts[0]} valid, "
        header += f"chi2/ndf = {np.nansum(self.chi2):.6g}/{self.ndf.sum():.10g}"
        return [header, *(f"  {counts[k]} invalid: {STATUS_MESSAGES[k]}" for k in Status if k and counts[k])]

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        return self._positions._format_table()


def _factorise_covariance(covariance: Array, errors: Array) -> Array:
    """Return F with F Fᵀ = `covariance`, which may be singular, from the eigenvectors of the correlations."""
    scales = np.where(np.isfinite(errors) & (errors > 0), errors, 1)[..., None]
    eigenvalues, vectors = np.linalg.eigh(np.nan_to_num(covariance / scales / scales.mT))
    return np.asarray(scales * vectors * np.sqrt(eigenvalues.clip(0))[..., None, :])


def _build_states(names: tuple[str, ...], values: Array, covariance: Array) -> States:
    is_unknown = np.isnan(values)
    errors = np.where(is_unknown, np.inf, np.sqrt(np.diagonal(covariance, 0, -2, -1).clip(0)))
    covariance = np.where(is_unknown[:, None] | is_unknown[..., None], np.nan, covariance)
    factor = functools.partial(_factorise_covariance, covariance, errors)
    return States(names, values, errors, factor, functools.partial(np.asarray, covariance))
