import os
from pathlib import Path

import pytest

os.environ.setdefault("MPLBACKEND", "Agg")
# Executor selection depends on the kernel cache, which tests must neither read nor fill.
os.environ["FITKIT_NO_CACHE"] = "1"


@pytest.fixture(scope="session")
def reference():
    """The directory of real data and outside results, which is not part of the repository."""
    if not os.environ.get("FITKIT_REFERENCE"):
        pytest.skip("FITKIT_REFERENCE does not name the directory of reference data")
    return Path(os.environ["FITKIT_REFERENCE"])
