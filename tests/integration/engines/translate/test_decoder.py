"""The instruction decoder agrees with iced-x86."""

import ctypes
import itertools
import random
import re
import struct
import subprocess
import sys
from pathlib import Path

import iced_x86
import pytest
from iced_x86 import Code, CpuidFeature, FlowControl, Mnemonic, OpKind, Register

from support.scratch import need

SOURCES = Path(__file__).parents[4] / "native/runtime/translate"
HEADER = (SOURCES / "decode.h").read_text()
FLOWS = re.findall(r"^    FLOW_(\w+)", HEADER, re.MULTILINE)
REACH = int(re.search(r"DECODE_REACH = (\d+)", HEADER)[1])
PREFIXES = bytes.fromhex("66 67 f2 f3 f0 26 2e 36 3e 64 65")
REXES = bytes(range(0x40, 0x50))


def _named(kind, names):
    return {getattr(kind, name) for name in names.split()}


NO_CURRENT_CPU = _named(
    CpuidFeature,
    """D3NOW D3NOWEXT XOP TBM LWP
    PADLOCK_ACE PADLOCK_GMI PADLOCK_PHE PADLOCK_PMM PADLOCK_RNG PADLOCK_UNDOC""",
)
OTHER_WORLDS = _named(
    CpuidFeature,
    """SGX1 OSS SMX SMM VMX SVM SKINIT_OR_SVM SEV_ES SEV_SNP TDX
    UINTR CET_SS TSXLDTRK MONITOR MCOMMIT""",
)
"""Enclaves, hypervisors, user interrupts, shadow stacks and the like. Some of these may pass."""
HINTS = _named(Mnemonic, "RETF IRET IRETD IRETQ SYSENTER WRPKRU WRGSBASE LGS")
BRANCHES = {"BRANCH", "LOOP", "JUMP", "CALL", "RETURN", "JUMP_INDIRECT", "CALL_INDIRECT", "XBEGIN"}
BY_MNEMONIC = {
    Mnemonic.SYSCALL: "SYSCALL",
    Mnemonic.XBEGIN: "XBEGIN",
    **dict.fromkeys(_named(Mnemonic, "XRSTOR XRSTOR64"), "XRSTOR"),
    **dict.fromkeys(_named(Mnemonic, "LOOP LOOPE LOOPNE JRCXZ JECXZ"), "LOOP"),
    **dict.fromkeys(_named(Mnemonic, "INT INT3 HLT UD2 CPUID"), "PAUSE"),
    # These do nothing or raise a signal, since no transaction ever begins.
    **dict.fromkeys(_named(Mnemonic, "UD0 UD1 XEND XABORT INT1"), "ON"),
}
BY_FLOW = {
    FlowControl.NEXT: "ON",
    FlowControl.CONDITIONAL_BRANCH: "BRANCH",
    FlowControl.UNCONDITIONAL_BRANCH: "JUMP",
    FlowControl.INDIRECT_BRANCH: "JUMP_INDIRECT",
    FlowControl.CALL: "CALL",
    FlowControl.INDIRECT_CALL: "CALL_INDIRECT",
    FlowControl.RETURN: "RETURN",
}


class Found(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint8)
        for name in "length flow encoding prefixes rex opcode modrm is_relative".split()
    )


@pytest.fixture(scope="module")
def library(build):
    words = ("-shared", "-fPIC", f"-I{SOURCES}", SOURCES / "decode.c")
    loaded = ctypes.CDLL(build("sweep.c", *words))
    loaded.sweep.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t]
    return loaded


def right_flow(theirs):
    loads_gs = (
        theirs.mnemonic in (Mnemonic.MOV, Mnemonic.POP)
        and theirs.op0_kind == OpKind.REGISTER
        and theirs.op0_register == Register.GS
    )
    is_far = theirs.is_jmp_far_indirect or theirs.is_call_far_indirect
    if loads_gs or is_far or theirs.mnemonic in HINTS:
        return "REFUSED"
    if theirs.mnemonic == Mnemonic.INT and theirs.immediate8 == 0x80:
        return "FOREIGN_CALL"
    return BY_MNEMONIC.get(theirs.mnemonic) or BY_FLOW[theirs.flow_control]


def may_be_refused(code, theirs):
    prefixes = code[: len(code) - len(code.lstrip(PREFIXES + REXES))]
    return (
        right_flow(theirs) == "REFUSED"
        or theirs.is_privileged
        or not (NO_CURRENT_CPU | OTHER_WORLDS).isdisjoint(theirs.cpuid_features())
        or (0x66 in prefixes and right_flow(theirs) in BRANCHES)  # Intel and AMD disagree.
        or (0x64 in prefixes and 0x65 in prefixes)
    )


def disagreement(code, ours, decoder, theirs):
    flow = FLOWS[ours.flow]
    if flow == "REFUSED":
        return None if may_be_refused(code, theirs) else "is refused"
    if ours.length != theirs.len:
        return f"has length {ours.length}"
    if flow != right_flow(theirs):
        return f"has flow {flow}"
    if ours.is_relative != theirs.is_ip_rel_memory_operand:
        return "is wrong about RIP"
    if ours.is_relative:
        if ours.modrm + 1 != decoder.get_constant_offsets(theirs).displacement_offset:
            return f"has its operand at {ours.modrm}"
    return None


