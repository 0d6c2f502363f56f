"""Every PDF at typical parameter values, with a reference from SciPy or its textbook formula."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev, legendre
from scipy import differentiate, integrate, interpolate, special, stats

import fitkit as fk


class Entry(NamedTuple):
    #: (observable, *parameters) -> PDF
    build: Callable
    range: tuple
    values: tuple
    #: (points, *values) -> the density up to a factor
    expected: Callable
    #: The points at which the expected density is not smooth.
    breakpoints: tuple = ()
    tolerance: float = 1e-9
    #: If set, the range of the observable. `range` is then the interval that tests probe.
    open_range: tuple | None = None

    @property
    def support(self):
        return self.open_range or self.range


def adapt_series(pdf_class):
    return lambda x, *coefficients: pdf_class(x, coefficients)


def compute_double_crystal_ball(x, mean, sigma, alpha_low, n_low, alpha_high, n_high):
    low, high = stats.crystalball(alpha_low, n_low), stats.crystalball(alpha_high, n_high)
    t = (x - mean) / sigma
    return np.where(t < 0, low.pdf(t) / low.pdf(0), high.pdf(-t) / high.pdf(0))


def compute_exponential_tails(x, mean, sigma, low, high):
    t = (x - mean) / sigma
    return np.exp(
        np.select([t < -low, t > high], [low**2 / 2 + low * t, high**2 / 2 - high * t], -(t**2) / 2)
    )


def compute_novosibirsk(x, peak, width, tail):
    root = math.sqrt(math.log(4))
    s = math.asinh(tail * root) / root
    return stats.lognorm(abs(s), scale=math.exp(s * s)).pdf(1 - tail * (x - peak) / width)


def compute_landau(x, location, scale):
    return stats.landau.pdf((x - location) / scale, math.log(math.pi / 2), math.pi / 2)


def compute_oscillation(t, tau, frequency, cosine, sine):
    return (t >= 0) * np.exp(-t / tau) * (1 + cosine * np.cos(frequency * t) + sine * np.sin(frequency * t))


def compute_smeared_oscillation(t, tau, sigma, bias, frequency, cosine, sine):
    rate, t = 1 / tau - 1j * frequency, t - bias
    wave = (
        np.exp(rate * (sigma**2 * rate / 2 - t)) * special.erfc((sigma * rate - t / sigma) / math.sqrt(2)) / 2
    )
    return tau * stats.exponnorm.pdf(t, tau / sigma, 0, sigma) + cosine * wave.real + sine * wave.imag


def compute_hypatia(x, mean, sigma, lambda_, zeta, beta, alpha_low, n_low, alpha_high, n_high):
    def compute_core(d):
        if zeta == 0:
            return np.exp(beta * d) * stats.t.pdf(d / sigma * math.sqrt(-2 * lambda_), -2 * lambda_)
        delta = sigma * math.sqrt(zeta * special.kv(lambda_, zeta) / special.kv(lambda_ + 1, zeta))
        return np.exp(beta * d) * stats.genhyperbolic.pdf(d, lambda_, zeta, 0, scale=delta)

    d, starts = x - mean, np.array([-alpha_low, alpha_high]) * sigma
    slopes = differentiate.derivative(lambda u: np.log(compute_core(u)), starts).df
    inside = np.clip(d, *starts)
    slope, n = np.where(d < 0, *slopes), np.where(d < 0, n_low, n_high)
    return compute_core(inside) * (1 - (d - inside) * slope / n) ** -n


def compute_bukin(x, peak, sigma, xi, rho_low, rho_high):
    width, root, t = sigma * math.sqrt(8 * math.log(2)), math.hypot(1, xi), x - peak
    ends = width / 2 * (xi / root + np.array([-1, 1]))
    inside = np.clip(t, *ends)
    base = 1 + 4 * xi * root * inside / width
    scale = -math.log(2) / math.log(1 + 2 * xi * (xi - root)) ** 2
    slope = 2 * scale * np.log(base) / base * 4 * xi * root / width
    curvature = np.where(t < 0, rho_low / ends[0] ** 2, rho_high / ends[1] ** 2)
    return np.exp(scale * np.log(base) ** 2 + (t - inside) * (slope + curvature * (t - inside)))


MORPH_EDGES = np.linspace(-9, 9, 3601)
KERNEL_EVENTS = np.random.default_rng(5).normal(0, 1, 60)

CATALOGUE = {
    "Gaussian": Entry(fk.Gaussian, (-2, 5), (1, 1.5), stats.norm.pdf),
    "Exponential": Entry(fk.Exponential, (1, 5), (-0.7,), lambda x, c: np.exp(c * x)),
    "Uniform": Entry(fk.Uniform, (1, 5), (), np.ones_like),
    "Poisson": Entry(fk.Poisson, (1, 9), (3.5,), stats.poisson.pmf),
    "Binomial": Entry(
        lambda k, p: fk.Binomial(k, 12, p), (2, 10), (0.4,), lambda k, p: stats.binom.pmf(k, 12, p)
    ),
    "CrystalBall": Entry(
        fk.CrystalBall,
        (-8, 4),
        (0, 1, 1.5, 3),
        lambda x, m, s, a, n: stats.crystalball.pdf(x, a, n, m, s),
        (-1.5,),
    ),
    "DoubleCrystalBall": Entry(
        fk.DoubleCrystalBall, (-8, 8), (0, 1, 1, 3, 2, 5), compute_double_crystal_ball, (-1, 2)
    ),
    "GaussianExpTails": Entry(fk.GaussianExpTails, (-8, 6), (0, 1, 1, 2), compute_exponential_tails, (-1, 2)),
    "BreitWigner": Entry(fk.BreitWigner, (60, 120), (91, 2.5), lambda x, m, w: stats.cauchy.pdf(x, m, w / 2)),
    "RelativisticBreitWigner": Entry(
        fk.RelativisticBreitWigner,
        (0.2, 2),
        (0.77, 0.15),
        lambda x, m, w: stats.rel_breitwigner.pdf(x, m / w, 0, w),
    ),
    "Voigtian": Entry(
        fk.Voigtian, (60, 120), (91, 2.5, 1.5), lambda x, m, w, s: special.voigt_profile(x - m, s, w / 2)
    ),
    "BifurcatedGaussian": Entry(
        fk.BifurcatedGaussian,
        (-3, 6),
        (1, 1, 2),
        lambda x, m, a, b: stats.norm.pdf((x - m) / np.where(x < m, a, b)),
        (1,),
    ),
    "JohnsonSU": Entry(
        fk.JohnsonSU, (-9, 6), (1, 1.5, 0.7, 1.2), lambda x, m, s, g, d: stats.johnsonsu.pdf(x, g, d, m, s)
    ),
    "StudentT": Entry(fk.StudentT, (-6, 9), (1, 1.5, 2.5), lambda x, m, s, n: stats.t.pdf(x, n, m, s)),
    "Novosibirsk": Entry(fk.Novosibirsk, (-6, 5), (1, 1.2, 0.4), compute_novosibirsk, (3.5, 4)),
    "Novosibirsk, high tail": Entry(fk.Novosibirsk, (-2, 5), (1, 1.2, -0.1), compute_novosibirsk),
    "Hypatia": Entry(
        fk.Hypatia, (-9, 8), (1.5, 1.1, -1.5, 0.8, -0.1, 2, 2.5, 1.5, 3.5), compute_hypatia, (-0.7, 3.15)
    ),
    "Hypatia, zeta = 0": Entry(
        lambda x, m, s, lambda_, *others: fk.Hypatia(x, m, s, lambda_, 0, *others),
        (-9, 8),
        (0.5, 1.1, -2.5, -0.1, 2, 2.5, 1.5, 3.5),
        lambda x, m, s, lambda_, *others: compute_hypatia(x, m, s, lambda_, 0, *others),
        (-1.7, 2.15),
    ),
    "Bukin": Entry(
        fk.Bukin, (-6, 6), (0.5, 1, -0.75, -0.05, -0.1), compute_bukin, (-1.383856036, 0.970964009)
    ),
    "DstarBackground": Entry(
        fk.DstarBackground,
        (139, 160),
        (139.57, 2.5, 1.5, -0.8),
        lambda x, m, c, a, b: (x > m) * ((1 - np.exp((m - x) / c)) * (x / m) ** a + b * (x / m - 1)),
        (139.57,),
    ),
    "InterpolatedTemplate": Entry(
        lambda x: fk.InterpolatedTemplate(x, fk.Histogram([10, 30, 20, 1], [0, 1, 3, 7, 9])),
        (0, 6),
        (),
        lambda x: np.interp(x, [0.5, 2, 5, 8], [10, 15, 5, 0.5]),
        (0.5, 2, 5),
    ),
    # Moment morphing is exact for Gaussians whose mean and width are linear in the parameter.
    "MorphedTemplate": Entry(
        lambda x, m: fk.MorphedTemplate(
            x,
            m,
            [-1, 0, 2],
            [(np.diff(stats.norm.cdf(MORPH_EDGES, v, 1 + v / 8)), MORPH_EDGES) for v in (-1, 0, 2)],
        ),
        (-3, 4),
        (0.7,),
        lambda x, m: stats.norm.pdf(x, m, 1 + m / 8),
        tolerance=1e-4,
        open_range=(-9, 9),
    ),
    "KernelDensity, shifted": Entry(
        lambda x, shift: fk.KernelDensity(x, KERNEL_EVENTS, bandwidth=0.4, shift=shift),
        (-3, 3),
        (0.3,),
        lambda x, shift: stats.norm.pdf(x[..., None] - shift, KERNEL_EVENTS, 0.4).sum(axis=-1),
        tolerance=2e-5,
        open_range=(-6, 6),
    ),
    "Landau": Entry(fk.Landau, (0, 40), (5, 1.5), compute_landau),
    "Polynomial": Entry(
        adapt_series(fk.Polynomial), (-1, 3), (-0.3, 0.2), lambda x, a, b: 1 + a * x + b * x * x
    ),
    "Chebyshev": Entry(
        adapt_series(fk.Chebyshev),
        (2, 6),
        (0.3, -0.2, 0.1),
        lambda x, *c: chebyshev.chebval((x - 4) / 2, [1, *c]),
    ),
    "Legendre": Entry(
        adapt_series(fk.Legendre),
        (2, 6),
        (0.3, 0.9, 0.1),
        lambda x, *c: legendre.legval((x - 4) / 2, [1, *c]),
    ),
    "Bernstein": Entry(
        adapt_series(fk.Bernstein),
        (2, 6),
        (1, 0.2, 3, 0.5),
        lambda x, *c: interpolate.BPoly(np.c_[list(c)], [2, 6])(x),
    ),
    "Argus": Entry(
        fk.Argus,
        (5.2, 5.3),
        (5.291, -20),
        lambda x, m, c: stats.argus.pdf(x, math.sqrt(-2 * c), 0, m),
        (5.291,),
    ),
    "Argus, any power": Entry(
        fk.Argus,
        (0, 2),
        (1.9, 1.5, 1.3),
        lambda x, m, c, p: x * np.maximum(1 - (x / m) ** 2, 0) ** p * np.exp(-c * (x / m) ** 2),
        (1.9,),
    ),
    "PowerLaw": Entry(fk.PowerLaw, (1, 9), (-2.7,), np.power),
    "PowerLaw, from zero": Entry(fk.PowerLaw, (0, 9), (1.5,), np.power),
    "LogNormal": Entry(
        fk.LogNormal, (0, 9), (0.5, 0.7), lambda x, m, s: stats.lognorm.pdf(x, s, 0, np.exp(m))
    ),
    "Gamma": Entry(
        fk.Gamma, (0, 12), (3.5, 1.2, 0.9), lambda x, k, s, m: stats.gamma.pdf(x, k, m, s), (0.9,)
    ),
    "ChiSquare": Entry(fk.ChiSquare, (0, 12), (3,), stats.chi2.pdf),
    "Decay": Entry(fk.Decay, (-1, 8), (1.5,), lambda t, tau: stats.expon.pdf(t, 0, tau), (0,)),
    "Decay, smeared": Entry(
        fk.Decay, (-1, 8), (1.5, 0.3, 0.1), lambda t, tau, s, b: stats.exponnorm.pdf(t, tau / s, b, s)
    ),
    "Decay, oscillating": Entry(
        lambda t, tau, w, c, s: fk.Decay(t, tau, frequency=w, cosine=c, sine=s),
        (0, 8),
        (1.5, 2, 0.5, -0.6),
        compute_oscillation,
    ),
    "Decay, smeared and oscillating": Entry(
        lambda t, tau, sigma, bias, w, c, s: fk.Decay(t, tau, sigma, bias, frequency=w, cosine=c, sine=s),
        (-1, 8),
        (1.5, 0.3, 0.1, 2, 0.5, -0.6),
        compute_smeared_oscillation,
    ),
    "BDecay": Entry(
        lambda t, tau, sigma, bias, w, c, s: fk.BDecay(
            t, tau, delta_m=w, cosine=c, sine=s, resolution=fk.Gaussian(t, bias, sigma)
        ),
        (-1, 8),
        (1.5, 0.3, 0.1, 2, 0.5, -0.6),
        compute_smeared_oscillation,
    ),
    "MultivariateGaussian": Entry(
        lambda x, m, s: fk.MultivariateGaussian([x], [m], [[s * s]]), (-2, 5), (1, 1.5), stats.norm.pdf
    ),
    "KernelDensity": Entry(
        lambda x: fk.KernelDensity(x, KERNEL_EVENTS, bandwidth=0.4),
        (-6, 6),
        (),
        lambda x: stats.norm.pdf(x[..., None], KERNEL_EVENTS, 0.4).sum(axis=-1),
        tolerance=2e-5,
    ),
    "Convolution": Entry(
        lambda x, m, w, s: fk.Convolution(fk.BreitWigner(x, m, w), fk.Gaussian(x, 0, s)),
        (60, 120),
        (90, 2.5, 1.5),
        lambda x, m, w, s: special.voigt_profile(x - m, s, w / 2),
        tolerance=1e-6,
    ),
    "Convolution, with a step": Entry(
        lambda t, tau, s, b: fk.Convolution(fk.Decay(t, tau), fk.Gaussian(t, b, s)),
        (-1, 8),
        (1.5, 0.3, 0.1),
        lambda t, tau, s, b: stats.exponnorm.pdf(t, tau / s, b, s),
        tolerance=1e-6,
    ),
    "Template": Entry(
        lambda x: fk.Template(x, fk.Histogram([10, 30, 20], [0, 1, 3, 7])),
        (0, 7),
        (),
        lambda x: np.select([x < 1, x < 3], [10, 15], 5.0),
        (1, 3),
    ),
    "TemplateVariation": Entry(
        lambda x: fk.TemplateVariation(
            x, ([10, 30, 20], [0, 1, 3, 7]), nominal=fk.Template(x, ([1], [0, 7]))
        ),
        (0, 7),
        (),
        lambda x: np.select([x < 1, x < 3], [10, 15], 5.0),
        (1, 3),
    ),
    "Product": Entry(
        lambda x, tau, a: fk.Decay(x, tau) * (1 - np.exp(-a * x)),
        (0, 7),
        (1.5, 2),
        lambda x, tau, a: np.exp(-x / tau) * (1 - np.exp(-a * x)),
    ),
    "Generic": Entry(
        lambda x, a: fk.Generic(1 + a * np.sin(x) ** 2, x), (0, 5), (2,), lambda x, a: 1 + a * np.sin(x) ** 2
    ),
    "Mixture": Entry(
        lambda x, f, s: fk.Mixture([fk.Gaussian(x, 0, s), fk.Uniform(x)], [f]),
        (-9, 9),
        (0.3, 1),
        lambda x, f, s: f * stats.norm.pdf(x, 0, s) + (1 - f) / 18,
    ),
    "Extended": Entry(
        lambda x, a, b: a * fk.Gaussian(x, 0, 1) + b * fk.Uniform(x),
        (-9, 9),
        (30, 50),
        lambda x, a, b: a * stats.norm.pdf(x) + b / 18,
    ),
}


@functools.cache
def build_catalogue_pdf(name):
    """Build the PDF of entry `name`, with one parameter per value."""
    entry = CATALOGUE[name]
    parameters = [fk.Parameter(f"p{k}", value) for k, value in enumerate(entry.values)]
    return entry.build(fk.Observable("x", *entry.support), *parameters)


def compute_expected_area(name, low, high):
    entry = CATALOGUE[name]
    if build_catalogue_pdf(name).discrete:
        return entry.expected(np.arange(math.ceil(low), math.floor(high) + 1), *entry.values).sum()
    inner = np.linspace(*np.clip([low, high], *entry.range), 9)
    edges = np.unique(np.clip([low, high, *inner, *entry.breakpoints], low, high))

    def compute_integrand(x):
        with np.errstate(all="ignore"):  # a textbook formula may overflow far in a tail
            return np.nan_to_num(entry.expected(x, *entry.values), posinf=0, neginf=0)

    return integrate.tanhsinh(compute_integrand, edges[:-1], edges[1:], atol=1e-300).integral.sum()


def _add_open_ranges():
    """Add an entry on an open range for each shape that is integrable there."""
    ranges = dict.fromkeys(["Exponential", "PowerLaw"], (1, math.inf))
    ranges |= dict.fromkeys(["Decay, oscillating", "Product", "RelativisticBreitWigner"], (0, math.inf))
    ranges |= {"LogNormal": (0, math.inf), "Argus": (5.2, math.inf), "BifurcatedGaussian": (-math.inf, 6)}
    on_real_line = (
        "Gaussian; CrystalBall; DoubleCrystalBall; GaussianExpTails; BreitWigner; Voigtian; JohnsonSU; "
        "StudentT; Novosibirsk; Landau; Gamma; ChiSquare; Decay; Decay, smeared; MultivariateGaussian; "
        "Decay, smeared and oscillating; KernelDensity; Convolution; Convolution, with a step"
    )
    for name, bounds in (ranges | dict.fromkeys(on_real_line.split("; "), (-math.inf, math.inf))).items():
        CATALOGUE[f"{name}, open"] = CATALOGUE[name]._replace(open_range=bounds)
    CATALOGUE["Generic, open"] = Entry(
        lambda x, a: fk.Generic(x**3 / np.expm1(x / a), x),
        (0, 20),
        (2,),
        lambda x, a: x**3 / np.expm1(x / a),
        open_range=(0, math.inf),
    )
    CATALOGUE["Mixture, open"] = Entry(
        lambda x, f, s: fk.Mixture([fk.Gaussian(x, 0, s), fk.Generic(1 / (1 + x**2), x)], [f]),
        (-9, 9),
        (0.3, 1),
        lambda x, f, s: f * stats.norm.pdf(x, 0, s) + (1 - f) * stats.cauchy.pdf(x),
        open_range=(-math.inf, math.inf),
    )


_add_open_ranges()
