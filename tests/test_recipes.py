"""The recipes give the right science. tests/test_docs.py only runs them."""

import pytest
from test_docs import ROOT, examples

PAGE = ROOT / "docs/recipes.md"


def test_the_elastic_constants_of_silicon_are_those_with_relaxed_atoms():
    """With the atoms held, C44 is 72.9 GPa."""
    imports, *recipes = (code for _, code in examples(PAGE))
    variables = {}
    exec(imports + next(code for code in recipes if "C44" in code), variables)
    assert variables["elastic"][3, 3] == pytest.approx(49.5, abs=0.1)
