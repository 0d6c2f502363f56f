import gzip
import hashlib
import json
import pickle

import pytest
from workspace_files import (
    build_modifier,
    build_pyhf_document,
    compute_deviance,
    corrupt_document,
    count_rejections,
    read_document,
)

import fitkit as fk
from fitkit.formats import sources

POINT = {"mu": 2, "lumi": 1.01, "scale": -2, "stat[0]": 0.97, "stat[1]": 1.1, "fakes[1]": 1.2, "free[0]": 0.9}
SIGNAL_PATCH = [{"op": "replace", "path": "/channels/0/samples/0/data", "value": [1, 2]}]


def test_cost_matches_closed_form(tmp_path):
    workspace = read_document(tmp_path, build_pyhf_document())
    # The bins of a staterror are numbered through the channels in alphabetical order.
    expected = [10.1 + 1.1 * (0.64 * 42 + 10), 20.2 + 0.64 * 54 + 24, 100 * 0.9 * 0.97]
    constraints = 0.5**2 + 2**2 + (0.03 / 0.02) ** 2 + (0.1 / (5 / 60)) ** 2 + compute_deviance(16, 1.2 * 16)
    assert workspace.cost(at=POINT) == pytest.approx(
        compute_deviance([70, 101.5, 90], expected) + constraints
    )
    assert [p.name for p in workspace.model.parameters if p.fixed] == ["stat[2]"]
    assert repr(workspace) == "<Workspace: 2 channels, 8 of 9 parameters free, poi='mu'>"


def test_measurement_selects_settings(tmp_path):
    lumi = read_document(tmp_path, build_pyhf_document(), measurement="second").parameters["lumi"]
    assert (lumi.fixed, lumi.limits) == (True, (0.5, 1.5))
    with pytest.raises(fk.InputError, match="Did you mean 'second'"):
        read_document(tmp_path, build_pyhf_document(), measurement="secnd")


def test_patches_apply_in_order(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(SIGNAL_PATCH).encode()))
    (tmp_path / "b.json").write_text(json.dumps([{"op": "remove", "path": "/channels/1"}]))
    workspace = read_document(
        tmp_path, build_pyhf_document(), patch=[tmp_path / "a.json.gz", tmp_path / "b.json"]
    )
    assert list(workspace.data) == ["SR"] and workspace.model["SR"].samples[0].nominal.tolist() == [1, 2]


def test_patch_set_checks_name_and_digest(tmp_path):
    document, path = build_pyhf_document(), tmp_path / "set.json"
    digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
    patches = [{"metadata": {"name": n}, "patch": p} for n, p in [("none", []), ("light", SIGNAL_PATCH)]]
    path.write_text(json.dumps({"metadata": {"digests": {"sha256": digest}}, "patches": patches}))
    workspace = read_document(tmp_path, document, patch=path, patch_name="light")
    assert workspace.model["SR"].samples[0].nominal.tolist() == [1, 2]
    with pytest.raises(fk.InputError, match=r"patch_name=.*'light'"):
        read_document(tmp_path, document, patch=path)
    with pytest.raises(fk.InputError, match=f"digest {digest}"):
        read_document(tmp_path, document | {"version": "1.0.1"}, patch=path, patch_name="light")


def test_exponential_patch_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("fitkit.formats.sources.MAX_FILE_BYTES", 2**22)
    (tmp_path / "patch.json").write_text(
        json.dumps([{"op": "copy", "from": "/channels", "path": f"/channels/0/{k}"} for k in range(60)])
    )
    with pytest.raises(fk.InputError, match="copied values"):
        read_document(tmp_path, build_pyhf_document(), patch=tmp_path / "patch.json")


def test_background_only_file_has_no_poi(tmp_path):
    document = build_pyhf_document()
    del document["channels"][0]["samples"][0]
    assert read_document(tmp_path, document).poi is None
    document["measurements"][0]["config"]["poi"] = "Scale "
    with pytest.raises(fk.InputError, match="Did you mean 'scale'"):
        read_document(tmp_path, document)


