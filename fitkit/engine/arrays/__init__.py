"""Programs for graphs with `stack_scalars` or `scatter_add`, which run on whole NumPy arrays.

- `derivatives` builds the gradient, and the entries of the sparse matrices of the chain rule, as graphs.
- `interpreter` evaluates those graphs.
- `sparse` multiplies the matrices, with sparsity patterns that are planned once.
- `formulae` holds the graphs and instructions of one structure, and `program` runs them for `Evaluator`.
- `row_function` runs one elementwise formula, without an `Evaluator`.
"""
