"""The structure of pyhf's workspaces and patch sets. A key that is not declared here is an error."""

from typing import Annotated, Any, Literal

import msgspec

type Values = Annotated[list[float], msgspec.Meta(min_length=1)]


class Record(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """A JSON object."""


class Variation(Record):
    """The factors of a normsys, or the templates of a histosys."""

    hi: float | None = None
    lo: float | None = None
    hi_data: list[float] | None = None
    lo_data: list[float] | None = None


class Modifier(Record):
    """The reader checks `data` against `type`, because a tagged union would parse each modifier twice."""

    name: str
    type: Literal["normfactor", "shapefactor", "lumi", "normsys", "histosys", "staterror", "shapesys"]
    data: Variation | list[float] | None = None


class Sample(Record):
    name: str
    data: Values
    modifiers: list[Modifier]


class Channel(Record):
    name: str
    samples: Annotated[list[Sample], msgspec.Meta(min_length=1)]


class Observation(Record):
    name: str
    data: Values


class Setting(Record):
    """The overrides for the parameters of one modifier name, with one value per parameter."""

    name: str
    inits: list[float] | None = None
    bounds: list[tuple[float, float]] | None = None
    auxdata: list[float] | None = None
    sigmas: list[float] | None = None
    factors: list[float] | None = None
    fixed: bool | None = None


class Config(Record):
    poi: str
    parameters: list[Setting] = []


class Measurement(Record):
    name: str
    config: Config


class Document(Record):
    channels: Annotated[list[Channel], msgspec.Meta(min_length=1)]
    observations: list[Observation]
    measurements: list[Measurement]
    version: Annotated[str, msgspec.Meta(pattern=r"^1\.")] = "1.0.0"


class PatchMetadata(msgspec.Struct):
    name: str


class NamedPatch(Record):
    metadata: PatchMetadata
    patch: list[dict[str, Any]]


class PatchSetMetadata(msgspec.Struct):
    digests: dict[str, str]


class PatchSet(Record):
    metadata: PatchSetMetadata
    patches: list[NamedPatch]
    version: str = "1.0.0"
