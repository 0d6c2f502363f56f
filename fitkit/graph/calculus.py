"""The derivative of a formula, as a formula."""

from fitkit.errors import InputError
from fitkit.graph.derivatives import compute_derivative
from fitkit.graph.expression import Argument, Expression, convert_to_expression, is_number
from fitkit.graph.parameter import Parameter
from fitkit.graph.tables import Observable

_MAX_ORDER = 10


def differentiate_formula(formula: Argument, variable: Parameter | Observable, order: int = 1) -> Expression:
    """Build the derivative ∂ⁿ formula / ∂ variableⁿ, for n = `order`.

    Parameters
    ----------
    formula : Expression
        A real formula, such as `model.density`.
    variable : Parameter or Observable
        The variable of differentiation.
    order : int, default 1
        From 0 to 10.

    Returns
    -------
    Expression
        The derivative, which can be evaluated, plotted and fitted.

    Examples
    --------
    >>> import fitkit as fk
    >>> a = fk.Parameter("a", 2.0)
    >>> fk.differentiate_formula(a**3, a, order=2).value
    12.0
    """
    if not isinstance(variable, Parameter | Observable):
        raise InputError(f"variable must be a Parameter or an Observable, not {variable!r:.60}.")
    if not is_number(order) or order not in range(_MAX_ORDER + 1):
        raise InputError(f"order must be an integer from 0 to {_MAX_ORDER}, not {order!r:.60}.")
    derivative = convert_to_expression(formula)
    for _ in range(int(order)):
        derivative = compute_derivative(derivative, variable)
    return derivative
