"""Reads EVM code, to see what a contract can depend on."""

from collections.abc import Iterator

JUMPDEST, PUSH1, PUSH32, INVALID = 0x5B, 0x60, 0x7F, 0xFE

# The instructions whose result is not fixed by a call's input and the contract's own code.
_OUTSIDE = {
    "storage": (0x54, 0x55, 0x5C, 0x5D),
    "other accounts": (0x31, 0x3B, 0x3C, 0x3F, 0x47, 0xF0, 0xF1, 0xF2, 0xF4, 0xF5, 0xFA, 0xFF),
    "the block or the transaction": (0x32, 0x3A, *range(0x40, 0x47), *range(0x48, 0x4B)),
}


def instructions(code: bytes) -> Iterator[tuple[int, int]]:
    """Each instruction's offset and opcode, up to the INVALID after which solc puts only data.
    An INVALID before a JUMPDEST is the source's own `invalid()`, and the code goes on."""
    offset = 0
    while offset < len(code):
        if (opcode := code[offset]) == INVALID and JUMPDEST not in code[offset + 1 : offset + 2]:
            return
        yield offset, opcode
        offset += 1 + (opcode - PUSH1 + 1 if PUSH1 <= opcode <= PUSH32 else 0)


def outside_reads(code: bytes) -> list[str]:
    """What the code looks at beyond its input. A rule of a sealed federation must have none."""
    used = {opcode for _, opcode in instructions(code)}
    return [what for what, opcodes in _OUTSIDE.items() if used.intersection(opcodes)]
