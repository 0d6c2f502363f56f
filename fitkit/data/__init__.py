"""Data containers (events, histograms and points) and their file readers."""

from fitkit.data.dataset import Dataset
from fitkit.data.file_contents import FileContents
from fitkit.data.histogram import Histogram
from fitkit.data.points import Points

__all__ = ["Dataset", "FileContents", "Histogram", "Points"]
