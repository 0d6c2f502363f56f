"""`fk.plot`, which validates its options and imports matplotlib on the first call."""

import inspect
from collections.abc import Callable
from typing import Any

from fitkit.errors import InputError, build_unknown_name_error, import_extra
lazy from fitkit.plotting.dispatch import get_plot_function
lazy from fitkit.plotting.options import PlotOptions


def plot(source: Any, data: Any = None, /, *, ax: Any = None, **options: Any) -> Any:
    """Draw a result, a model, a workspace, data, a scan, a study, an average, a Kalman run or a track.

    A label may hold formulae between dollar signs, as in `label="$B^0$"`. Names are drawn literally.

    Parameters
    ----------
    source : object
        The object to draw.
    data : Dataset, Histogram or Points, optional
        Data to compare with `source`, which must then be a model. `at=` gives the parameter values.
    ax : matplotlib.axes.Axes or sequence of them, optional
        The target axes. By default a new figure is created in the active style.
    **options
        They depend on the type of `source`. For fits, models and data:

        - `bins`, `range`: the bin count or edges; the interval of the x axis.
        - `observable`, `window`, `channel`: the projection; a slice such as `{t: (0, 1)}`; the channels.
        - `observable={"name": formula}`, `versus`: a derived variable; a second variable, for colour maps.
        - `asymmetry`: a tag, or a formula in tags, for (N₊ - N₋) / (N₊ + N₋) of its sign.
        - `components`, `stack`: False, a list or `{"Signal": signal}`; whether to stack them.
        - `band`, `pulls`: the half-width of the error band in standard deviations; whether to add pulls.
        - `ratio`: whether to add data / model instead of the pulls, the default for HistFactory channels.
        - `summary`: whether to draw HistFactory channels in one panel, with one bin each.
        - `parameters`: True or a list of names, for a box of fitted values.
        - `excluded`: whether to draw the data outside the fit range.
        - `log`, `logx`, `legend`, `label`, `color`, `title`: the appearance.

    Returns
    -------
    matplotlib.axes.Axes or numpy.ndarray
        The axes, or an array of them for several panels, such as channels.

    Examples
    --------
    >>> import fitkit as fk, matplotlib.pyplot as plt
    >>> mass = fk.Observable("mass", 5.0, 5.6, unit="GeV")
    >>> model = fk.Gaussian(mass, fk.Parameter("mean", 5.28), 0.03)
    >>> ax = fk.plot(fk.fit(model, model.sample(500, seed=1)), bins=30, parameters=True)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('mass [GeV]', 'Events / 0.02 GeV')
    >>> plt.close(ax.figure)
    """
    import_extra("matplotlib", "fk.plot")
    function = get_plot_function(source)
    option_names = _list_options(function)
    for name in options:
        if name not in option_names:
            raise build_unknown_name_error(
                "option", name, f"The plot of a {type(source).__name__}", option_names
            )
    if data is not None and "data" not in inspect.signature(function).parameters:
        raise InputError(
            f"A {type(source).__name__} is plotted without data, but got data={data!r:.60}. To compare a "
            "fitted model with other data, write plot(model, data, at=result)."
        )
    axes = function(source, *([] if data is None else [data]), ax=ax, **options)
    return ax if hasattr(ax, "figure") else axes


def _list_options(function: Callable[..., Any]) -> list[str]:
    """List the keyword arguments of `function`, and those of `PlotOptions` if it takes **keywords."""
    arguments = [*inspect.signature(function).parameters.values()]
    if arguments[-1].kind is inspect.Parameter.VAR_KEYWORD:
        arguments += inspect.signature(PlotOptions).parameters.values()
    return [argument.name for argument in arguments if argument.kind is argument.KEYWORD_ONLY]
