"""The structure of an HS3 document. An entry is validated only if the selected likelihood uses it."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from fitkit.errors import InputError
from fitkit.formats.declarations import validate_length
from fitkit.graph import Array

type Entries = list[dict[str, Any]]
type ConstraintType = Literal["Gauss", "Poisson"]


class Record(msgspec.Struct, forbid_unknown_fields=True):
    """A JSON object in which an undeclared key is an error."""


class Variable(Record):
    """An axis of data or of a domain, or the value of a parameter."""

    name: str
    value: float | None = None
    min: float | None = None
    max: float | None = None
    nbins: Annotated[int, msgspec.Meta(ge=1)] | None = None
    edges: Annotated[list[float], msgspec.Meta(min_length=2)] | None = None
    const: bool | int = False
    #: These affect no likelihood.
    err: float | None = None
    relErr: float | None = None
    title: str = ""
    unit: str = ""

    @property
    def bin_count(self) -> int:
        if self.edges is None and (self.nbins is None or self.min is None or self.max is None):
            raise InputError(f"The axis {self.name!r} needs 'edges', or 'min', 'max' and 'nbins'.")
        return len(self.edges) - 1 if self.edges else self.nbins or 0

    def build_edges(self) -> Array:
        return (
            np.array(self.edges)
            if self.edges
            else np.linspace(self.min or 0, self.max or 0, self.bin_count + 1)
        )


class Domain(Record):
    name: str
    type: Literal["product_domain"]
    axes: list[Variable] = []


class ParameterPoint(Record):
    name: str
    #: ROOT writes null if it could export no distribution.
    parameters: list[Variable] | None = None


class Likelihood(Record):
    name: str
    distributions: Annotated[list[str], msgspec.Meta(min_length=1)]
    data: list[str]
    aux_distributions: list[str] = []


class Analysis(Record):
    name: str
    likelihood: str
    parameters_of_interest: list[str] = []
    domains: list[str] = []
    init: str = "default_values"


class Combination(msgspec.Struct):
    labels: list[str]
    distributions: list[str] = []


class RootAnnotations(msgspec.Struct):
    combined_distributions: dict[str, Combination] = {}
    combined_datasets: dict[str, Combination] = {}


class OwnAnnotations(msgspec.Struct):
    #: The original of each name that was changed to make it an identifier.
    names: dict[str, str] = {}
    #: Whether a template with a histosys is clipped at 0, as it is in ROOT.
    clips_templates: bool = True


class Misc(msgspec.Struct):
    ROOT_internal: RootAnnotations = msgspec.field(default_factory=RootAnnotations)
    fitkit: OwnAnnotations = msgspec.field(default_factory=OwnAnnotations)


class Document(Record):
    distributions: Entries
    functions: Entries = []
    data: Entries = []
    likelihoods: list[Likelihood] = []
    analyses: list[Analysis] = []
    domains: list[Domain] = []
    parameter_points: list[ParameterPoint] = []
    misc: Misc = msgspec.field(default_factory=Misc)
    metadata: Any = None


class Data(Record, tag_field="type"):
    name: str
    axes: Annotated[list[Variable], msgspec.Meta(min_length=1, max_length=32)]


class BinnedData(Data, tag="binned"):
    contents: list[float]
    errors: list[float] | None = None


class UnbinnedData(Data, tag="unbinned"):
    entries: list[list[float]]
    weights: list[float] | None = None


class Contents(Record):
    contents: list[float]
    errors: list[float] | None = None
    axes: list[Variable] = []

    def validate_size(self, bin_count: int) -> None:
        validate_length(self.contents, bin_count, "'contents'")
        validate_length(self.contents if self.errors is None else self.errors, bin_count, "'errors'")


class Modifier(Record, tag_field="type", tag=str.lower, kw_only=True):
    name: str = ""


class ScalarModifier(Modifier, kw_only=True):
    parameter: str = ""
    constraint_name: str = ""
    constraint_type: Literal["Gauss"] | None = None


class NormFactor(ScalarModifier):
    pass


class Factors(Record):
    hi: float
    lo: float


class NormSys(ScalarModifier, kw_only=True):
    data: Factors
    interpolation: int = 4


class Templates(Record):
    hi: Contents
    lo: Contents


class HistoSys(ScalarModifier, kw_only=True):
    data: Templates
    interpolation: Literal[4] = 4


class ShapeFactor(Modifier, kw_only=True):
    parameters: list[str] = []


class StatError(ShapeFactor, kw_only=True):
    constraint_type: ConstraintType | None = None


class RelativeErrors(Record):
    vals: list[float]


class ShapeSys(ShapeFactor, kw_only=True):
    data: RelativeErrors
    constraint_type: ConstraintType


class Custom(Modifier):
    pass


class Sample(Record):
    name: str
    data: Contents
    modifiers: list[NormFactor | NormSys | HistoSys | ShapeFactor | StatError | ShapeSys | Custom] = []


class StatErrorOptions(Record):
    constraint_type: ConstraintType = "Poisson"
    relThreshold: float = 0.0


class HistFactory(Record):
    name: str
    type: str
    axes: list[Variable]
    samples: Annotated[list[Sample], msgspec.Meta(min_length=1)]
    staterror: StatErrorOptions = msgspec.field(default_factory=StatErrorOptions)
