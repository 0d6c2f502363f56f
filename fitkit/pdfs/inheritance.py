"""The members that a subclass does not inherit when it overrides `shape`."""

from typing import Any

from fitkit.errors import InputError

#: The members that are valid only for the `shape` of the class that defines them.
_SHAPE_SPECIFIC_MEMBERS = (
    "antiderivative",
    "integral",
    "integrate_closed_form",
    "draw_events",
    "get_weighted_form",
    "build_own_requirements",
    "parts_saved_by_name",
)


def reset_shape_members(cls: Any) -> None:
    """Give `cls` the generic version of each member that its bases wrote for another `shape`."""
    owner, *overridden = _find_definitions(cls, "shape")
    if not overridden:
        return
    bases = cls.__mro__[cls.__mro__.index(owner) + 1 :]
    for base in bases:
        if vars(base).get("is_shape_final") or base in _find_definitions(cls, "density")[:-1]:
            raise InputError(
                f"{cls.__name__} overrides shape, which its base {base.__name__} does not allow. Derive it "
                "from fk.PDF, and use the other model's .density in the formula."
            )
    if len(overridden) > 1:  # the last definition is abstract
        for name in _SHAPE_SPECIFIC_MEMBERS:
            definitions = _find_definitions(cls, name)
            if definitions[0] in bases:
                setattr(cls, name, vars(definitions[-1])[name])


def has_inherited_shape(pdf: Any, *classes: Any) -> bool:
    """Return whether `pdf` is an instance of one of `classes` and does not override its `shape`."""
    return any(isinstance(pdf, cls) and type(pdf).shape is cls.shape for cls in classes)


def _find_definitions(cls: type, name: str) -> list[type]:
    return [base for base in cls.__mro__ if name in vars(base)]
