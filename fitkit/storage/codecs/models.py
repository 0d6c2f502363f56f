"""The codecs of PDFs, whose keys are the attrs fields that each class declares for its constructor."""

import functools
from typing import Any

import attrs
import numpy as np

from fitkit import pdfs
from fitkit.data import Dataset
from fitkit.data.columns import has_named_columns
from fitkit.errors import InputError
from fitkit.pdfs.composition.products import group_factors
from fitkit.pdfs.pdf import PDF, Product, Projection, nest_conditional_groups
from fitkit.storage.codec import OMITTED, Entry, FunctionCodec, Key, RecordCodec

_MAX_DEPTH, _MAX_COMPONENTS = 32, 100_000


def encode_pdf(file_type: str, pdf: Any) -> Entry:
    """Encode a built-in or custom `pdf` as its constructor arguments, constraints and shared conditions."""
    keys = {f.alias: _convert_argument(getattr(pdf, f.name)) for f in attrs.fields(type(pdf)) if f.init}
    if isinstance(pdf, pdfs.Generic) and pdf.integrator is None:
        del keys["integrator"]
    constraints, conditions = pdf.own_constraints or OMITTED, pdf.shared_conditions or OMITTED
    return Entry(file_type, **keys, constrained_by=constraints, conditional_on=conditions)


def _convert_argument(argument: Any) -> Any:
    """Convert another library's data frame to a `Dataset`, and its column or a `range` to an array."""
    if type(argument).__module__.startswith("fitkit.") or np.ma.is_masked(argument):
        return argument
    if hasattr(argument, "__array__") and has_named_columns(argument):
        return Dataset(argument)
    return np.asarray(argument) if isinstance(argument, range) or hasattr(argument, "__array__") else argument


def decode_pdf(
    cls: type[PDF], /, constrained_by: Any = (), conditional_on: Any = (), **arguments: Any
) -> PDF:
    """Decode an instance of `cls` from the keys of its entry."""
    if not isinstance(cls, type):
        raise InputError(f"{cls.__name__} is not a PDF class. Pass the class of that name in custom=[...].")
    pdf = cls(**arguments).constrained(*constrained_by) if constrained_by else cls(**arguments)
    return pdf.conditional_on(*conditional_on) if conditional_on else pdf


def _encode_product(product: Product) -> Entry:
    is_joint = len(product.blocks) < len(group_factors(product.pdfs, is_joint=False))
    return Entry("Product", **encode_pdf("Product", product).arguments, joint=is_joint or OMITTED)


def _decode_product(pdfs: list[PDF], joint: bool = False, **declarations: Any) -> PDF:
    """Without `joint`, factors that share an observable are normalised for each value of their conditions."""
    observables = () if joint else Product(pdfs).observables
    return decode_pdf(Product, pdfs=nest_conditional_groups(pdfs, observables, joint), **declarations)


class ModelSizeValidator:
    """Limits the depth and size of model trees, which shared components make exponential in the file size."""

    def __init__(self) -> None:
        self._sizes: dict[PDF, tuple[int, int]] = {}

    def validate_size(self, model: Any) -> None:
        """Record the size of `model`, after those of its components. Any other type is ignored."""
        if isinstance(model, PDF):
            sizes = [self._sizes.get(component, (1, 1)) for component in model.components]
            depth, size = 1 + max((d for d, _ in sizes), default=0), 1 + sum(n for _, n in sizes)
            if depth > _MAX_DEPTH or size > _MAX_COMPONENTS:
                raise InputError(
                    f"a model that is nested more than {_MAX_DEPTH} deep, or has more than "
                    f"{_MAX_COMPONENTS:,} components. Write it as one flat sum."
                )
            self._sizes[model] = depth, size


_PDF_CODECS = tuple(
    FunctionCodec("Product", _decode_product, _encode_product, c)
    if c is Product
    else FunctionCodec(
        c.__name__, functools.partial(decode_pdf, c), functools.partial(encode_pdf, c.__name__), c
    )
    for c in (*(getattr(pdfs, name) for name in pdfs.__all__), Projection)
    if isinstance(c, type) and issubclass(c, PDF) and c is not PDF
)
CODECS = (
    *_PDF_CODECS,
    RecordCodec(
        "SampleIntegrator",
        pdfs.SampleIntegrator,
        sample=Dataset,
        volume=Key(float | None, default=None),
        observables=Key(Any, default=None),
    ),
)
