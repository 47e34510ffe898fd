"""The examples in the README and the manual, as scripts."""

import re

from jobs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDE = ROOT / "docs/add-it-to-your-model.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def script_of(page):
    return "\n".join(blocks(page, "python"))


def before_and_after(diff):
    """A script that runs both sides of one of the guide's examples, and compares their `y`."""
    before, after = ("\n".join(line[1:] for line in diff.splitlines() if line[:1] != sign) for sign in "+-")
    return f"""{script_of(GUIDE)}
{before}
before = y
from te_cgemm._src.core.decisions import recording_decisions
with recording_decisions() as decisions:
    exec({after!r})
assert len(decisions) >= 2 and abs(y - before).max() <= 1e-5 * abs(before).max()
"""
