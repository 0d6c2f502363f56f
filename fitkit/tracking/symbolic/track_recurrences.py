"""The recurrences of a track fit. The filter runs on the deviations from a reference trajectory.

Unlike a general system, a detector has natural scales. A diffuse initial state is therefore a prior around
the reference whose "diffuse sigmas" are 1e9 times the resolution of one hit. That is exact to rounding error.
"""

import functools
import math
from typing import Any, NamedTuple

from fitkit.engine.recurrence import Carried, Recurrence
from fitkit.graph.caching import identity_cached_property
from fitkit.graph.expression import ONE, ZERO, Expression, create_constant
from fitkit.graph.functions import clip, maximum, minimum, sqrt, where
from fitkit.graph.tables import Slot
from fitkit.kalman.symbolic import linalg, trees
from fitkit.kalman.symbolic import square_root_filter as algebra
from fitkit.kalman.symbolic.filter_and_smoother import Outputs, build_state_outputs, create_state_template
from fitkit.kalman.symbolic.linalg import Matrix, Vector, dot, subtract_vectors
from fitkit.kalman.symbolic.measurement_update import (
    LinearMeasurement,
    apply_measurement,
    build_residual_outputs,
)
from fitkit.kalman.symbolic.square_root_filter import FilterState, Gaussian
from fitkit.kalman.symbolic.trees import create_slots, get_leaves, mask_tree, pack_fields, select_tree
from fitkit.tracking.symbolic.alignment_terms import build_alignment_terms
from fitkit.tracking.symbolic.geometry import Pattern, SurfaceSource, SymbolicSurface, rotate_state
from fitkit.tracking.symbolic.information_filter import (
    EMPTY_FORM,
    QuadraticForm,
    apply_prior,
    run_filter_step,
    run_smoother_step,
)
from fitkit.tracking.symbolic.material_effects import Slab
from fitkit.tracking.symbolic.mixture_step import LinearStep
from fitkit.tracking.symbolic.propagation import LayerTransport, Propagator
from fitkit.tracking.symbolic.seeding import build_seed_finder, build_seed_propagation


class _HitFrame(NamedTuple):
    """The fields of a `SymbolicSurface` that relate the bound parameters to a hit."""

    kind: Expression
    radius: Expression
    stereo: Vector


class _Transition(NamedTuple):
    """The deviation on a layer is offset + jacobian · (the deviation on the previous layer + noise).

    `reference` is NaN on a layer that the track does not reach, and the filter skips that layer.
    """

    offset: Vector
    jacobian: Matrix
    #: The variances of φ and θ on the previous layer and, for a particle that radiates, of q/p.
    variances: Vector
    reference: Vector
    radiation_lengths: Expression
    surface: _HitFrame


