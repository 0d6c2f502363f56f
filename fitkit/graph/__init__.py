"""Formulae as graphs: nodes, parameters, observables, the table of operations and derivatives."""

from fitkit.graph.blinding import BlindParameter
from fitkit.graph.calculus import differentiate_formula
from fitkit.graph.categories import Category
from fitkit.graph.complex import ComplexExpression
from fitkit.graph.expression import Argument, Array, Expression, convert_to_expression
from fitkit.graph.functions import Function
from fitkit.graph.parameter import At, Parameter
from fitkit.graph.splines import Spline
from fitkit.graph.tables import Observable

__all__ = [
    "Argument",
    "Array",
    "At",
    "BlindParameter",
    "Category",
    "ComplexExpression",
    "Expression",
    "Function",
    "Observable",
    "Parameter",
    "Spline",
    "convert_to_expression",
    "differentiate_formula",
]
