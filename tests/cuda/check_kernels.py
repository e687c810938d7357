"""check_kernels.py PTXAS FOLDER: holds what ptxas makes of the PTX files in a folder to limits, and prints the figures."""

import heapq
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ARCHITECTURE = "sm_90"
MOST_REGISTERS = 64  # so that four blocks of 256 threads fit an SM
MOST_ADAMW_INSTRUCTIONS = 800
MOST_INSTRUCTIONS = 2000
INSTRUCTION_BYTES = 16
# An H100 issues about 10 instructions in the time that its memory moves a byte. With 8-bit moments, a thread takes 8
# elements, and moves 12.1 bytes for each under Split24Master and 10.1 under NoMaster, which is bound by instructions.
MOST_RUN = {"Split24Master, CompactMoments>, AdamW>": 8 * 122, "NoMaster, CompactMoments>, AdamW>": 8 * 114}
DEFAULT_ADAMW = "UpdateKernel<StateView<bf16, SplitMaster, Fp32Moments>, AdamW>"
USAGE = re.compile(r"Function properties for (\w+)\s+(\d+) bytes stack frame.*?Used (\d+) registers", re.DOTALL)
CODE = re.compile(r"\.text\.(\w+) +PROGBITS +\w+ +\w+ +(\w+)")


@dataclass(frozen=True, order=True)
class Kernel:
    name: str
    registers: int
    stack_bytes: int
    instructions: int  # with the padding, and the slow paths of division and square root
    run: int  # for an update: those on a thread's usual path


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def plain_name(symbol: str) -> str:
    name = re.sub(r"\w+::", "", output_of("c++filt", symbol)).replace(" >", ">")
    return name[name.index("<") + 1 : name.index(">(")]


def shortest_run(listing: str) -> int:
    """How many instructions lie on the shortest path to a kernel's end that calls no slow path."""
    code: list[str] = []
    labels = {}
    for label, instruction in re.findall(r"^(\.L\w+):|^\s+/\*\w+\*/\s+(.*)", listing, re.MULTILINE):
        labels[label] = len(code)
        code += [instruction] if instruction else []
    paths, seen = [(1, 0)], set()
    while not code[(path := heapq.heappop(paths))[1]].startswith("EXIT"):
        length, at = path
        if at in seen or "CALL" in code[at]:
            continue
        seen.add(at)
        if target := re.search(r"BRA `\((\S+)\)", code[at]):
            heapq.heappush(paths, (length + 1, labels[target[1]]))
        if not code[at].startswith(("BRA ", "RET")):
            heapq.heappush(paths, (length + 1, at + 1))
    return path[0]


def kernels_of(ptxas: str, ptx: Path) -> list[Kernel]:
    with tempfile.NamedTemporaryFile() as cubin:
        report = output_of(ptxas, "--verbose", f"--gpu-name={ARCHITECTURE}", "--output-file", cubin.name, ptx)
        sizes = dict(CODE.findall(output_of("readelf", "--sections", "--wide", cubin.name)))
        parts = re.split(r"^\.text\.(\w+):", output_of("nvdisasm", "--print-code", cubin.name), flags=re.MULTILINE)
    listings = dict(zip(parts[1::2], parts[2::2], strict=True))
    return [
        Kernel(
            plain_name(symbol),
            int(registers),
            int(stack),
            int(sizes[symbol], 16) // INSTRUCTION_BYTES,
            shortest_run(listings[symbol]) if "UpdateKernel" in symbol and "run_tiles" in symbol else 0,
        )
        for symbol, stack, registers in USAGE.findall(report)
        if "_tiles" in symbol
    ]


def main(ptxas: str, folder: Path) -> None:
    files = [file for file in folder.glob("*.ptx") if f".target {ARCHITECTURE}" in file.read_text()]
    with ThreadPoolExecutor() as pool:
        kernels = sorted({kernel for some in pool.map(lambda file: kernels_of(ptxas, file), files) for kernel in some})
    print("registers instructions  run kernel")
    for kernel in kernels:
        print(f"{kernel.registers:9} {kernel.instructions:12} {kernel.run or '':4} {kernel.name}")

    faults = [f"{k.name} takes over {MOST_REGISTERS} registers" for k in kernels if k.registers > MOST_REGISTERS]
    faults += [f"{k.name} spills, or has an array on its stack" for k in kernels if k.stack_bytes > 0]
    faults += [f"{k.name} has too many instructions" for k in kernels if k.instructions > MOST_INSTRUCTIONS]
    adamw = [kernel.instructions for kernel in kernels if kernel.name == DEFAULT_ADAMW]
    if not adamw or max(adamw) > MOST_ADAMW_INSTRUCTIONS:
        faults.append(f"{DEFAULT_ADAMW} is missing, or has over {MOST_ADAMW_INSTRUCTIONS} instructions")
    for name, most in MOST_RUN.items():
        if not 0 < max((kernel.run for kernel in kernels if kernel.name.endswith(name)), default=0) <= most:
            faults.append(f"the kernel for {name} is missing, or runs over {most} instructions")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
