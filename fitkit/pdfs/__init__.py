"""Probability densities: shapes, their composition, normalisation and sampling."""

from fitkit.pdfs.pdf import PDF, Extended, Generic, Mixture, Product
from fitkit.pdfs.pdf import Overlap as Overlap
from fitkit.pdfs.pdf import Sum as Sum
from fitkit.pdfs.shapes.basic import Exponential, Gaussian, Uniform
lazy from fitkit.graph.arrays import ParameterArray
lazy from fitkit.pdfs.convolution import Convolution
lazy from fitkit.pdfs.discrete_profile import DiscreteProfile
lazy from fitkit.pdfs.domain import not_negative, positive
lazy from fitkit.pdfs.histfactory import (
    AutoMCStats,
    Channel,
    HistoSys,
    Lumi,
    NormFactor,
    NormSys,
    Sample,
    ShapeFactor,
    ShapeSys,
    StatError,
    TemplateMorph,
)
lazy from fitkit.pdfs.integration import integral
lazy from fitkit.pdfs.sample_integrator import SampleIntegrator
lazy from fitkit.pdfs.shapes.counts import Binomial, Poisson
lazy from fitkit.pdfs.shapes.crystal_ball import CrystalBall, DoubleCrystalBall, GaussianExpTails
lazy from fitkit.pdfs.shapes.decay import BDecay, Decay
lazy from fitkit.pdfs.shapes.hypatia import Hypatia
lazy from fitkit.pdfs.shapes.interpolated import InterpolatedTemplate
lazy from fitkit.pdfs.shapes.kernel_density import KernelDensity
lazy from fitkit.pdfs.shapes.kernel_density_2d import KernelDensity2D
lazy from fitkit.pdfs.shapes.landau import Landau
lazy from fitkit.pdfs.shapes.morphing import MorphedTemplate
lazy from fitkit.pdfs.shapes.multivariate import MultivariateGaussian
lazy from fitkit.pdfs.shapes.peaks import BifurcatedGaussian, Bukin, JohnsonSU, Novosibirsk, StudentT
lazy from fitkit.pdfs.shapes.polynomials import Bernstein, Chebyshev, Legendre, Polynomial
lazy from fitkit.pdfs.shapes.resonances import BreitWigner, RelativisticBreitWigner, Voigtian
lazy from fitkit.pdfs.shapes.spectra import Argus, ChiSquare, DstarBackground, Gamma, LogNormal, PowerLaw
lazy from fitkit.pdfs.simultaneous import Simultaneous
lazy from fitkit.pdfs.template import Template
lazy from fitkit.pdfs.variations import TemplateVariation, varied

__all__ = [
    "PDF",
    "Argus",
    "AutoMCStats",
    "BDecay",
    "Bernstein",
    "BifurcatedGaussian",
    "Binomial",
    "BreitWigner",
    "Bukin",
    "Channel",
    "Chebyshev",
    "ChiSquare",
    "Convolution",
    "CrystalBall",
    "Decay",
    "DiscreteProfile",
    "DoubleCrystalBall",
    "DstarBackground",
    "Exponential",
    "Extended",
    "Gamma",
    "Gaussian",
    "GaussianExpTails",
    "Generic",
    "HistoSys",
    "Hypatia",
    "InterpolatedTemplate",
    "JohnsonSU",
    "KernelDensity",
    "KernelDensity2D",
    "Landau",
    "Legendre",
    "LogNormal",
    "Lumi",
    "Mixture",
    "MorphedTemplate",
    "MultivariateGaussian",
    "NormFactor",
    "NormSys",
    "Novosibirsk",
    "ParameterArray",
    "Poisson",
    "Polynomial",
    "PowerLaw",
    "Product",
    "RelativisticBreitWigner",
    "Sample",
    "SampleIntegrator",
    "ShapeFactor",
    "ShapeSys",
    "Simultaneous",
    "StatError",
    "StudentT",
    "Template",
    "TemplateMorph",
    "TemplateVariation",
    "Uniform",
    "Voigtian",
    "integral",
    "not_negative",
    "positive",
    "varied",
]
