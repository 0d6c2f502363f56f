import fitkit as fk

X = fk.Observable("x", 0, 2)


def test_impacts_and_log_probability_format_repr():
    mass, offset = fk.Parameter("mass"), fk.Parameter("a<b")
    result = fk.fit(fk.Constraint(mass + offset, 10, 0.4) + fk.Constraint(offset, 0, 0.3))
    impacts = fk.impacts(result, mass)
    assert repr(impacts[offset]).startswith("+0.3 at -1σ, -0.3 at +1σ, pull ")
    assert "<td>a&lt;b</td><td>+0.3</td><td>-0.3</td>" in impacts._repr_html_()
    assert repr(fk.LogProbability(result)) == "<LogProbability of ('mass', 'a<b'), with flat priors>"
    assert "priors on ['mass']" in repr(fk.LogProbability(result, {mass: abs}))


def test_sweights_and_consistency_render_html():
    model = fk.Parameter("n_sig", 10) * fk.Generic(X < 1, X) + fk.Parameter("n_bkg", 10) * fk.Uniform(X)
    html = fk.sweights(fk.fit(model, [0.5] * 30 + [1.5] * 10))._repr_html_()
    assert "sWeights of 40 events" in html and "<td>n_sig</td>" in html and "6.3" in html
    html = fk.consistency(fk.Gaussian(X, fk.Parameter("m", 1), 0.1), [10, 40], 20, seed=1)._repr_html_()
    assert "<td>m</td><td>40</td>" in html and "goes as events^" in html


def test_upper_limit_renders_html():
    result = fk.fit((fk.Parameter("a<b", 1) + 3) * fk.Uniform(X), fk.Histogram([0], [0, 2]))
    html = fk.upper_limit(result, "a<b")._repr_html_()
    assert "a&lt;b &lt; 2.996 at 95%" in html and "<th>median</th>" in html and "<td>5.395</td>" in html