@pytest.mark.parametrize(
    ("modifier", "message"),
    [
        (build_modifier("a", "purefunc"), "'purefunc'"),
        (build_modifier("a", "normfactor") | {"expr": "2*a"}, "unknown field `expr`"),
        (build_modifier("scale", "normfactor"), "'scale' is both"),
        (build_modifier("fakes", "shapesys", [1, 1]), "belongs to one sample"),
        (build_modifier("a", "staterror", [1]), "'signal': Modifier 'a' has 1 values, but needs 2"),
        (build_modifier("a", "normsys", {"hi": 1.1}), "normsys 'a' must have the form"),
        (build_modifier("a", "normsys", {"hi": 1.1, "lo": 0.9, "hi_data": [1, 2]}), "must have the form"),
        (build_modifier("a", "histosys", {"hi": 1.1, "lo": 0.9}), "histosys 'a' must have the form"),
        (build_modifier("a", "normfactor", [2.0]), "must have the form null"),
        (build_modifier("a", "shapesys"), "shapesys 'a' must have the form"),
        (build_modifier("a", "normsys", {"hi": 1.1, "lo": 0}), r"'signal'.*NormSys\(a\)"),
        (build_modifier("a", "histosys", {"hi_data": [1], "lo_data": [1, 2]}), r"'SR'.*HistoSys\(a\)"),
    ],
)
def test_invalid_modifier_is_named(tmp_path, modifier, message):
    document = build_pyhf_document()
    document["channels"][0]["samples"][0]["modifiers"].append(modifier)
    with pytest.raises(fk.InputError, match=f"model.json: .*{message}"):
        read_document(tmp_path, document)


def test_size_and_nesting_are_limited(tmp_path, monkeypatch):
    path = tmp_path / "model.json"
    path.write_text('{"distributions": [], "metadata": ' + "[" * 10**6)
    with pytest.raises(fk.InputError, match="nested too deeply"):
        fk.read_workspace(path)
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 10_000)
    path.write_bytes(gzip.compress(b" " * 10_001))
    with pytest.raises(fk.InputError, match="limit of 10,000 bytes"):
        fk.read_workspace(path)


def test_option_of_another_format_is_rejected(tmp_path):
    with pytest.raises(fk.InputError, match="mass= does not apply to pyhf JSON"):
        read_document(tmp_path, build_pyhf_document(), mass=125)


def test_workspace_survives_saving_and_pickling(tmp_path):
    workspace = read_document(tmp_path, build_pyhf_document())
    fk.save(tmp_path / "saved.json", workspace=workspace)
    for restored in fk.load(tmp_path / "saved.json")["workspace"], pickle.loads(pickle.dumps(workspace)):
        assert repr(restored) == repr(workspace)
        assert restored.cost(at=POINT) == pytest.approx(workspace.cost(at=POINT), rel=1e-14)


def test_corrupted_document_raises_only_input_error(tmp_path):
    document = build_pyhf_document()
    assert (
        100
        < count_rejections(lambda rng: read_document(tmp_path, corrupt_document(document, rng)), 300)
        < 300
    )


def test_corrupted_patch_raises_only_input_error(tmp_path):
    moves = [{"op": op, "from": "/observations/0", "path": "/observations/1"} for op in ("move", "copy")]
    patch = [*SIGNAL_PATCH, *moves, {"op": "remove", "path": "/observations/1"}]

    def read_corrupted(rng):
        (tmp_path / "patch.json").write_text(json.dumps(corrupt_document(patch, rng)))
        read_document(tmp_path, build_pyhf_document(), patch=tmp_path / "patch.json")

    assert 50 < count_rejections(read_corrupted, 150) < 150


def test_modifiers_of_sample_keep_order_of_file(tmp_path):
    modifiers = [
        {"name": "a", "type": "histosys", "data": {"lo_data": [4, 5], "hi_data": [6, 8]}},
        {"name": "mu", "type": "normfactor", "data": None},
        {"name": "a", "type": "normsys", "data": {"lo": 0.9, "hi": 1.2}},
        {"name": "b", "type": "histosys", "data": {"lo_data": [5, 5], "hi_data": [5, 7]}},
    ]
    document = {
        "channels": [{"name": "SR", "samples": [{"name": "top", "data": [5, 6], "modifiers": modifiers}]}],
        "observations": [{"name": "SR", "data": [5, 6]}],
        "measurements": [{"name": "fit", "config": {"poi": "mu"}}],
    }
    (path := tmp_path / "model.json").write_text(json.dumps(document))
    (sample,) = fk.read_workspace(path).model.channels["SR"].samples
    labels = [modifier.label for modifier in sample.modifiers]
    assert type(sample.modifiers[2].up) is float
    assert labels == ["HistoSys(a)", "NormFactor(mu)", "NormSys(a)", "HistoSys(b)"]
    assert (sample.modifiers[2].up, sample.modifiers[3].up.tolist()) == (1.2, [5, 7])
