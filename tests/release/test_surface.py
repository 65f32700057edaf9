"""The public surface only grows: a program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.release.surface import REQUIRED, surface

RELEASED = json.loads((Path(__file__).parents[1] / "data/release-0.1.0/surface.json").read_text("utf-8"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module")
def present():
    return surface()


def broken_defaults(old, new):
    """Of two tables of defaults by name: what is gone, has another default, or is newly required."""
    changed = [name for name in old if name not in new or old[name] not in (REQUIRED, new[name])]
    return changed + [name for name in new if name not in old and new[name] == REQUIRED]


def broken_parameters(old, new):
    def positions(parameters):
        return [name for name, kind, _ in parameters if kind in POSITIONAL]

    def defaults(parameters):
        return {name: "any" if kind.startswith("VAR") else default for name, kind, default in parameters}

    moved = [name for i, name in enumerate(positions(old)) if positions(new)[i : i + 1] != [name]]
    return moved + broken_defaults(defaults(old), defaults(new))


def test_python_names_and_signatures(present):
    assert RELEASED["python"].keys() - present["python"].keys() == set()
    called = {name: old for name, old in RELEASED["python"].items() if old is not None}
    broken = {name: broken_parameters(old, present["python"][name]) for name, old in called.items()}
    assert {name: parameters for name, parameters in broken.items() if parameters} == {}


@pytest.mark.parametrize("part", ["commands", "bodies"])
def test_flags_and_fields(present, part):
    broken = {name: broken_defaults(old, present[part][name]) for name, old in RELEASED[part].items()}
    assert {name: fields for name, fields in broken.items() if fields} == {}


def test_routes(present):
    assert set(RELEASED["routes"]) - set(present["routes"]) == set()


A, B = ["a", "POSITIONAL_OR_KEYWORD", REQUIRED], ["b", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ([A, B, ["c", "KEYWORD_ONLY", "None"]], set()),
        ([A], {"b"}),
        ([B, A], {"a", "b"}),
        ([A, ["b", "KEYWORD_ONLY", "1"]], {"b"}),
        ([A, ["b", "POSITIONAL_OR_KEYWORD", "2"]], {"b"}),
        ([A, B, ["c", "KEYWORD_ONLY", REQUIRED]], {"c"}),
    ],
)
def test_only_additions_pass(new, broken):
    assert set(broken_parameters([A, B], new)) == broken
