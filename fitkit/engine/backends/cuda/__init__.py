"""The CUDA backend: schedules with scalar outputs, compiled to PTX and run on data resident on a GPU."""
