"""The modules of each crate import one way."""

import collections
import graphlib
import re

import pytest
from support import ROOT

CRATES = [ROOT, ROOT / "python", *sorted((ROOT / "crates").iterdir())]


@pytest.mark.parametrize("crate", CRATES, ids=lambda crate: crate.name)
def test_no_modules_import_in_a_circle(crate):
    imports = collections.defaultdict(set)
    for file in (crate / "src").rglob("*.rs"):
        module = file.relative_to(crate / "src").parts[0].removesuffix(".rs")
        imports[module] |= set(re.findall(r"^use crate::(\w+)", file.read_text(), re.MULTILINE)) - {module}
    assert any(imports.values())
    graphlib.TopologicalSorter(imports).prepare()
