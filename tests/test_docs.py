import re

import pytest

from helpers import ROOT

EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in sorted(ROOT.glob("docs/*.md"))
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_run(code):
    names = {}
    exec(code, names)
    assert names.keys() > {"__builtins__"}
