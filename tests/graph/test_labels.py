import pickle

import pytest

import fitkit as fk

LABEL = r"$\tau_B$ at 5%"


def test_parameter_label_survives_saving_and_pickling(tmp_path):
    tau = fk.Parameter("tau", 1.5, label=LABEL)
    blind = fk.BlindParameter("shift", phrase="no peeking", scale=1, label="$a$")
    result = fk.fit(fk.Constraint([tau, blind], [1.5, 0], [0.1, 0.1]))
    fk.save(tmp_path / "result.json", result=result)
    for copy in (fk.load(tmp_path / "result.json")["result"], pickle.loads(pickle.dumps(result))):
        assert [parameter.label for parameter in copy.parameters] == [LABEL, "$a$"]
        assert copy.parameter_labels == {"tau": LABEL, "shift": "$a$"}
    assert repr(tau) == f"Parameter('tau', 1.5, label={LABEL!r})"


def test_latex_table_uses_labels_and_escapes_names():
    tau = fk.Parameter("tau", 1.5, unit="ps/$c$", label=LABEL)
    blind = fk.BlindParameter("$b$", phrase="no peeking", scale=1, unit="$u$")
    result = fk.fit(fk.Constraint([tau, blind], [1.5, 0], [0.1, 0.1]))
    rows = result.to_latex().splitlines()[4:6]
    assert rows[0].startswith(r"$\tau_B$ at 5\% & $1.50 \pm 0.10$ & ps/$c$")
    assert rows[1].startswith(r"\$b\$ & ") and r"\$u\$" in rows[1]
    assert r"$\tau_B$" in result.unblind("no peeking").select(["tau"]).to_latex()
    assert r"$\tau_B$" not in result.to_latex({"tau": "T"})


def test_label_must_be_string():
    with pytest.raises(fk.InputError, match="label of 'tau' must be a string, but got 3"):
        fk.Parameter("tau", label=3)
