"""The codec of workspaces."""

from typing import Any

from fitkit.formats import Workspace
from fitkit.pdfs import PDF
from fitkit.storage.codec import Key, RecordCodec

CODECS = (
    RecordCodec(
        "Workspace",
        Workspace,
        model=PDF,
        data=Any,
        poi=Key(list[str], lambda workspace: workspace.pois, default=[]),
        bin_centres=Key(bool, default=False),
    ),
)
