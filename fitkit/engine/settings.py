"""Context-local execution settings: the thread limit, the device and mandatory compilation."""

import contextlib
import contextvars
import numbers
from collections.abc import Iterator
from typing import Literal

from fitkit.engine.cuda_device import CudaDevice, open_cuda_device
from fitkit.errors import InputError
lazy from fitkit.engine.cpu_limits import count_available_cpus

_max_threads: contextvars.ContextVar[int | None] = contextvars.ContextVar("max_threads", default=None)
#: None selects the CPU.
active_device = contextvars.ContextVar[CudaDevice | None]("active_device", default=None)
must_compile = contextvars.ContextVar("must_compile", default=False)


@contextlib.contextmanager
def options(*, threads: int | None = None, device: Literal["cpu", "cuda"] | None = None) -> Iterator[None]:
    """Set the number of threads and the device that fitkit uses inside a `with` block.

    Rows are summed in blocks of a fixed size, so results are bitwise identical for any thread count. The
    limit does not apply to the threads of NumPy's BLAS.

    Parameters
    ----------
    threads : int, optional
        The maximum thread count. The default is the limit of the enclosing block, or else the minimum of
        `os.process_cpu_count()`, `OMP_NUM_THREADS`, the batch scheduler's allocation, the cgroup quota and,
        inside a Dask task, the task's fraction of the worker's threads.
    device : {"cpu", "cuda"}, optional
        With "cuda", large likelihoods and toys are evaluated on the first visible NVIDIA GPU, in double
        precision, and everything else on the CPU. The default is that of the enclosing block, or else "cpu".

    Returns
    -------
    context manager
        Restores the previous settings on exit.

    Raises
    ------
    InputError
        If `threads` is not an integer of at least 1, or `device` is unknown.
    ImportError
        If `device` is "cuda" and `cuda-bindings` is not installed.
    FitError
        If `device` is "cuda" and there is no NVIDIA driver or no usable GPU.

    Examples
    --------
    >>> import fitkit as fk
    >>> x, mean = fk.Observable("x", -10, 10), fk.Parameter("mean")
    >>> with fk.options(threads=1):
    ...     result = fk.fit(fk.Gaussian(x, mean, 1), fk.Dataset({"x": [0.5, 1.5]}))
    >>> round(result.values["mean"], 6)
    1.0
    """
    if threads is not None and (not isinstance(threads, numbers.Integral) or threads < 1):
        raise InputError(f"options: threads must be an integer of at least 1, but got {threads!r}.")
    if device not in (None, "cpu", "cuda"):
        raise InputError(
            f'options: device must be "cpu" or "cuda", but got {device!r}. '
            "To select one of several GPUs, set CUDA_VISIBLE_DEVICES."
        )
    selected_device = open_cuda_device() if device == "cuda" else None if device else active_device.get()
    thread_count = _max_threads.get() if threads is None else int(threads)
    with _max_threads.set(thread_count), active_device.set(selected_device):
        yield


def require_compilation() -> contextlib.AbstractContextManager[object]:
    """Compile on first use inside the block, so that rounding does not depend on earlier evaluations."""
    return must_compile.set(True)


def get_thread_count() -> int:
    """Return the maximum thread count of the current context."""
    return _max_threads.get() or count_available_cpus()
