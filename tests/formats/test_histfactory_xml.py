import re

import pytest
from workspace_files import compute_deviance, corrupt_words, count_rejections, write_histograms

import fitkit as fk

COMBINATION = """<!DOCTYPE Combination SYSTEM 'HistFactorySchema.dtd'>
<Combination OutputFilePrefix="./out">
  <Function Name="k2" Expression="k*k" Dependents="k[1,0,3]"/>
  <Input>./config/channel.xml</Input>
  <Measurement Name="m" Lumi="2" LumiRelErr="0.05">
    <POI>k</POI> <ParamSetting Val="1" Const="True">alpha_norm</ParamSetting>
  </Measurement>
</Combination>"""
CHANNEL = """<Channel Name="a" InputFile="./data.root"> <Data HistoName="data"/>
  <Sample Name="s" HistoName="s">
    <NormFactor Name="k2" Val="1" Low="0" High="5"/> <OverallSys Name="norm" Low="0.8" High="1.1"/>
  </Sample>
  <Sample Name="b" HistoName="b" NormalizeByTheory="False">
    <StatError Activate="True"/> <HistoSys Name="shape" HistoNameHigh="up" HistoNameLow="down"/>
  </Sample>
  <Sample Name="c" HistoName="s"> <ShapeSys Name="c" HistoName="relative"/> <ShapeFactor Name="f"/> </Sample>
</Channel>"""


@pytest.fixture(scope="module")
def read_xml(tmp_path_factory):
    directory = tmp_path_factory.mktemp("xml")
    (directory / "config").mkdir()
    histograms = {"data": [130, 160], "s": [5, 20], "b": ([40, 30], [4, 0.6]), "relative": [0.1, 0.0]}
    write_histograms(directory / "data.root", **histograms, up=[45, 31], down=[37, 10])

    def read_files(combination=COMBINATION, channel=CHANNEL):
        (directory / "config" / "top.xml").write_text(combination)
        (directory / "config" / "channel.xml").write_text(channel)
        return fk.read_workspace(directory / "config" / "top.xml")

    return read_files


def test_cost_matches_closed_form(read_xml):
    workspace = read_xml()
    point = {"k": 1.5, "Lumi": 2.1, "alpha_shape": -2, "gamma_stat_a_bin_0": 1.2, "gamma_c_bin_0": 0.9}
    signal = 2.1 * 2.25 * 1.1
    expected = [5 * signal + 2 * 34 * 1.2 + 2.1 * 5 * 0.9, 20 * signal + 0 + 2.1 * 20 * 3]  # -10 is clipped
    constraints = 1 + 1 + 4 + compute_deviance(100, 120) + 1
    actual = workspace.cost(at=point | {"gamma_f_bin_1": 3})
    assert actual == pytest.approx(compute_deviance([130, 160], expected) + constraints)
    fixed_names = {parameter.name for parameter in workspace.model.parameters if parameter.fixed}
    assert fixed_names == {"alpha_norm", "gamma_stat_a_bin_1", "gamma_c_bin_1"}
    assert workspace.data["a"].edges[0].tolist() == [0, 1, 3]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<ShapeFactor", "<HistoFactor", "channel.xml: Line 8: <HistoFactor> is unsupported"),
        ('Name="f"', 'Name="f" HistoName="s"', "unsupported attribute HistoName"),
        ('High="5"', 'High="5" Const="True"', "Const of <NormFactor> 'k2'"),
        ('Low="0.8"', 'Low="0,8"', "Low of <OverallSys> must be a finite number"),
        ('"down"', '"dwn"', "Did you mean 'down'"),
        ("./data.root", "./missing.root", "missing.root' does not exist"),
        ("<Channel", '<!DOCTYPE Channel [<!ENTITY e "s">]><Channel', "entities"),
        ('<Channel Name="a"', '<!DOCTYPE Channel SYSTEM "a.dtd"><Channel Name="&e;"', "undefined entity"),
    ],
)
def test_invalid_channel_is_named(read_xml, old, new, message):
    with pytest.raises(fk.InputError, match=re.escape(message)):
        read_xml(channel=CHANNEL.replace(old, new))


def test_corrupted_files_raise_only_input_error(read_xml):
    def read_corrupted(rng):
        key, text = [("combination", COMBINATION), ("channel", CHANNEL)][rng.integers(2)]
        read_xml(**{key: '"'.join(corrupt_words(text.split('"'), rng))})

    assert 40 < count_rejections(read_corrupted, 100) < 100
