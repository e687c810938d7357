"""compile_snippets.py CONTEXT PAGE... -- COMPILER FLAG...: compiles the C++ in those pages of the manual.

CONTEXT is a header that declares what the snippets take for granted. A diff counts as the code after its change.
"""

import json
import re
import subprocess
import sys
from pathlib import Path


def snippets(page: Path) -> list[tuple[int, str]]:
    """Each with the number of its first line."""
    text = page.read_text()
    found = []
    for match in re.finditer(r"^```(cpp|diff)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        code = match[2] if match[1] == "cpp" else re.sub(r"^(-.*|\+)", "", match[2], flags=re.MULTILINE)
        found.append((text.count("\n", 0, match.start(2)) + 1, code))
    return found


def program(context: Path, pages: list[Path]) -> str:
    includes, bodies = [f'#include "{context}"'], []
    for page in pages:
        for line, code in snippets(page):
            includes += re.findall(r"^#include.*", code, re.MULTILINE)
            code = f"\n#line {line} {json.dumps(str(page))}\n" + re.sub(r"^#include.*", "", code, flags=re.MULTILINE)
            has_members = re.search(r"^void ", code, re.MULTILINE)
            members = code if has_members else f"void run() {{{code}}}"
            is_file = "BENCHMARK(" in code
            bodies.append(code if is_file else f"struct Snippet{len(bodies)} : Context {{{members}}};")
    if not bodies:
        sys.exit("error: these pages have no C++")
    return "\n".join(includes + bodies)


if __name__ == "__main__":
    split = sys.argv.index("--")
    source = program(Path(sys.argv[1]), [Path(page) for page in sys.argv[2:split]])
    command = [*sys.argv[split + 1 :], "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    sys.exit(subprocess.run(command, input=source, text=True).returncode)
