"""Recognition of a `Channel` without its import, which takes longer than a small binned fit."""


class ChannelMarker:
    """A base of `Channel` and of no other class."""
