"""check_kernels.py PTXAS FOLDER: holds what ptxas makes of the PTX files in a folder to limits, and prints the figures."""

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
DEFAULT_ADAMW = "UpdateKernel<StateView<bf16, SplitMaster, Fp32Moments>, AdamW>"
USAGE = re.compile(r"Function properties for (\w+)\s+(\d+) bytes stack frame.*?Used (\d+) registers", re.DOTALL)
CODE = re.compile(r"\.text\.(\w+) +PROGBITS +\w+ +\w+ +(\w+)")


@dataclass(frozen=True, order=True)
class Kernel:
    name: str
    registers: int
    stack_bytes: int
    instructions: int  # with the padding, and the slow paths of division and square root


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def plain_name(symbol: str) -> str:
    name = re.sub(r"\w+::", "", output_of("c++filt", symbol)).replace(" >", ">")
    return name[name.index("<") + 1 : name.index(">(")]


def kernels_of(ptxas: str, ptx: Path) -> list[Kernel]:
    with tempfile.NamedTemporaryFile() as cubin:
        report = output_of(ptxas, "--verbose", f"--gpu-name={ARCHITECTURE}", "--output-file", cubin.name, ptx)
        sizes = dict(CODE.findall(output_of("readelf", "--sections", "--wide", cubin.name)))
    return [
        Kernel(plain_name(symbol), int(registers), int(stack), int(sizes[symbol], 16) // INSTRUCTION_BYTES)
        for symbol, stack, registers in USAGE.findall(report)
        if "_tiles" in symbol
    ]


def main(ptxas: str, folder: Path) -> None:
    files = [file for file in folder.glob("*.ptx") if f".target {ARCHITECTURE}" in file.read_text()]
    with ThreadPoolExecutor() as pool:
        kernels = sorted({kernel for some in pool.map(lambda file: kernels_of(ptxas, file), files) for kernel in some})
    print("registers instructions kernel")
    for kernel in kernels:
        print(f"{kernel.registers:9} {kernel.instructions:12} {kernel.name}")

    faults = [f"{k.name} takes over {MOST_REGISTERS} registers" for k in kernels if k.registers > MOST_REGISTERS]
    faults += [f"{k.name} spills, or has an array on its stack" for k in kernels if k.stack_bytes > 0]
    faults += [f"{k.name} has too many instructions" for k in kernels if k.instructions > MOST_INSTRUCTIONS]
    adamw = [kernel.instructions for kernel in kernels if kernel.name == DEFAULT_ADAMW]
    if not adamw or max(adamw) > MOST_ADAMW_INSTRUCTIONS:
        faults.append(f"{DEFAULT_ADAMW} is missing, or has over {MOST_ADAMW_INSTRUCTIONS} instructions")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
