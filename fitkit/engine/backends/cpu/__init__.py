"""The backend for the host CPU: SIMD code generation, loop tiling and fission, drivers and threads."""
