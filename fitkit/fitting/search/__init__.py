"""The global search, which derives starts from the graph of a model and from its data.

`views` reduces curves, histograms and events to rows of weighted least squares. `roles` classifies the
parameters, and `sampling` draws values for each role. `surrogate` scores the draws with the linear parameters
solved for, `exploration` combines these steps, and `equivalence` selects among equivalent minima.
`candidate_table` searches many datasets at once, which `samples` reduces to common rows.
"""
