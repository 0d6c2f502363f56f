"""The codecs of all file types. Loading calls the decoders that are listed here, and nothing else."""

from fitkit.storage.codec import Codec
from fitkit.storage.codecs import (
    arrays,
    costs,
    detectors,
    filters,
    formulae,
    histfactory,
    many_fits,
    measurements,
    models,
    points,
    results,
    studies,
    vertices,
    workspaces,
)

_MODULES = (
    arrays,
    costs,
    detectors,
    filters,
    formulae,
    histfactory,
    many_fits,
    measurements,
    models,
    points,
    results,
    studies,
    vertices,
    workspaces,
)
_CODECS: tuple[Codec, ...] = tuple(codec for module in _MODULES for codec in module.CODECS)

CODECS_BY_FILE_TYPE = frozendict({codec.file_type: codec for codec in _CODECS})
#: By exact class, because a subclass may have behaviour that the entry of its base class does not capture.
CODECS_BY_CLASS = frozendict({cls: codec for codec in _CODECS for cls in codec.classes})
