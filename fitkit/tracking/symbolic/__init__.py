"""The track fit as expression graphs, which `engine.recurrence` executes. No data is held here.

Each module depends only on those before it:

- `material_effects`: multiple scattering and energy loss.
- `geometry`: surfaces, and the conversion between bound and free track parameters.
- `propagation`: transport to a surface through the field and the material.
- `simulation`: the crossing of a surface with random scattering and smearing.
- `seeding`: the initial estimate of a track from its hits.
- `information_filter`: the steps of the smoother.
- `alignment_terms`: the derivatives of a hit by a displacement of its surface.
- `mixture_step`: one layer of the filter for a mixture of states.
- `track_recurrences`: the linearisation, the filters, the smoother and the extrapolation.
"""
