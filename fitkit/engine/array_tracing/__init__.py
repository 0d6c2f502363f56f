"""Compilation of NumPy code on small arrays of fixed shape, whose call overhead exceeds their arithmetic.

==============  ==============================================================================
`arrays`        `TracedArray`, which emits one scalar instruction per element and operation
`jacobi`        the eigendecomposition of a traced matrix
`trees`         nested tuples of arrays, and their layout in one vector
`functions`     compilation of a function of such trees, and calls for one input or a batch
`selection`     `FunctionFamily`, which decides when that compilation pays
==============  ==============================================================================
"""
