"""HistFactory's XML, with the conventions of ROOT's hist2workspace."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from fitkit import pdfs
from fitkit.errors import InputError, build_unknown_name_error
from fitkit.formats.declarations import (
    BinnedChannel,
    Declarations,
    combine_relative_errors,
    validate_unique_names,
)
from fitkit.formats.formulae import CONSTANTS, parse_formula
from fitkit.formats.sources import (
    RootFiles,
    RootHistogram,
    parse_number,
    prefix_errors,
    read_content,
    select_by_name,
)
from fitkit.formats.workspace import Workspace
from fitkit.graph import Expression, Parameter, convert_to_expression

_LOCATION = "InputFile HistoPath HistoName"
#: The required attributes, optional attributes and children of each element. No element contains itself.
_ELEMENTS = frozendict(
    Combination=("", "OutputFilePrefix Mode", "Function Input Measurement"),
    Function=("Name Expression Dependents", "", ""),
    Input=("", "", ""),
    Measurement=("Name Lumi LumiRelErr", "BinLow BinHigh Mode ExportOnly",
                 "POI ParamSetting ConstraintTerm Asimov"),
    POI=("", "", ""),
    ParamSetting=("", "Val Const", ""),
    ConstraintTerm=("Type", "RelativeUncertainty", ""),
    Asimov=("", "Name FixParams", ""),
    Channel=("Name", _LOCATION, "Data StatErrorConfig Sample"),
    Data=("", f"Name {_LOCATION}", ""),
    StatErrorConfig=("", "RelErrorThreshold ConstraintType", ""),
    Sample=("Name", f"NormalizeByTheory {_LOCATION}",
            "StatError HistoSys OverallSys ShapeSys NormFactor ShapeFactor"),
    StatError=("Activate", _LOCATION, ""),
    HistoSys=("Name HistoNameHigh HistoNameLow",
              "InputFile HistoFileHigh HistoPathHigh HistoFileLow HistoPathLow", ""),
    OverallSys=("Name High Low", "", ""),
    ShapeSys=("Name HistoName", "InputFile HistoPath ConstraintType", ""),
    NormFactor=("Name Val Low High", "Const", ""),
    ShapeFactor=("Name", "Const", ""),
)  # fmt: skip
#: A document type that only names a DTD file, which is never read.
_EXTERNAL_DOCTYPE = re.compile(rb"""<!DOCTYPE\s+\w+\s+SYSTEM\s+(?:"[^"<]*"|'[^'<]*')\s*>""")
_DEPENDENT = re.compile(r"\s*(\w+)\s*(?:\[([^\][]*)\])?\s*(?:,|$)")


def parse_xml(content: bytes, root_tag: str) -> Element:
    """Parse `content`, and reject entities and all elements and attributes that `_ELEMENTS` lacks."""
    parser, builder, allowed_tags = expat.ParserCreate(), TreeBuilder(), [[root_tag]]

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        label = f"Line {parser.CurrentLineNumber}: <{tag:.60}>"
        if tag not in allowed_tags[-1]:
            raise InputError(f"{label} is unsupported here. Use one of {allowed_tags[-1]}.")
        required, optional, children = map(str.split, _ELEMENTS[tag])
        if unknown := attributes.keys() - {*required, *optional}:
            raise InputError(
                f"{label} has the unsupported attribute {min(unknown):.60}. Use {required + optional}."
            )
        if missing := [name for name in required if not attributes.get(name)]:
            raise InputError(f"{label} needs the attribute {missing[0]}.")
        allowed_tags.append(children)
        builder.start(tag, attributes)

    def end_element(tag: str) -> None:
        allowed_tags.pop()
        builder.end(tag)

    def reject_doctype(*_: Any) -> None:
        raise InputError("A DOCTYPE with entities or other declarations is unsupported. Expand them.")

    parser.StartElementHandler, parser.EndElementHandler = start_element, end_element
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = builder.data, reject_doctype
    try:
        parser.Parse(
            _EXTERNAL_DOCTYPE.sub(lambda match: b"\n" * match[0].count(b"\n"), content).lstrip(), True
        )
    except InputError:
        raise
    except (expat.ExpatError, LookupError, ValueError) as error:  # the last two for an unknown encoding
        raise InputError(f"The XML is invalid ({error!s:.200}). Correct it.") from None
    return builder.close()


def read_histfactory_xml(content: bytes, path: Path, measurement: str | None = None) -> Workspace:
    combination = parse_xml(content, "Combination")
    measurements = combination.findall("Measurement")
    validate_unique_names([m.attrib["Name"] for m in measurements], "measurement")
    selected = select_by_name({m.attrib["Name"]: m for m in measurements}, measurement, "measurement")
    inputs = [(element.text or "").strip() for element in combination.findall("Input")]
    if not inputs:
        raise InputError("<Combination> needs an <Input> for each channel.")
    validate_unique_names(inputs, "<Input>")
    # Paths are relative to the working directory of hist2workspace, which is usually a parent of the file.
    candidates = [*path.absolute().parents, Path.cwd()]
    directory = next((d for d in candidates if (d / inputs[0]).is_file()), candidates[0])
    if Path(inputs[0]).is_absolute():
        directory = candidates[1 if candidates[0].name == "config" else 0]
    channels = []
    with RootFiles(directory) as files:
        reader = _Reader(selected, files)
        for function in combination.findall("Function"):
            reader.define_function(function)
        for name in inputs:
            with prefix_errors(name):
                element = parse_xml(read_content(directory / name), "Channel")
                channels.append((element.attrib["Name"], reader.build_channel(element)))
    validate_unique_names([name for name, _ in channels], "channel")
    return reader.build_workspace(dict(channels), _list_words(*selected.findall("POI")))


