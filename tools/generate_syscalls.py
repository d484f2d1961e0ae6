"""Write src/chimera/linux/syscalls_ARCH.py from the kernel's exported headers.

    python tools/generate_syscalls.py X86_64_UNISTD_64_H AARCH64_UNISTD_64_H VERSION

Each header is the asm/unistd_64.h that `make headers_install` writes for its architecture.
"""

import re
import sys
from pathlib import Path

TARGET = Path(__file__).parent.parent / "src/chimera/linux"
RUNTIME_HEADER = Path(__file__).parent.parent / "native/runtime/numbers.h"


def parse(header: str) -> dict[str, int]:
    pairs = re.findall(r"^#define __NR_(\w+)\s+(\d+)$", header, re.MULTILINE)
    return {name: int(number) for name, number in pairs}


def main(x86_64: str, aarch64: str, version: str) -> None:
    for machine, header in (("x86_64", x86_64), ("aarch64", aarch64)):
        numbers = sorted(parse(Path(header).read_text()).items(), key=lambda pair: pair[1])
        rows = "".join(f'    "{name}": {number},\n' for name, number in numbers)
        (TARGET / f"syscalls_{machine}.py").write_text(
            f'"""System calls of Linux {version} on {machine}.\n\n'
            'Written by tools/generate_syscalls.py.\n"""\n\n'
            f"NUMBERS = {{\n{rows}}}\n"
        )
        if machine == "x86_64":
            RUNTIME_HEADER.write_text(
                f"/* System calls of Linux {version} on {machine}. "
                "Written by tools/generate_syscalls.py. */\n#pragma once\n\n"
                + "".join(f"#define NR_{name} {number}\n" for name, number in numbers)
            )


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
