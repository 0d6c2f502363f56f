"""The tagged Bs and Bd decay models whose RooFit results are in the reference data."""

import numpy as np

import fitkit as fk


def build_bs_model(p, time_range, acceptance=None):
    """`p` maps names to parameters or numbers. `acceptance(t)` is an optional factor."""
    t, tag = fk.Observable("t", *time_range), fk.Category("tag", [-1, 0, 1])
    error, mistag = fk.Observable("sigma_t", 0, 1), fk.Observable("mistag", 0, 0.5)
    gaussians = [fk.Gaussian(t, p["bias"], p[scale] * error) for scale in ("core_scale", "tail_scale")]
    dilution = tag * (1 - 2 * mistag)
    decay = fk.BDecay(
        t, p["tau"], delta_gamma=p["delta_gamma"], delta_m=p["delta_m"], sinh=p["a_delta_gamma"],
        cosine=dilution * p["c"], sine=-dilution * p["s"],
        resolution=fk.Mixture(gaussians, [p["core_fraction"]]),
    )  # fmt: skip
    model = decay * np.where(tag == 0, 1 - p["tag_efficiency"], p["tag_efficiency"] / 2)
    return model if acceptance is None else model * acceptance(t)


def build_bd_model(p, time_range):
    dt, tag = fk.Observable("dt", *time_range), fk.Category("tag", [-1, 1])
    gaussians = [fk.Gaussian(dt, p[f"{n}_mean"], p[f"{n}_sigma"]) for n in ("core", "tail", "outlier")]
    dilution, offset = 1 - 2 * p["mistag"], 1 - tag * p["delta_mistag"]
    amplitude = tag * dilution + p["mu"] * offset
    return fk.BDecay(
        dt, p["tau"], delta_m=p["delta_m"], cosh=offset + tag * p["mu"] * dilution,
        cosine=-amplitude * p["c"], sine=amplitude * p["s"], double_sided=True,
        resolution=fk.Mixture(gaussians, [p["core_fraction"], p["tail_fraction"]]),
    )  # fmt: skip


def create_parameters(entry):
    """Return the free parameters of a reference `entry` at their starts, and the other true values."""
    free = entry["free_parameters"]
    return entry["true_values"] | {
        n: fk.Parameter(n, v["start"], tuple(v["limits"])) for n, v in free.items()
    }
