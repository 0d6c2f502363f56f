"""The distribution of one observable: its bins, its data and the model's expectation."""