class TrackRecurrences:
    """The recurrences of a detector. A pass has the `stages` linearisation, information filter and smoother.

    The code depends on the pattern of `source` and on `propagator`, but not on other numeric
    values or on the number of layers. Besides states and residuals, a pass has these outputs per track:

    - "totals": the chi-square and its degrees of freedom; "cost": -2 ln L, up to a constant.
    - "first diffuse count": the number of undetermined parameters on the first layer.
    - "first factor": a square root of the covariance on the first layer.
    - "last qop": q/p on the last layer reached, and its error.
    - "change": the deviation from the reference in units of the errors: the largest of its norm over the
      hits, of the angles on any layer, and of the parameters on the first layer.

    The linearisation also gives each layer's "path": the signed path length from the previous layer reached.
    With `is_correlated`, the two values of a hit have the correlation coefficient "correlations". With
    `has_radiation`, electrons have the mean and the variance of the bremsstrahlung loss.
    """

    def __init__(
        self, propagator: Propagator, source: SurfaceSource, is_correlated: bool, has_radiation: bool
    ) -> None:
        self.propagator, self._has_radiation = propagator, has_radiation
        self.seed_finder = build_seed_finder(self.propagator, source)
        self.seed_propagation = build_seed_propagation(self.propagator, source)
        inputs, self._surface = SymbolicSurface.create_from_source(source)
        self._inputs = self.propagator.inputs | inputs
        linearisation = self._build_linearisation()
        self._surface_on_tape = self._surface._replace(**self._transition.surface._asdict())
        self._prior = create_state_template([0] * 5, is_augmented=False, is_dense=False)
        sizes = {"hits": 2, "all hits": 2, "errors": 2, "diffuse sigmas": 5, "unknown count": 1, "layers": 1}
        sizes["correlations"] = int(is_correlated)
        self._inputs |= {name: create_slots(size) for name, size in sizes.items()}
        self._inputs |= {"transitions": pack_fields(self._transition), "prior": pack_fields(self._prior)}
        self._max_variances = [
            where(x > 0, (1e-3 * x) ** 2, math.inf) for x in self._inputs["diffuse sigmas"]
        ]
        self._is_reached = self._transition.reference[0] == self._transition.reference[0]
        self.stages = linearisation, self._build_information_filter(), self._build_smoother()

    def _build_linearisation(self) -> Recurrence:
        """Build the recurrence from the "reference" to the "transitions"."""
        surface, previous_surface = self._surface, trees.create_template(self._surface)
        supplied, previous, (scattering_qop, previous_qop) = map(create_slots, (5, 5, 2))
        transport = self._transport_parameters(previous_surface, previous, surface, previous_qop, supplied[4])
        lengths = self.propagator.compute_radiation_lengths(previous_surface, previous)
        has_started, is_supplied = previous[0] == previous[0], supplied[0] == supplied[0]
        is_transported = has_started & transport.intersection.is_reached
        point = select_tree(is_supplied, supplied, transport.parameters)
        reference = mask_tree(is_transported | ~has_started & is_supplied, point)
        transition = _Transition(
            mask_tree(
                is_transported, surface.wrap_parameters(subtract_vectors(transport.parameters, point)), 0
            ),
            select_tree(is_transported, transport.jacobian, linalg.identity(5)),
            mask_tree(is_transported, transport.noise.variances, 0),
            reference,
            where(is_transported, lengths, 0) if self._has_radiation else ZERO,
            _HitFrame(surface.kind, surface.radius, surface.stereo),
        )
        self._transition = trees.create_template(transition)
        slots = [*previous, *pack_fields(previous_surface), previous_qop]
        values = [*reference, *pack_fields(previous_surface, surface), scattering_qop]
        values = select_tree(reference[0] == reference[0], values, slots)
        carried = [Carried(slot, create_constant(math.nan), x) for slot, x in zip(slots, values, strict=True)]
        inputs = self._inputs | {"reference": supplied, "scattering qop": [scattering_qop]}
        outputs = {"transitions": pack_fields(self._transition, transition)}
        outputs["path"] = mask_tree(is_transported, [transport.intersection.path_length], 0)
        return Recurrence(inputs, outputs, carried, transport.intersection.search)

    def _transport_parameters(
        self,
        surface: SymbolicSurface,
        bound: Vector,
        target: SymbolicSurface,
        scattering_qop: Expression,
        target_qop: Expression,
    ) -> LayerTransport:
        if self._has_radiation:
            return self.propagator.transport_with_radiation(
                surface, bound, target, scattering_qop, target_qop
            )
        return self.propagator.transport_parameters(surface, bound, target, scattering_qop)

    def _build_information_filter(self) -> Recurrence:
        """Build the recurrence from the "transitions" to the "noise gains" and the "first state"."""
        (offset, jacobian, variances, *_), measurement = self._transition, self._linearise_measurement()
        rows = [[*row[: j + 1], *create_slots(5 - j)] for j, row in enumerate(EMPTY_FORM.rows)]
        form, (value_count, log_determinant) = QuadraticForm(rows, create_slots(5), Slot("")), create_slots(2)
        updated, estimates, log_ratio = run_filter_step(form, measurement, jacobian, offset, variances)
        carried = [
            *map(Carried, *(pack_fields(form, x) for x in (form, EMPTY_FORM, updated)), strict=True),
            Carried(value_count, ZERO, sum(measurement.is_present, value_count)),
            Carried(log_determinant, ZERO, log_determinant + log_ratio),
        ]
        first, chi2, prior_determinant = apply_prior(form, self._prior.state)
        self._estimates = trees.create_template(estimates)
        outputs: Outputs = {
            "noise gains": pack_fields([x.gain for x in self._estimates], [x.gain for x in estimates]),
            "noise variances": pack_fields([x[1] for x in self._estimates], [x[1] for x in estimates]),
            "first state": pack_fields(self._prior.state, first),
            "first factor": get_leaves(algebra.compute_square_factor(first)),
            "first diffuse count": [self._count_diffuse_components(first)],
            "totals": [chi2, value_count - self._inputs["unknown count"][0]],
            "cost": [chi2 + log_determinant + prior_determinant],
        }
        return Recurrence(self._inputs, outputs, carried)

    def _build_smoother(self) -> Recurrence:
        (offset, jacobian, *_), estimates = self._transition, self._estimates
        first, previous = (trees.create_template(self._prior.state) for _ in range(2))
        mean, factor, variances = run_smoother_step(previous, estimates, jacobian, offset)
        deviation = Gaussian(mean, *algebra.triangularise_factor(factor, variances, 5)[:2])
        is_used, hit_change, angle_change, last_qop = create_slots(4)
        measurement = self._linearise_measurement()
        pairs = zip(linalg.matvec(measurement.jacobian, mean), self._inputs["errors"], strict=True)
        shifts = measurement.mask_values([x / error for x, error in pairs], 0)
        pairs = zip(first.mean, algebra.compute_variances(first), strict=True)
        first_change = functools.reduce(maximum, (x * x / (variance + 1e-24) for x, variance in pairs))
        # gain / variance is the information on an angle from the later hits, for fixed other parameters.
        # Its error with free parameters is about twice as large.
        angle_changes = [
            mean[k] * mean[k] * (gain[k] / variance)
            for k, (gain, variance) in enumerate(estimates[:2], 2)
            if variance is not ZERO
        ]
        carried = [
            *map(Carried, *(pack_fields(previous, x) for x in (previous, first, deviation)), strict=True),
            Carried(hit_change, ZERO, dot(shifts, shifts, hit_change)),
            Carried(angle_change, ZERO, functools.reduce(maximum, angle_changes, angle_change)),
            Carried(last_qop, ZERO, where(self._is_reached, self._transition.reference[4], last_qop)),
        ]
        # A hit depends on the tangent of an angle, so clip the angular step to ±0.4 to prevent overshoot.
        step = [clip(x, -0.4, 0.4) if k in (2, 3) else x for k, x in enumerate(mean)]
        outputs: Outputs = {
            **self._build_state_outputs("smoothed", deviation, []),
            **build_residual_outputs(deviation, lambda: self._linearise_measurement("all hits"), is_used),
            "reference": self._add_reference(step),
            "smoothed in frame": lambda: get_leaves(
                [self._add_reference(mean), algebra.compute_square_factor(deviation)]
            ),
            "change": [sqrt(maximum(maximum(hit_change, angle_change / 4), first_change))],
            "last qop": [last_qop + previous.mean[4], sqrt(previous.variances[4])],
            "step index": mask_tree(self._is_reached, self._inputs["layers"]),
            "alignment terms": lambda: build_alignment_terms(
                self._surface,
                self._transition.reference,
                measurement,
                deviation,
                run_smoother_step(Gaussian(mean, linalg.identity(5), []), estimates, jacobian, offset).factor,
                self.propagator.rotation,
            ),
        }
        inputs = self._inputs | {"is used": [is_used], "first state": pack_fields(first)}
        inputs["noise gains"] = pack_fields([x.gain for x in estimates])
        inputs["noise variances"] = pack_fields([x.variance for x in estimates])
        return Recurrence(inputs, outputs, carried)

    @identity_cached_property
    def forward_filter(self) -> Recurrence:
        """The covariance filter, for the outputs that exclude the hits of the later layers."""
        previous, (offset, jacobian, variances, *_) = trees.create_template(self._prior), self._transition
        noise = Gaussian([], [row[2 : 2 + len(variances)] for row in jacobian], variances)
        total, _ = algebra.add_process_noise(
            algebra.apply_affine_map(previous.state, jacobian, offset), noise
        )
        predicted = Gaussian(total.mean[:5], total.factor[:5], total.variances)
        filtered, totals = apply_measurement(
            FilterState(predicted), self._linearise_measurement(), exact=False
        )
        outputs: Outputs = {
            **self._build_state_outputs("predicted", predicted, self._max_variances),
            **self._build_state_outputs("filtered", filtered.state, self._max_variances),
            "filtered reference": self._add_reference(filtered.state.mean),
            "step chi2": [totals.chi2],
            "linear step": self._build_linear_step,
        }
        fields = (pack_fields(previous, x) for x in (previous, self._prior, filtered))
        return Recurrence(self._inputs, outputs, list(map(Carried, *fields, strict=True)))

    def find_recurrence(self, name: str) -> Recurrence:
        """Return the recurrence of a pass that has the output `name`."""
        return next((x for x in self.stages if name in x.outputs), None) or self.forward_filter

    def _build_linear_step(self) -> Vector:
        (offset, jacobian, variances, _, lengths, _), measurement = (
            self._transition,
            self._linearise_measurement(),
        )
        residuals = measurement.mask_values(measurement.residuals, math.nan)
        projection = [row[:2] for row in measurement.jacobian]
        return get_leaves(
            LinearStep[Any](
                offset, jacobian, variances[:2], lengths, residuals, projection, measurement.noise
            )
        )

    def _count_diffuse_components(self, state: Gaussian) -> Expression:
        pairs = zip(algebra.compute_variances(state), self._max_variances, strict=True)
        return sum((variance > max_variance for variance, max_variance in pairs), ZERO)

    def _linearise_measurement(self, name: str = "hits") -> LinearMeasurement:
        surface, hit = self._surface_on_tape, self._inputs[name]
        projection = surface.projection
        residuals = subtract_vectors(hit, linalg.matvec(projection, self._transition.reference))
        is_present = [(y == y) & self._is_reached for y in hit]
        errors = self._inputs["errors"]
        noise = linalg.diag([x * x for x in errors])
        noise[0][1] = noise[1][0] = dot(self._inputs["correlations"], [errors[0] * errors[1]])
        measurement = LinearMeasurement(residuals, is_present, projection, [ZERO] * 5, noise, [False] * 2)
        # On a cylinder, the hit and the reference may lie on opposite sides of φ = ±π.
        loc0_column = [row[0] for row in projection]
        weights = measurement.mask_values(loc0_column, 0)
        loc0_residual = dot(weights, measurement.mask_values(residuals, 0)) / dot(weights, weights)
        offset = linalg.compute_wrap_offset(loc0_residual, 2 * math.pi * surface.radius)
        offset = where(surface.is_cylinder, where(dot(weights, weights) > 0.01, offset, 0), 0)
        return measurement._replace(residuals=linalg.subtract_scaled_vector(residuals, offset, loc0_column))

    def _add_reference(self, deviation: Vector) -> Vector:
        return self._surface_on_tape.wrap_parameters(
            linalg.add_scaled_vector(self._transition.reference, ONE, deviation)
        )

    def _build_state_outputs(self, kind: str, deviation: Gaussian, max_variances: Vector) -> Outputs:
        def get_state() -> Gaussian:
            return self.propagator.rotate_to_user_frame(
                deviation._replace(mean=self._add_reference(deviation.mean))
            )

        return build_state_outputs(kind, get_state, max_variances, self._is_reached)

    @identity_cached_property
    def prior_conversion(self) -> Recurrence:
        """The recurrence from the "user prior" to a "seed", and to the "prior" of the deviation."""
        mean, weights, reference, *factor = (create_slots(5) for _ in range(8))
        sigmas = self._inputs["diffuse sigmas"]
        variances = [where(weight < 1, x * x, 1) for weight, x in zip(weights, sigmas, strict=True)]
        # Cap variances at max_variances, because larger values only lose precision.
        for row, sigma in zip(factor, sigmas, strict=True):
            max_variances = [where(sigma > 0, (sigma / entry) ** 2, math.inf) for entry in row]
            variances = list(map(minimum, variances, max_variances, strict=True))
        rotated = rotate_state(Gaussian(mean, factor, variances), self.propagator.rotation)
        # A diffuse direction is diffuse in any frame, and its rotation would be singular at a pole.
        rotated_factor = select_tree((weights[2] < 1) & (weights[3] < 1), factor, rotated.factor)
        deviation = self._surface.wrap_parameters(subtract_vectors(rotated.mean, reference))
        # The prior mean of a diffuse component is ignored.
        deviation = [where(weight < 1, 0, x) for weight, x in zip(weights, deviation, strict=True)]
        prior = FilterState(
            Gaussian(deviation, *algebra.triangularise_factor(rotated_factor, variances, 5)[:2])
        )
        seed = [*self._surface.compute_position(rotated.mean), *rotated.mean[2:], ZERO, ONE]
        inputs = self._inputs | {"user prior": get_leaves([mean, factor, weights]), "reference": reference}
        moments = get_leaves([deviation, algebra.compute_covariance(prior.state)])
        return Recurrence(
            inputs, {"prior": pack_fields(self._prior, prior), "seed": seed, "prior moments": moments}
        )

    @functools.lru_cache(maxsize=64)  # noqa: B019  (get_track_recurrences retains the instances anyway)
    def get_extrapolation(self, pattern: Pattern, applies_material: bool) -> Recurrence:
        """Return the recurrence from a "state" and its factor (fit frame) to the "target" (user frame)."""
        (slots, target), scattering_qop = SymbolicSurface.create_from_pattern(pattern), Slot("scattering qop")
        mean, factor = create_slots(5), [create_slots(5) for _ in range(5)]
        surface = self._surface if applies_material else self._surface._replace(slab=Slab())
        transport = self._transport_parameters(
            surface, mean, target, scattering_qop, create_constant(math.nan)
        )
        _, path_length, is_reached, search = transport.intersection
        state = algebra.apply_affine_map(Gaussian(mean, factor, [ONE] * 5), transport.jacobian)
        state = state._replace(mean=target.wrap_parameters(transport.parameters))
        if applies_material:
            noise = transport.noise
            state = Gaussian(
                state.mean, linalg.hstack(state.factor, noise.factor), [ONE] * 5 + noise.variances
            )
        outputs = build_state_outputs(
            "target", lambda: self.propagator.rotate_to_user_frame(state), (), is_reached
        )
        inputs = self._inputs | {"target": slots, "state": get_leaves([mean, factor])}
        inputs["scattering qop"], outputs["path"] = [scattering_qop], mask_tree(is_reached, [path_length])
        return Recurrence(inputs, outputs, (), search)


get_propagator = functools.lru_cache(maxsize=32)(Propagator)
get_track_recurrences = functools.lru_cache(maxsize=32)(TrackRecurrences)
