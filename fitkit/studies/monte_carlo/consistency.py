"""The convergence of an estimator to the true value as the sample size increases."""

import math
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from fitkit.engine import evaluate_expression
from fitkit.errors import InputError
from fitkit.estimates.formatting import Tabular
from fitkit.graph import Array, At, Parameter
from fitkit.graph.parameter import ByName, resolve_values
from fitkit.pdfs import PDF, Simultaneous, Sum
from fitkit.pdfs.sampling import Seed, create_generator
from fitkit.studies.arguments import validate_sample_count
from fitkit.studies.monte_carlo.summaries import Study
from fitkit.studies.monte_carlo.toys import toys


@attrs.frozen(eq=False, repr=False)
class Consistency(Tabular):
    """One toy study per sample size. Returned by `consistency`.

    Attributes
    ----------
    sizes : tuple of int
        The sample sizes.
    studies : tuple of Study
        The study at each size.
    yields : frozenset of str
        The parameters that were scaled with the size. Their `rms` is divided by the size.

    Examples
    --------
    >>> import fitkit as fk
    >>> model = fk.Gaussian(fk.Observable("x", -50, 50), fk.Parameter("mean"), 1)
    >>> scan = fk.consistency(model, [4, 100], 400, seed=1)
    >>> scan.sizes, scan.rms["mean"].round(1)
    ((4, 100), array([0.5, 0.1]))
    """

    sizes: tuple[int, ...]
    studies: tuple[Study, ...]
    yields: frozenset[str]

    @property
    def rms(self) -> ByName[Array]:
        """The root mean square of estimate - truth at each size. It tends to 0 for a consistent estimator."""

        def compute_rms(name: str) -> Array:
            rms = np.array([math.hypot(s.bias[name].value, s.spread[name].value) for s in self.studies])
            return rms / self.sizes if name in self.yields else rms

        return ByName((name, compute_rms(name)) for name in self.studies[0].names)

    @property
    def exponent(self) -> ByName[float]:
        """The exponent of rms ∝ size^exponent: -0.5 for a regular estimator, and 0 for a constant bias."""
        offsets = np.log(self.sizes) - np.log(self.sizes).mean()
        with np.errstate(all="ignore"):
            return ByName((n, float(offsets @ np.log(v) / (offsets @ offsets))) for n, v in self.rms.items())

    def _format_table(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [name, str(size), str(study.bias[name]), str(study.spread[name]), str(study.failed)]
            for name in self.studies[0].names
            for size, study in zip(self.sizes, self.studies, strict=True)
        ]
        return ["parameter", "events", "bias", "spread", "failed"], rows

    def _format_caption(self) -> list[str]:
        return [f"The error of {name} goes as events^{power:.2f}." for name, power in self.exponent.items()]


def consistency(
    model: PDF, sizes: Iterable[int], count: int, *, seed: Seed = None, at: At = None, **options: Any
) -> Consistency:
    """Run `count` toys at each sample size, to measure how √(bias² + spread²) scales with the size.

    Parameters
    ----------
    model : PDF
        The generating model. Its yields, which must be parameters, are scaled to each size.
    sizes : iterable of int
        At least two different numbers of events.
    count : int
        The number of toys per size.
    seed, at, **options : optional
        As in `toys`.

    Returns
    -------
    Consistency
        The studies, with `rms` and its `exponent`. After Ctrl-C, the sizes that have outcomes.

    Examples
    --------
    >>> import fitkit as fk
    >>> x, mean = fk.Observable("x", -50, 50), fk.Parameter("mean", 0.0)
    >>> round(fk.consistency(fk.Gaussian(x, mean, 1), [10, 1000], 200, seed=1).exponent["mean"], 1)
    -0.5
    """
    event_counts = [validate_sample_count(size, "events") for size in sizes] if np.iterable(sizes) else []
    if not isinstance(model, PDF) or len(set(event_counts)) < 2:
        raise InputError(
            f"consistency requires a PDF and two or more sizes, but got model={model!r:.60}, sizes={sizes!r}."
        )
    names, values = [p.name for p in model.parameters], resolve_values(model.parameters, at).tolist()
    truth, yields, rng = (
        dict(zip(names, values, strict=True)),
        _collect_yield_names(model),
        create_generator(seed),
    )
    studies: list[Study] = []
    for size in event_counts:
        factor = (
            1.0
            if model.expected is None
            else size / evaluate_expression(model.expected, at=ByName(truth.items()))
        )
        scaled_truth = truth | {name: factor * truth[name] for name in yields}
        try:
            study = toys(model, count, seed=rng, at=scaled_truth, events=None if yields else size, **options)
        except KeyboardInterrupt:
            if not studies:
                raise
            break
        studies.append(study)
        if study.interrupted:
            break
    return Consistency(tuple(event_counts[: len(studies)]), tuple(studies), yields)


def _collect_yield_names(model: PDF) -> frozenset[str]:
    if not model.extended:
        return frozenset()
    channels = model.components if isinstance(model, Simultaneous) else [model]
    yields = [n for pdf in channels for n in (pdf.coefficients if isinstance(pdf, Sum) else [pdf.expected])]
    names = [n.name for n in yields if isinstance(n, Parameter)]
    if len(names) < len(yields):
        raise InputError(
            f"consistency cannot scale {model}, because a yield is not a Parameter: "
            f"{', '.join(map(str, yields))}. Call fk.toys for each size, with the yields in at=."
        )
    return frozenset(names)
