"""The filter and the smoother as recurrences, for any model that defines one step."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from fitkit.engine.recurrence import Carried, Recurrence
from fitkit.engine.recurrence.definition import Fields
from fitkit.graph.expression import ONE, ZERO, Argument, Expression
from fitkit.graph.functions import sqrt, where
from fitkit.graph.matrix_nodes import SteadySlot
from fitkit.kalman.symbolic import square_root_filter as algebra
from fitkit.kalman.symbolic.linalg import (
    Matrix,
    Vector,
    hstack,
    identity,
    map_matrices,
    map_vectors,
    mirror_upper_triangle,
    repeat_row,
    scale_rows,
)
from fitkit.kalman.symbolic.measurement_update import Totals
from fitkit.kalman.symbolic.square_root_filter import FilterState, Gaussian, Information
from fitkit.kalman.symbolic.trees import (
    create_block,
    create_slots,
    create_template,
    get_leaves,
    mask_tree,
    pack_fields,
)

type Inputs = Mapping[str, Sequence[Expression]]
type Outputs = dict[str, Fields]


def build_state_outputs(
    kind: str, get_state: Callable[[], Gaussian], max_variances: Sequence[Argument], exists: Expression = ONE
) -> Outputs:
    """Build the lazy values, errors, covariance and factor of a state. They are NaN unless it `exists`."""
    get_estimate = functools.cache(lambda: algebra.compute_values_and_errors(get_state(), max_variances))

    def compute_covariance() -> Matrix:
        errors, covariance = get_estimate()[1], algebra.multiply_factors(get_state())
        scales = map_vectors(lambda error: where(error == 0, 0, where(error < math.inf, 1, math.nan)), errors)
        products = scale_rows(scales, repeat_row(scales, len(scales)))
        entries = map_matrices(
            lambda is_diagonal, error, entry, scale: where(is_diagonal, error * error, entry * scale),
            *(identity(len(errors)), repeat_row(errors, len(errors)), covariance, products),
        )
        return mirror_upper_triangle(entries)

    return {
        f"{kind} covariance": lambda: get_leaves(mask_tree(exists, compute_covariance())),
        f"{kind} values": lambda: get_leaves(mask_tree(exists, get_estimate()[0])),
        f"{kind} errors": lambda: get_leaves(mask_tree(exists, get_estimate()[1])),
        f"{kind} factor": lambda: get_leaves(mask_tree(exists, algebra.compute_square_factor(get_state()))),
    }


def create_state_template(blocks: Sequence[int], is_augmented: bool, is_dense: bool) -> FilterState:
    """Create a filter state of slots. Entries that couple different `blocks` are structural zeros.

    If `is_dense`, each matrix is one slot, so that the algebra builds matrix nodes.
    """
    size = len(blocks)
    if is_dense:
        factor = create_block(size, size * (1 + is_augmented), SteadySlot)
        variances = create_block(None, size, SteadySlot)
        state = Gaussian(create_block(None, size), factor, variances)
        if is_augmented:
            upper = create_block(size, size, SteadySlot)
            return FilterState(state, Information(create_slots(size), upper, create_slots(size, SteadySlot)))
        factor.node.column_scales = sqrt(variances.node)
        variances.node.column_scales = 1 / (variances.node + 1e-250)
        return FilterState(state)

    def create_matrix() -> Matrix:
        return [[SteadySlot("") if a == b else ZERO for b in blocks] for a in blocks]

    def create_triangular_form() -> tuple[Vector, Matrix, Vector]:
        upper = [[ZERO] * i + [ONE] + row[i + 1 :] for i, row in enumerate(create_matrix())]
        return create_slots(size), upper, create_slots(size, SteadySlot)

    state = Gaussian(*create_triangular_form())
    if not is_augmented:
        return FilterState(state)
    state = state._replace(factor=hstack(state.factor, create_matrix()))
    return FilterState(state, Information(*create_triangular_form()))


@functools.lru_cache(maxsize=64)
def build_initialisation(blocks: tuple[int, ...], is_augmented: bool, is_dense: bool) -> Recurrence:
    """Build the recurrence from the input "prior" (see `Prior.pack_array`) to the initial "filter state"."""
    size, zeros = len(blocks), [ZERO] * len(blocks)
    mean, weights = create_slots(size), create_slots(size)
    factor = create_block(size, size) if is_dense else [create_slots(size) for _ in blocks]
    if is_augmented:
        state = Gaussian(mean, hstack(identity(size), factor), zeros)
        initial = FilterState(state, Information(zeros, identity(size), weights))
    else:
        upper, variances, _ = algebra.triangularise_factor(factor, [1 / weight for weight in weights], size)
        initial = FilterState(Gaussian(mean, upper, variances))
    fields = [ZERO] * len(Totals._fields) + pack_fields(
        create_state_template(blocks, is_augmented, is_dense), initial
    )
    return Recurrence({"prior": get_leaves([mean, factor, weights])}, {"filter state": fields})


def _create_tape_slots(source: Gaussian) -> Gaussian:
    return create_template(source, SteadySlot)._replace(mean=create_template(source.mean))


class FilterAndSmoother:
    """Builds the forward and backward recurrences. `previous` is the filter state at the start of a step.

    The forward pass writes the tape "backward maps", which the smoothed means need, and the tape "backward
    noise", which only the smoothed errors need. Between calls, the array "filter state" holds the totals and
    the filter state, and the array "latent" holds z and δ.
    """

    def __init__(self, blocks: Sequence[int], is_augmented: bool, is_dense: bool = False) -> None:
        self.size, self.previous = len(blocks), create_state_template(blocks, is_augmented, is_dense)
        self.totals = Totals(*create_slots(3))
        self.state_slots = [*self.totals, *pack_fields(self.previous)]
        self.latent = create_state_template(
            [*blocks, *blocks] if is_augmented else blocks, False, is_dense
        ).state

    def build_forward_recurrence(
        self,
        updated: FilterState,
        backward_noise: Gaussian,
        step_totals: Totals,
        inputs: Inputs,
        outputs: Outputs,
        prior: FilterState | None = None,
    ) -> Recurrence:
        """Build the filter, which starts from `prior` or, by default, from the input "filter state".

        The additional rows of `updated` are the backward map.
        """
        size, (mean, factor, _), slots = self.size, updated.state, self.state_slots
        maps = [Gaussian(mean[:size], factor[:size], []), Gaussian(mean[size:], factor[size:], [])]
        self.maps, self._noise = list(map(_create_tape_slots, maps)), _create_tape_slots(backward_noise)
        initial = [ZERO] * 3 + pack_fields(self.previous, prior) if prior else create_template(slots)
        next_values = [a + b for a, b in zip(self.totals, step_totals, strict=True)]
        next_values += pack_fields(self.previous, self.drop_backward_map(updated))
        common_outputs: Outputs = {
            "filter state": slots,
            "step chi2": [step_totals.chi2],
            "latent": self.compute_final_latent_vector,
            "backward maps": pack_fields(self.maps, maps),
            "backward noise": pack_fields(self._noise, backward_noise),
        }
        carried = list(map(Carried, slots, initial, next_values, strict=True))
        return Recurrence(
            {"filter state": [] if prior else initial, **inputs}, common_outputs | outputs, carried
        )

    def compute_final_latent_vector(self) -> Vector:
        """Return z and δ after the last step, which initialise the backward pass."""
        return pack_fields(self.latent, algebra.compute_latent_distribution(self.previous))

    def drop_backward_map(self, filter_state: FilterState) -> FilterState:
        mean, factor, variances = filter_state.state
        return filter_state._replace(state=Gaussian(mean[: self.size], factor[: self.size], variances))

    def compute_smoothed_state(self, *, exact: bool) -> Gaussian:
        """Return the smoothed state at the current step of the backward pass."""
        return algebra.apply_affine_map(self.latent, self.maps[0].factor, self.maps[0].mean, exact=exact)

    def build_backward_recurrence(
        self, inputs: Inputs, outputs: Outputs, *carried: Carried, exact: bool
    ) -> Recurrence:
        """Build the smoother, which runs on arrays with a reversed step axis."""
        slots, initial = pack_fields(self.latent), pack_fields(create_template(self.latent))
        earlier = algebra.smooth_step(self.latent, self.maps[1], self._noise, exact=exact)
        carried = (*map(Carried, slots, initial, pack_fields(self.latent, earlier), strict=True), *carried)
        tapes = {"backward maps": pack_fields(self.maps), "backward noise": pack_fields(self._noise)}
        return Recurrence({"latent": initial, **tapes, **inputs}, {"latent": slots, **outputs}, carried)

    def build_collapse_recurrence(self, target: FilterAndSmoother) -> Recurrence:
        """Build the map of "filter state" to the stage `target`, which has no δ, and of "latent" back."""
        state, *backward = algebra.collapse_diffuse_state(self.previous)
        outputs: Outputs = {
            "filter state": [*self.totals, *pack_fields(target.previous, FilterState(state))],
            "latent": lambda: pack_fields(self.latent, algebra.smooth_step(target.latent, *backward)),
        }
        return Recurrence({"filter state": self.state_slots, "latent": pack_fields(target.latent)}, outputs)