def _list_words(*elements: Element) -> list[str]:
    return [word for element in elements for word in (element.text or "").split()]


def _get_number(element: Element, attribute: str, default: str = "") -> float:
    return parse_number(element.get(attribute, default), f"{attribute} of <{element.tag}>")


def _get_choice[T](element: Element, attribute: str, choices: dict[str, T], default: str) -> T:
    text = element.get(attribute) or default
    if text.lower() not in choices:
        raise InputError(
            f"{attribute}={text!r:.60} of <{element.tag}> is unsupported. Use one of {list(choices)}."
        )
    return choices[text.lower()]


def _get_flag(element: Element, attribute: str, default: bool) -> bool:
    return _get_choice(element, attribute, {"true": True, "false": False}, str(default))


def _get_constraint_type(element: Element, default: str) -> str:
    choices = {"gaussian": "gaussian", "gauss": "gaussian", "poisson": "poisson", "pois": "poisson"}
    return _get_choice(element, "ConstraintType", choices, default)


class _Reader(Declarations):
    def __init__(self, measurement: Element, files: RootFiles) -> None:
        settings: dict[str, dict[str, Any]] = defaultdict(dict)
        for element in measurement.findall("ParamSetting"):
            for name in _list_words(element):
                settings[name] |= {"value": _get_number(element, "Val")} if "Val" in element.attrib else {}
                settings[name] |= {"fixed": True} if _get_flag(element, "Const", False) else {}
        super().__init__(settings)
        self._files, self._functions = files, dict[str, Expression]()
        self._lumi, self._lumi_error = (_get_number(measurement, key) for key in ("Lumi", "LumiRelErr"))
        #: The relative uncertainty of each systematic with a log-normal constraint.
        self._log_normal_errors: dict[str, float] = {}
        for element in measurement.findall("ConstraintTerm"):
            if _get_choice(element, "Type", {"gaussian": False, "lognormal": True}, ""):
                if (error := _get_number(element, "RelativeUncertainty")) <= 0:
                    raise InputError(
                        f"RelativeUncertainty of <ConstraintTerm> must be positive, not {error}."
                    )
                self._log_normal_errors |= dict.fromkeys(_list_words(element), error)

    def define_function(self, element: Element) -> None:
        """Define a formula that a NormFactor can name. Dependents are as in "a[1, 0, 5], b[2]"."""
        text, dependents = element.attrib["Dependents"], dict[str, Expression]()
        position = 0
        while position < len(text):
            if not (match := _DEPENDENT.match(text, position)):
                raise InputError(f"Dependents={text!r:.200} must have the form 'a[value, low, high], ...'.")
            dependents[match[1]], position = self._declare_dependent(match[1], match[2]), match.end()
        names = {key: convert_to_expression(value) for key, value in CONSTANTS.items()} | dependents
        names |= {f"@{index}": value for index, value in enumerate(dependents.values())}

        def resolve_name(name: str) -> Expression:
            if name not in names:
                raise build_unknown_name_error(
                    "dependent", name, f"Function {element.get('Name')!r}", dependents
                )
            return names[name]

        self._functions[element.attrib["Name"]] = parse_formula(element.attrib["Expression"], resolve_name)

    def _declare_dependent(self, name: str, arguments: str | None) -> Expression:
        if arguments is None:
            return select_by_name(self._functions | self.parameters, name, "dependent with a value")
        match [parse_number(word, f"An argument of the dependent {name!r}") for word in arguments.split(",")]:
            case [value]:
                return self.declare_parameter(name, value, fixed=True)
            case [low, high]:
                return self.declare_parameter(name, low / 2 + high / 2, (low, high))
            case [value, low, high]:
                return self.declare_parameter(name, value, (low, high))
        raise InputError(f"The dependent {name!r} takes [value], [low, high] or [value, low, high].")

    def _read_histogram(self, location: dict[str, str], like: RootHistogram | None = None) -> RootHistogram:
        if missing := [key for key in ("InputFile", "HistoName") if not location.get(key)]:
            raise InputError(f"A histogram needs the attribute {missing[0]}.")
        name = f"{location.get('HistoPath', '').strip('/')}/{location['HistoName']}".lstrip("/")
        return self._files.read_histogram(location["InputFile"], name, like)

    def build_channel(self, channel: Element) -> BinnedChannel:
        observations = [element for element in channel.findall("Data") if not element.get("Name")]
        configurations = channel.findall("StatErrorConfig") or [Element("StatErrorConfig")]
        samples = channel.findall("Sample")
        if len(observations) != 1 or len(configurations) != 1 or not samples:
            raise InputError(
                "<Channel> needs one unnamed <Data>, a <Sample>, and at most one <StatErrorConfig>."
            )
        validate_unique_names([sample.attrib["Name"] for sample in samples], "sample")
        data = self._read_histogram(channel.attrib | observations[0].attrib)
        locations = [channel.attrib | sample.attrib for sample in samples]
        nominals = [self._read_histogram(location, data) for location in locations]
        errors = dict[int, Any]()
        for index, (sample, location, nominal) in enumerate(zip(samples, locations, nominals, strict=True)):
            for element in sample.findall("StatError"):
                if _get_flag(element, "Activate", False):
                    errors[index] = nominal.errors
                    if element.get("HistoName"):
                        relative_errors = self._read_histogram(location | element.attrib, data).counts
                        errors[index] = abs(relative_errors * nominal.counts)
        constraint = _get_constraint_type(configurations[0], "poisson")
        if errors:
            gammas = self.declare_gammas(
                _list_gamma_names(f"stat_{channel.attrib['Name']}", data),
                combine_relative_errors([nominals[index].counts for index in errors], list(errors.values())),
                constraint,
                _get_number(configurations[0], "RelErrorThreshold", "0.05"),
            )
        built = []
        for index, (sample, location, nominal) in enumerate(zip(samples, locations, nominals, strict=True)):
            with prefix_errors(f"Sample {sample.attrib['Name']!r}"):
                modifiers = [self._build_lumi(sample)]
                modifiers += [
                    self._build_modifier(e, location, nominal) for e in sample if e.tag != "StatError"
                ]
                modifiers += [pdfs.StatError(gammas, errors[index], constraint)] if index in errors else []
                floor = None if sample.find("HistoSys") is None else 0.0  # ROOT clips a varied template
                built.append(pdfs.Sample(sample.attrib["Name"], nominal.counts, modifiers, floor=floor))
        return BinnedChannel(built, data.counts, data.edges)

    def _build_lumi(self, sample: Element) -> Any:
        if not _get_flag(sample, "NormalizeByTheory", True):
            return pdfs.NormFactor(self._lumi)
        lumi = self.declare_parameter("Lumi", self._lumi, (0.0, 10 * self._lumi), fixed=self._lumi_error == 0)
        if self._lumi_error:
            self.add_gaussian_constraint(lumi, self._lumi, self._lumi * self._lumi_error)
        return pdfs.Lumi(lumi)

    def _build_modifier(self, element: Element, location: dict[str, str], nominal: RootHistogram) -> Any:
        name = element.attrib["Name"]
        if element.tag == "NormFactor":
            if _get_flag(element, "Const", False):  # old versions of ROOT ignore it, and new ones reject it
                raise InputError(
                    f"Const of <NormFactor> {name!r} is unsupported. Remove it, or use <ParamSetting>."
                )
            value, low, high = (_get_number(element, key) for key in ("Val", "Low", "High"))
            is_function = name in self._functions
            return pdfs.NormFactor(
                self._functions[name] if is_function else self.declare_parameter(name, value, (low, high))
            )
        if element.tag == "OverallSys":
            alpha: Expression = self.declare_pull(f"alpha_{name}", 5)
            if error := self._log_normal_errors.get(name):
                alpha = np.expm1(np.log1p(error) * alpha) / error
            return pdfs.NormSys(alpha, _get_number(element, "Low"), _get_number(element, "High"))
        if element.tag == "HistoSys":
            down, up = (self._read_variation(element, side, location, nominal) for side in ("Low", "High"))
            return pdfs.HistoSys(self.declare_pull(f"alpha_{name}", 5), down, up)
        names = _list_gamma_names(name, nominal)
        if element.tag == "ShapeFactor":
            is_fixed = _get_flag(element, "Const", False)
            return pdfs.ShapeFactor([self.declare_parameter(n, 1.0, (0.0, 1000.0), is_fixed) for n in names])
        relative_errors = self._read_histogram(location | element.attrib, nominal).counts
        constraint = _get_constraint_type(element, "gaussian")
        gammas: list[Parameter] = self.declare_gammas(names, relative_errors, constraint)
        return pdfs.ShapeSys(gammas, abs(relative_errors * nominal.counts), constraint)

    def _read_variation(
        self, element: Element, side: str, location: dict[str, str], nominal: RootHistogram
    ) -> Any:
        keys = {
            "InputFile": f"HistoFile{side}",
            "HistoPath": f"HistoPath{side}",
            "HistoName": f"HistoName{side}",
        }
        overrides = {
            key: element.attrib[own_key] for key, own_key in keys.items() if own_key in element.attrib
        }
        return self._read_histogram(location | element.attrib | overrides, nominal).counts


def _list_gamma_names(name: str, histogram: RootHistogram) -> list[str]:
    return [f"gamma_{name}_bin_{'_'.join(map(str, index))}" for index in np.ndindex(histogram.shape)]
