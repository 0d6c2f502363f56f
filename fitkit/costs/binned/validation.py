"""Checks of the model and the data of a binned cost."""

import numpy as np

from fitkit.costs.binned.bins import Bins
from fitkit.errors import InputError
from fitkit.graph import Array
from fitkit.pdfs import PDF
from fitkit.pdfs.template import snap_to_edges
lazy from fitkit.pdfs import Channel


def reject_conditional_model(model: PDF) -> None:
    if model.conditions:
        names, targets = (", ".join(x.name for x in xs) for xs in (model.conditions, model.observables))
        raise InputError(
            f"{model} is conditional on {names}, so its bin contents depend on the distribution of {names}. "
            f"Multiply it by a PDF for {names}, such as a Template of the measured values. Then also bin the "
            f"data in {names}, or fit (model * that_pdf).projection({targets}). An unbinned fit needs no "
            "such PDF."
        )


def validate_channel_edges(channel: Channel, bins: Bins) -> None:
    """Raise `InputError` unless the histogram has the bins of `channel`."""
    (edges,), expected = bins.histogram.edges, channel.edges
    if len(edges) != len(expected) or not (
        (edges == expected).all() or np.array_equal(snap_to_edges(edges, expected), expected)
    ):
        actual_text, expected_text = (np.array2string(e, threshold=8) for e in (edges, expected))
        raise InputError(
            f"{channel} has the edges {expected_text}, but the data have {actual_text}. Pass the edges of "
            "the data to the Channel, or rebin the data."
        )


def validate_contents(name: str, bins: Bins, counts: Array, variances: Array, is_extended: bool) -> None:
    """Raise `InputError` unless the cost `name` can fit these contents of the selected `bins`."""
    for row in np.flatnonzero((variances == 0) & (counts != 0)).tolist():
        raise InputError(
            f"{name}: {bins.describe_row(row)} has the content {counts[row]:g} with a variance of 0. "
            "Pass the sums of squared weights as variances."
        )
    if not is_extended and not counts.sum() > 0:
        raise InputError(
            f"{name}: the bins in the fit range sum to {counts.sum():g}, but a model without yields "
            "needs a positive sum. Check ranges= and the selection, or multiply the model by a yield."
        )
