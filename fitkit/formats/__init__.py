"""Models in other programs' formats: pyhf JSON, HistFactory XML, HS3 and Combine datacards."""

lazy from fitkit.formats.files import read_workspace, write_workspace
lazy from fitkit.formats.workspace import Workspace

__all__ = ["Workspace", "read_workspace", "write_workspace"]
