import math
import re

import numpy as np
import pytest
from workspace_files import compute_deviance, corrupt_words, count_rejections, write_histograms

import fitkit as fk

COUNTING = """imax 2 channels
jmax *
kmax 5
------
bin 1 b
observation 9 4  # a comment
bin 1 1 b b
process 0 1 1 2
process sig top top fake
rate 2 5 3 0
lumi lnN 1.1 0.9/1.2 - - free text
unused lnN 1.0 1/1 0 -
side gmN 0 - - - 0.5
wide lnU - - 2 -
a param 1 0.25
a extArg 1 [0,3]
norm rateParam * t* (@0*@0) a
theory group = lumi
"""
SHAPES = """shapes * * missing.root $PROCESS
shapes * a shapes.root $PROCESS $PROCESS_$SYSTEMATIC
shapes sig a shapes.root sig$MASS
bin a
observation -1
bin a a a
process sig top fake
process 0 1 2
rate -1 -1 -1
scale shape? 1.5 1 -
"""


@pytest.fixture(scope="module")
def read_card(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cards")
    write_histograms(
        directory / "shapes.root", data_obs=[60, 9], sig125=([5, 2], [1, 1]), top=([40, 4], [3, 2]),
        fake=([10, 1], [4, 3]), top_scaleUp=[50, 5], top_scaleDown=[30, 8],
    )  # fmt: skip

    def read_text(text, **options):
        (directory / "card.txt").write_text(text)
        return fk.read_workspace(directory / "card.txt", **options)

    return read_text


def test_counting_cost_matches_closed_form(read_card):
    workspace = read_card(COUNTING)
    assert set(workspace.parameters) == {"r", "lumi", "side", "wide", "a"}
    expected = [3 * 2 / 1.1 + 5 * 0.9 * 2.25, 3 * 2.25 * 2**0.5 + 0.5 * 2]
    actual = workspace.cost(at={"r": 3, "lumi": -1, "side": 2, "wide": 0.5, "a": 1.5})
    assert actual == pytest.approx(compute_deviance([9, 4], expected) + 1 + 2 * 2 + 2**2)


def test_title_before_imax_is_skipped(read_card):
    assert read_card("Combination of a.txt b.txt\n" + COUNTING).cost() == read_card(COUNTING).cost()
    with pytest.raises(fk.InputError, match="Line 1: 'shape' is unsupported"):
        read_card("shape * * shapes.root $PROCESS\n" + SHAPES)


def test_rate_parameter_scales_only_matching_processes(read_card):
    workspace = read_card(COUNTING + "k rateParam b top 2\nk rateParam bin? s* 2")
    yields = [workspace.model[label].compute_yields()[:, 0] for label in ("bin1", "b")]
    np.testing.assert_allclose(yields, [[4, 5], [6, 0.5]])


def test_shape_reaches_template_or_falls_back_to_log_normal(read_card):
    yields = read_card(SHAPES, mass=125.0).model["a"].compute_yields(at={"scale": -1})
    np.testing.assert_allclose(yields, [[5 / 1.5, 2 / 1.5], [30, 8], [10, 1]])


def test_bin_errors_follow_threshold(read_card):
    # Bin 0 has 100 effective entries. In bin 1, sig and top have 4 each, and fake has less than 1.
    workspace = read_card(SHAPES + "* autoMCStats 10", mass=125)
    values = {"0": 0.5, "1_sig": 6, "1_top": 3, "1_fake": -0.2}
    point = {"r": 2} | {f"prop_bina_bin{key}": value for key, value in values.items()}
    assert set(workspace.parameters) == {"scale", *point}
    expected = [60 + 0.5 * math.sqrt(4 + 9 + 16), 2 * 2 * 6 / 4 + 4 * 3 / 4 + 1 - 0.2 * 3]
    constraints = 0.5**2 + 0.2**2 + compute_deviance([4, 4], [6, 3])
    assert workspace.cost(at=point) == pytest.approx(compute_deviance([60, 9], expected) + constraints)
    assert "prop_bina_bin1" in read_card(SHAPES + "a autoMCStats 2 1", mass=125).parameters
    assert "prop_bina_bin1_top" in read_card(SHAPES + "a autoMCStats 2", mass=125).parameters


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("theory group =", "nuisance edit drop", "Line 18 (nuisance edit) is unsupported"),
        ("wide lnU", "wide trG", "(wide trG) is unsupported"),
        ("1 0.25", "1 -0.2/+0.3", "symmetric sigma"),
        ("imax 2", "imax 3", "number of channels is 2"),
        ("rate 2 5 3 0", "rate 2 5 3", "'rate' has 3 values, but needs 4"),
        ("0.9/1.2", "0,9", "Line 11 (lumi lnN): An entry must be a finite number"),
        ("gmN 0", "gmN 7", "7 × 0.5"),
        ("* t*", "* z*", "No process matches"),
        ("------", "shapes * * w.root w:$PROCESS", "RooWorkspace"),
        ("------", "shapes * * shapes$MASS.root $PROCESS", "mass=125"),
        ("------", "shapes * * shapes.root $PROCESS", "9 events, but the histogram has 69"),
    ],
)
def test_invalid_card_is_named(read_card, old, new, message):
    with pytest.raises(fk.InputError, match=re.escape(message)):
        read_card(COUNTING.replace(old, new))


@pytest.mark.parametrize(
    ("text", "trial_count"), [(COUNTING, 300), (SHAPES + "* autoMCStats 10", 60)], ids=["counting", "shapes"]
)
def test_corrupted_card_raises_only_input_error(read_card, text, trial_count):
    words = text.replace("\n", " \n ").split(" ")
    rejection_count = count_rejections(
        lambda rng: read_card(" ".join(corrupt_words(words, rng)), mass=125), trial_count
    )
    assert trial_count / 3 < rejection_count < trial_count
