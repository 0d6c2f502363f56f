"""A cost that the user writes as an expression or as a Python function."""

import math
from collections.abc import Callable, Sequence

from fitkit.costs.formula import FormulaCost, expose_field
from fitkit.errors import InputError
from fitkit.graph import Expression, Function, Parameter
from fitkit.graph.expression import is_number
from fitkit.graph.tables import collect_observables


class CustomCost(FormulaCost):
    """A user-defined cost on the chi-square scale: twice a negative log-likelihood.

    Parameters
    ----------
    function : callable or Expression
        An expression has exact derivatives. A callable receives floats and is differentiated numerically.
        If it has iminuit's attribute `errordef`, such as 0.5 for -ln L, its value is divided by that.
    parameters : sequence of Parameter
        The arguments of a callable, in order.

    Examples
    --------
    >>> import fitkit as fk
    >>> a, b = fk.Parameter("a"), fk.Parameter("b")
    >>> result = fk.fit(fk.CustomCost(lambda a, b: (a - 1) ** 2 + ((b - 2) / 3) ** 2, [a, b]))
    >>> round(result.values["b"], 6), round(result.errors["b"], 6)
    (2.0, 3.0)
    """

    formula = expose_field("_formula")

    def __init__(
        self, function: Callable[..., float] | Expression, parameters: Sequence[Parameter] = ()
    ) -> None:
        is_valid_call = callable(function) and isinstance(parameters, Sequence) and parameters
        if not (isinstance(function, Expression) or is_valid_call):
            raise InputError(
                f"CustomCost got function={function!r} and parameters={parameters!r}. Write "
                "CustomCost(function, [a, b, ...]) or CustomCost(expression)."
            )
        self._formula = function if isinstance(function, Expression) else _wrap_callable(function, parameters)
        if self.formula.axes:
            names = [x.name for x in collect_observables(self.formula)]
            raise InputError(f"CustomCost needs a scalar, but {self.formula} depends on {names}.")
        self.parameters  # noqa: B018  (validates that parameter names are unique)

    def __repr__(self) -> str:
        return f"CustomCost({self.formula})"


def _wrap_callable(function: Callable[..., float], parameters: Sequence[Parameter]) -> Expression:
    """Return the formula of `function` on the scale on which one standard deviation increases it by 1."""
    errordef = getattr(function, "errordef", 1.0)
    if not (is_number(errordef) and 0 < errordef < math.inf):
        raise InputError(
            f"CustomCost: {function!r:.60} has errordef={errordef!r:.40}. It must be positive: 1 for "
            "a chi-square or -2 ln L, and 0.5 for -ln L."
        )
    return Function(function, *parameters) / errordef
