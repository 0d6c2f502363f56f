"""A Sphinx extension that writes the gallery from examples/ and the API reference from the public names."""

import ast
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import fitkit

EXAMPLES = Path(__file__).parents[1] / "examples"
#: These examples need a data file as an argument, so the gallery shows only their source.
SOURCE_ONLY_EXAMPLES = {"cms_dimuon"}
#: Group 1 is inline code, and group 2 is a character that reStructuredText would interpret.
MARKUP_PATTERN = re.compile(r"(`[^`]*`)|([|*]|_\b)")
LAYER_TITLES = {
    "graph": "Parameters and formulae",
    "data": "Data",
    "pdfs": "PDFs",
    "costs": "Costs",
    "fitting": "Fits and results",
    "estimates": "Estimates and averages",
    "studies": "Studies",
    "formats": "Workspaces",
    "amplitudes": "Amplitudes",
    "kalman": "Kalman filters",
    "tracking": "Tracks and vertices",
    "plotting": "Plots",
    "storage": "Saving",
    "engine": "Options",
    "errors": "Exceptions",
}


def format_toctree(entries, *options):
    return "\n".join(["```{toctree}", *options, "", *entries, "```\n"])


def write_example_page(script, directory):
    """Run `script` in `directory`, and write its page there. Return its title and its figure names."""
    source = script.read_text(encoding="utf-8")
    title = ast.get_docstring(ast.parse(source)).split("\n")[0].partition(": ")[0].rstrip(".")
    output = ""
    if script.stem not in SOURCE_ONLY_EXAMPLES:
        command, environment = [sys.executable, "-X", "utf8", script], os.environ | {"MPLBACKEND": "Agg"}
        output = subprocess.check_output(command, cwd=directory, env=environment, encoding="utf-8")
    figures = sorted(path.name for path in directory.glob("*.png"))
    parts = [f"# {title}", *(f"![{title}]({name})" for name in figures)]
    parts += [f"`examples/{script.name}`:", f"```python\n{source}```"]
    if output:
        parts += ["It prints:", f"```text\n{output}```"]
    (directory / "index.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return title, figures


def write_gallery(directory):
    parts, scripts = ["# Gallery", "Each example is a complete script."], sorted(EXAMPLES.glob("*.py"))
    for script in scripts:
        (directory / script.stem).mkdir(parents=True)
        title, figures = write_example_page(script, directory / script.stem)
        parts.append(f"## [{title}]({script.stem}/index.md)")
        parts += [f"```{{image}} {script.stem}/{name}\n:height: 240px\n```" for name in figures[:1]]
    parts.append(format_toctree([f"{script.stem}/index" for script in scripts], ":hidden:"))
    (directory / "index.md").write_text("\n\n".join(parts), encoding="utf-8")


def write_reference(directory):
    directives = {layer: [] for layer in LAYER_TITLES}
    for name in fitkit.__all__:
        value = getattr(fitkit, name)
        if inspect.isclass(value):
            directive = f".. autoclass:: fitkit.{name}\n   :members:"
            if bases := list(filter(is_public_class, value.__mro__[1:])):
                links = ", ".join(f":class:`~fitkit.{base.__name__}`" for base in bases)
                directive += f"\n\n   It also has the members of {links}."
            elif not issubclass(value, Exception):
                directive += "\n   :inherited-members: tuple, dict, Mapping, Sequence"
        elif inspect.isfunction(value):
            directive = f".. autofunction:: fitkit.{name}"
        else:
            continue
        directives[value.__module__.split(".")[1]].append(directive)
    directory.mkdir(parents=True)
    for layer, title in LAYER_TITLES.items():
        text = "\n\n".join([f"{title}\n{'=' * len(title)}", *directives[layer]])
        (directory / f"{layer}.rst").write_text(text + "\n", encoding="utf-8")
    index = "# API reference\n\nAll names come from `import fitkit as fk`.\n\n"
    (directory / "index.md").write_text(
        index + format_toctree(LAYER_TITLES, ":maxdepth: 2"), encoding="utf-8"
    )


def is_public_class(value):
    return getattr(fitkit, value.__name__, None) is value


def escape_formulae(app, kind, name, value, options, lines):
    """Escape |, * and a trailing _ outside code, where they are parts of formulae and not markup."""
    is_doctest = False
    for index, line in enumerate(lines):
        is_doctest = line.lstrip().startswith(">>>") or (is_doctest and bool(line.strip()))
        if not is_doctest and not line.startswith("*"):  # Napoleon escapes the stars of *args itself.
            lines[index] = MARKUP_PATTERN.sub(lambda match: match[1] or "\\" + match[2], line)


def write_pages(app):
    directory = Path(app.srcdir, "generated")
    shutil.rmtree(directory, ignore_errors=True)
    write_gallery(directory / "gallery")
    write_reference(directory / "api")


def setup(app):
    app.connect("builder-inited", write_pages)
    app.connect("autodoc-process-docstring", escape_formulae, priority=100)  # before Napoleon adds markup
