"""The filter and the smoother as expression graphs, which `engine.recurrence` executes. No data is held here.

Each module depends only on those before it:

- `blocks`, `linalg`, `trees`: matrices of expressions, unrolled or as one node, and containers of them.
- `square_root_filter`: the prediction, update and smoothing steps in U D Uᵀ form.
- `measurement_update`: a vector measurement with missing values and correlations; its chi-square; residuals.
- `filter_and_smoother`: the forward and backward recurrences that series and tracks share.
- `canonical_model`: the equations of a `StateSpace` with placeholders for its names and constants.
- `model_recurrences`: the recurrences of one canonical model.
"""
