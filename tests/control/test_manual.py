import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/control.md").read_text("utf-8"), re.S)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_prints_what_its_comments_say(example, capsys):
    exec(example, {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", example, re.M)
    assert capsys.readouterr().out.splitlines() == promised
