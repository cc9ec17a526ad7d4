"""Finds Hopper machine code that overwrites registers which the tensor cores have yet to read.

Triton can compile a pipelined loop to such code (triton-lang/triton#9433). The result is then wrong
only when the timing is unlucky, so a test of results can pass for a long time.
"""

import re
import subprocess
import tempfile

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]+)\*/\s+(@\S+ )?([\w.]+)\s*([^;]*);")
_REGISTER = re.compile(r"R(\d+)")


def _instructions(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "-sass", file.name
        text = subprocess.run(command, capture_output=True, check=True).stdout
    return {
        int(address, 16): (bool(guard), name, [word.strip() for word in operands.split(",")])
        for address, guard, name, operands in _INSTRUCTION.findall(text.decode())
    }


def _registers(operand, count):
    found = _REGISTER.fullmatch(operand.removesuffix(".reuse"))
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def _written(name, operands):
    parts = set(name.split("."))
    if "LDSM" in parts:
        count = 4 if "4" in parts else 2 if "2" in parts else 1
    else:
        count = 4 if "128" in parts else 2 if parts & {"64", "WIDE"} or name == "CS2R" else 1
    # A shuffle's first result is a predicate.
    return _registers(operands["SHFL" in parts], count)


def overwritten_operands(cubin):
    """The addresses of such writes, on any path through the code."""
    code, found, seen = _instructions(cubin), set(), set()
    # Each has the registers of the groups in flight, oldest first. The last is still being issued.
    paths = [(0, (frozenset(),))] * any("GMMA" in name for _, name, _ in code.values())
    while paths:
        address, groups = path = paths.pop()
        if path in seen or address not in code:
            continue
        seen.add(path)
        guarded, name, operands = code[address]
        if "GMMA" in name:
            groups = *groups[:-1], groups[-1] | _registers(operands[1], 4)
            groups = (*groups[-64:], frozenset()) if operands[-1] == "gsb0" else groups
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[-1], 16) :]
        elif any(_written(name, operands) & group for group in groups):
            found.add(address)
        if name.startswith("BRA"):
            paths.append((int(operands[-1], 16), groups))
        if guarded or len(operands) > 1 or not name.startswith(("BRA", "EXIT")):
            paths.append((address + 16, groups))
    return sorted(found)
