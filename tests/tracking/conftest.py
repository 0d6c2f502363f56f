import pytest

from fitkit.engine import disk_cache


@pytest.fixture(scope="module", autouse=True)
def share_kernels(tmp_path_factory):
    """Enable a kernel cache for this test session, because many detectors need identical filter kernels."""
    directory = tmp_path_factory.getbasetemp() / "tracking_kernels"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FITKIT_NO_CACHE")
        patch.setattr(disk_cache, "get_cache_directory", lambda: str(directory))
        yield