def compare(library, samples):
    """Fails with an example of each kind of mistake. Returns the instructions that iced found."""
    ours, wrong, known = Found(), {}, set()
    pointer = ctypes.byref(ours)
    for sample in samples:
        code = sample.ljust(REACH, b"\x11")
        decoder = iced_x86.Decoder(64, code)
        theirs = decoder.decode()
        if theirs.code == Code.INVALID:
            continue
        known.add(theirs.code)
        library.decode(code, pointer)
        if problem := disagreement(code, ours, decoder, theirs):
            wrong.setdefault(theirs.code, f"{code[: theirs.len].hex(' ')} ({theirs}) {problem}")
    assert not wrong, "\n".join(wrong.values())
    return known


def text_of(path):
    """An ELF file's .text section."""
    image = Path(path).read_bytes()
    table, size, count, names = struct.unpack_from("40xQ10xHHH", image)
    sections = [struct.unpack_from("I20xQQ", image, table + i * size) for i in range(count)]
    for name, start, length in sections:
        if image.startswith(b".text\0", sections[names][1] + name):
            return image[start : start + length]
    raise AssertionError(f"{path} has no code")


def loaded(pattern):
    return re.findall(rf"/\S*/{pattern}\S*", Path("/proc/self/maps").read_text())


def cc1():
    return subprocess.check_output([need("gcc"), "-print-prog-name=cc1"], text=True).strip()


BINARIES = {
    "libc": lambda: loaded(r"libc[.-]")[0],
    "python": lambda: [*loaded("libpython"), sys.executable][0],
    "node": lambda: need("node"),
    "gcc": cc1,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BINARIES)
def test_every_form_of_instruction_in(library, name):
    code = text_of(BINARIES[name]())
    offsets = (ctypes.c_uint32 * 1_000_000)()
    count = library.sweep(code, len(code), offsets, len(offsets))
    assert count < len(offsets)
    assert len(compare(library, (code[at : at + REACH] for at in offsets[:count]))) > 200


def legacy_opcodes():
    prefixes = ("", "66", "f2", "f3", "48", "6648", "f348", "f248", "67")
    escapes = ("", "0f", "0f38", "0f3a")
    for prefix, escape, opcode in itertools.product(prefixes, escapes, range(256)):
        start = bytes.fromhex(prefix + escape) + bytes([opcode])
        is_group = escape + f"{opcode:02x}" in ("0f01", "0f1e", "0fae", "0fc7", "c6", "c7", "cd")
        is_x87 = not escape and 0xD8 <= opcode <= 0xDF
        usual = [mode | reg << 3 for mode in (0x05, 0xC0) for reg in range(8)]
        for modrm in range(256) if is_group or is_x87 else usual:
            yield start + bytes([modrm])


def vector_opcodes():
    """With a register, a RIP-relative and a SIB operand, and every digit where that counts."""
    for table, opcode, wide, prefix in itertools.product(range(8), range(256), (0, 0x80), range(4)):
        is_group = opcode in (0x71, 0x72, 0x73, 0xAE, 0xC6, 0xC7, 0xF3)
        operands = [b"\xc0", b"\xca", b"\x05", b"\x0c\x13"]
        operands += [bytes([m | r << 3]) for m in (4, 0xC0) for r in range(8) if is_group]
        leads = [[0xC4, 0xE0 | table, wide | 0x78 | size | prefix] for size in (0, 4)]
        leads += [[0x62, 0xF0 | table, wide | 0x7C | prefix, last] for last in (0x08, 0x49)]
        for lead, operand in itertools.product(leads, operands):
            yield bytes([*lead, opcode]) + operand


@pytest.mark.slow
@pytest.mark.parametrize("samples", [legacy_opcodes, vector_opcodes])
def test_every_opcode(library, samples):
    assert len(compare(library, samples())) > 1400


LEADS = {
    "nothing": lambda _: b"",
    "escape": lambda chance: chance.choice((b"\x0f", b"\x0f", b"\x0f\x38", b"\x0f\x3a")),
    "vex2": lambda chance: bytes([0xC5, chance.getrandbits(8) | chance.choice((0, 0x78))]),
    "vex3": lambda chance: bytes([0xC4, chance.getrandbits(8) & 0xE3]),
    "evex": lambda chance: bytes([0x62, chance.getrandbits(8) & 0xF7, chance.getrandbits(8) | 4]),
}


@pytest.mark.parametrize("lead", LEADS)
def test_random_bytes(library, lead):
    chance = random.Random(lead)

    def sample():
        prefixes = chance.choices(PREFIXES * 3 + REXES, k=chance.choice((0, 0, 0, 1, 1, 2, 3, 9)))
        return bytes(prefixes) + LEADS[lead](chance) + chance.randbytes(15)

    assert len(compare(library, (sample() for _ in range(60_000)))) > 200


@pytest.mark.parametrize(
    ("what", "code"),
    [
        ("16 bytes", "2e" * 15 + "90"),
        ("only prefixes", "66" * 32),
        ("APX's REX2 jump", "d5 00 a1"),
        ("APX's EVEX map", "62 f4 7c 08 ff 30"),
        ("APX's registers in EVEX", "62 f9 7c 08 10 00"),
        ("uiret", "f3 0f 01 ec"),
        ("enclu", "0f 01 d7"),
        ("vmfunc", "0f 01 d4"),
        ("a jump of 16 bits", "66 e9 00 00"),
    ],
)
def test_refusal_of(library, what, code):
    found = Found()
    library.decode(bytes.fromhex(code).ljust(REACH, b"\0"), ctypes.byref(found))
    assert FLOWS[found.flow] == "REFUSED"
