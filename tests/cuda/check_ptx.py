"""check_ptx.py FOLDER: checks the kernels in the PTX files that nvcc kept there.

A kernel that calls a host function compiles to an empty one, and one that loads through memcpy to single bytes.
Both would link, and pass on the stand-in.
"""

import re
import sys
from collections import Counter
from pathlib import Path

KINDS = ("UpdateKernel", "CastKernel", "SumKernel", "AddKernel")
ACCESS = re.compile(r"\b(ld|st)((?:\.[a-z]+)*?)(?:\.v(\d))?\.[a-z]+(\d+)\s")
F16_SUBNORMAL = re.compile(r"mul\.f32\s[^;]*0f33800000;")  # a whole number times 2^-24, which is exact
TIMES_ZERO = re.compile(r"fma\.rn\.f32\s[^;,]*,[^;,]*, (%f\d+),[^;]*;")  # if by zero, it only looks for infinities


def faults(kind: str, name: str, body: str) -> list[str]:
    widths: dict[str, list[int]] = {"ld": [], "st": []}
    found = []
    for verb, space, lanes, bits in ACCESS.findall(body):
        if "global" in space:
            widths[verb].append(int(lanes or 1) * int(bits))
        elif "local" in space or (verb == "st" and not space):  # a generic load reads the launch's table
            found.append(f"has a {verb} in {space or 'generic'} memory")

    # A thread takes at least four values of each array in an update, and eight elsewhere.
    widest = 64 if kind == "UpdateKernel" else 128
    for verb, seen in widths.items():
        if max(seen, default=0) < widest:
            found.append(f"has no {verb} of {widest} bits")
        ragged_end = kind == "AddKernel" and verb == "ld"  # of a user's gradient
        scales = 2 if "CompactMoments" in name else 0  # one byte for each moment's block
        scales += kind == "SumKernel" and verb == "ld"  # that of a quantised term's block
        if sum(bits < 32 for bits in seen) > scales and not ragged_end:
            found.append(f"has a {verb} of {min(seen)} bits")
    zeros = set(re.findall(r"mov\.f32\s+(%f\d+), 0f00000000;", body))
    if re.search(r"\b(fma|mad)\.[a-z.]*f32", TIMES_ZERO.sub(lambda fma: "" if fma[1] in zeros else fma[0], body)):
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
                report += [f"{target}: {name} {fault}" for fault in faults(kind, name, body)]
    report += [f"{t}: there is no {kind}" for t in ("sm_80", "sm_90") for kind in KINDS if seen[t, kind] == 0]
    print(f"{seen.total()} kernels checked")
    sys.exit("\n".join(report) or None)


if __name__ == "__main__":
    main()
