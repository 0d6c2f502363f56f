"""Local minimisers. Each is a function that implements `interface.Minimiser`.

==================  ==========================================================================
`trust_region`      Newton's method inside the parameter bounds, for one fit or for a batch
`rules`             its acceptance of steps, radius update and termination
`compiled_rules`    the same rules, traced to machine code
`subproblem`        one trust-region step
`barrier`           `trust_region`, continued with logarithmic barriers at a domain boundary
`derivative_free`   MIGRAD and SIMPLEX on cost values, for non-smooth costs
`migrad`            MIGRAD with exact derivatives, as the last step of `trust_region`
==================  ==========================================================================

No solver chooses a start or classifies a minimum: see `multistart` and `diagnostics`.
"""
