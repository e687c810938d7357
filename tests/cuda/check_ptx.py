"""check_ptx.py FOLDER: checks the kernels in the PTX files that nvcc kept there.

A kernel that calls a host function compiles to an empty one, and one that loads through memcpy to single bytes.
Both would link, and pass on the stand-in.
"""

import re
import sys
from collections import Counter
from pathlib import Path

MEASURED = ("SumKernel", "AddKernel")
KINDS = ("UpdateKernel", "CastKernel", *MEASURED)
ACCESS = re.compile(r"\b(ld|st)((?:\.[a-z]+)*?)(?:\.v(\d))?\.[a-z]+(\d+)\s")
F16_SUBNORMAL = re.compile(r"mul\.f32\s[^;]*0f33800000;")  # a whole number times 2^-24, which is exact
PACK = 128
STATISTICS = 192  # the bits of a GradientStats


def faults(kind: str, body: str) -> list[str]:
    packed: Counter[str] = Counter()
    loose: Counter[str] = Counter()
    found = []
    for verb, space, lanes, bits in ACCESS.findall(body):
        width = int(lanes or 1) * int(bits)
        if "global" in space:
            (packed if width == PACK else loose)[verb] += width
        elif "param" not in space and "shared" not in space:
            found.append(f"uses {space or 'generic'} memory")

    # Narrow loads are for a row's entry in the table, and for the ragged end of a user's gradient.
    if loose["ld"] >= packed["ld"]:
        found.append(f"loads {packed['ld']} bits in packs and {loose['ld']} otherwise")
    if packed["st"] == 0 or loose["st"] > (STATISTICS if kind in MEASURED else 0):
        found.append(f"stores {packed['st']} bits in packs and {loose['st']} otherwise")
    if re.search(r"\b(fma|mad)\.[a-z.]*f32", body):
        found.append("fuses a multiplication with an addition")
    if re.search(r"\b(add|sub|mul|div|sqrt)(?!\.rn\.ftz)[a-z.]*\.f32", F16_SUBNORMAL.sub("", body)):
        found.append("has arithmetic that is not .rn.ftz")
    return sorted(set(found))


def main() -> None:
    seen: Counter[tuple[str, str]] = Counter()
    report = []
    for file in Path(sys.argv[1]).glob("*.ptx"):
        text = file.read_text()
        target = re.findall(r"^\.target (\w+)", text, re.MULTILINE)[0]
        for name, body in re.findall(r"\.entry (\w+)\((.*?)^}", text, re.MULTILINE | re.DOTALL):
            for kind in (kind for kind in KINDS if kind in name):
                seen[target, kind] += 1
                report += [f"{target}: {name} {fault}" for fault in faults(kind, body)]
    report += [f"{t}: there is no {kind}" for t in ("sm_80", "sm_90") for kind in KINDS if seen[t, kind] == 0]
    print(f"{seen.total()} kernels checked")
    sys.exit("\n".join(report) or None)


if __name__ == "__main__":
    main()
