"""The docs show only what exists."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Docs(unittest.TestCase):
    def test_the_readme_shows_the_quickstart_that_is_tested(self) -> None:
        self.assertIn((ROOT / "examples/quickstart.cpp").read_text(), (ROOT / "README.md").read_text())

    def test_every_link_leads_to_a_file(self) -> None:
        for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
            prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
            for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
                with self.subTest(page=page.name, target=target):
                    self.assertTrue((page.parent / target).exists())


if __name__ == "__main__":
    unittest.main()
