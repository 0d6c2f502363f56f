"""Binned models in the form of HistFactory: channels of samples, whose yields modifiers change.

- `modifiers`, `modifier_list` and `samples` hold the records, which contain no graph.
- `interpolation` has the formulae between the templates at -1, 0 and +1.
- `yields` builds one array-level formula for any number of channels.
- `channel` is the PDF.
"""

from fitkit.pdfs.histfactory.channel import Channel
from fitkit.pdfs.histfactory.modifiers import (
    AutoMCStats,
    HistoSys,
    Lumi,
    Modifier,
    NormFactor,
    NormSys,
    ShapeFactor,
    ShapeSys,
    StatError,
    TemplateMorph,
)
from fitkit.pdfs.histfactory.samples import Sample

__all__ = [
    "AutoMCStats",
    "Channel",
    "HistoSys",
    "Lumi",
    "Modifier",
    "NormFactor",
    "NormSys",
    "Sample",
    "ShapeFactor",
    "ShapeSys",
    "StatError",
    "TemplateMorph",
]
