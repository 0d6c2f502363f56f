"""The code in the README and the manual runs and prints what they quote, and their links resolve."""

import doctest
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
for_each_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)


@for_each_page
def test_code_blocks_run_and_print_quoted_output(page, tmp_path, monkeypatch, capsys):
    """A `text` block that directly follows a `python` block is its output; `...` matches any text."""
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in re.finditer(
        r"^```python\n(.*?)^```(?:\n+```text\n(.*?)^```)?", text, re.MULTILINE | re.DOTALL
    ):
        # The leading blank lines make a traceback point at the line of the page.
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), namespace)
        plt.close("all")
        output, flags = capsys.readouterr().out, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert block[2] is None or doctest.OutputChecker().check_output(block[2], output, flags), output


@for_each_page
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
