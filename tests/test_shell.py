import subprocess
import sys

import IPython
import numpy as np
import pytest
import uproot

import fitkit as fk
from fitkit import shell


@pytest.fixture(autouse=True)
def create_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2011 run.csv").write_text("m,q\n1.5,1\n2.5,-1\n")
    fk.save("fit.json", np=fk.Parameter("a", 2.0), **{"class": 1, "μ-2\x1b[0m": 2}, events=3)
    with uproot.recreate("run.root") as file:
        file.mktree("events", {"mass": np.array([3.0, 3.25])})
        file["plots/mass"] = np.histogram([3.05], 4, (3.0, 3.2))
        file["note"] = "text"
        file["uneven"] = uproot.as_TGraph({"x": [1.0], "y": [np.nan]})


def test_command_lists_files_and_executes_stdin():
    source = "print('sum', events['mass'].sum() + np.sum(data_2011_run['m']), fk.Parameter('a').name)\n"
    command = [sys.executable, "-m", "fitkit", "run.root", "2011 run.csv"]
    process = subprocess.run(command, input=source, capture_output=True, text=True, check=True)
    assert "sum 10.25 a" in process.stdout and not process.stderr.strip()
    for line in ("plots_mass  <Histogram: 4 bins", "(note)", "(uneven)", "files[1]: 2011 run.csv"):
        assert line in process.stdout


def test_variable_names_are_valid_and_shadow_nothing():
    session = shell.Session()
    session.add_file("run.root")
    session.add_file("fit.json")
    variables = session.variables
    assert variables["np"] is np and variables["np_2"] is variables["files"][1]["np"]
    assert (variables["class_2"], variables["μ_2_0m"], variables["events_2"], len(variables["events"])) == (
        1,
        2,
        3,
        2,
    )
    assert "\x1b" not in "".join(session.lines) + repr(variables["files"][1])


def test_large_root_file_is_read_lazily(monkeypatch):
    monkeypatch.setattr(shell, "_MAX_EAGER_FILE_SIZE", 100)
    session = shell.Session()
    session.add_file("run.root")
    assert "events" not in session.variables and "files[0]['events']" in "".join(session.lines)


def test_workspaces_are_distinguished_from_tables_and_saved_objects(tmp_path):
    (tmp_path / "card.txt").write_text("bin a\nobservation 9\nbin a a\nprocess s b\nprocess 0 1\nrate 2 5\n")
    (tmp_path / "table.txt").write_text("process rate\n1 2\n")
    workspace = fk.read_workspace("card.txt")
    fk.write_workspace("model.json.gz", workspace, format="pyhf")
    fk.save("saved.json", saved=workspace)
    session = shell.Session()
    for name in ("card.txt", "model.json.gz", "saved.json", "table.txt"):
        session.add_file(name)
    for name in ("workspace", "workspace_2", "saved"):
        assert fk.fit(session.variables[name].cost).values["r"] == pytest.approx(2, abs=1e-4)
    assert session.variables["table"]["rate"] == [2]


def test_terminal_starts_ipython(monkeypatch):
    namespace = {}
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(IPython, "start_ipython", lambda options, user_ns: namespace.update(user_ns))
    assert shell.main(["fit.json"]) == 0 and namespace["events"] == 3


@pytest.mark.parametrize("name", ["missing.csv", "broken.json", "broken.root"])
def test_unreadable_file_prints_one_error_line(name, tmp_path, capsys):
    for broken in ("broken.json", "broken.root"):
        (tmp_path / broken).write_text("{")
    assert shell.main([name]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
