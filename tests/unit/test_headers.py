"""Python's copies of C's numbers, checked by the C compiler."""

import re
import struct
import subprocess
from pathlib import Path

from chimera.engines.inprocess import wire as shared
from chimera.engines.launcher import wire
from chimera.isolation import bpf, seccomp, steps
from chimera.linux import abi, notify, syscalls_aarch64, syscalls_x86_64
from support.scratch import need

WIRE = Path(__file__).parents[2] / "native/launcher/wire.h"
RUNTIME = Path(__file__).parents[2] / "native/runtime"


def includes(headers):
    return "".join(f'#include "{header}"\n' for header in headers)


def preprocess(headers, body="", *flags):
    argv = [need("cc"), "-E", "-P", *flags, "-"]
    return subprocess.check_output(argv, input=includes(headers) + body, text=True)


def assert_in_c(headers, values):
    body = "".join(
        f'_Static_assert((long long)({expression}) == {value}LL, "{expression}");\n'
        for expression, value in values.items()
    )
    argv = [need("cc"), "-D_GNU_SOURCE", "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(argv, input=includes(headers) + body, capture_output=True, text=True)
    assert values
    assert done.returncode == 0, done.stderr


def constants(module, *prefixes):
    return {name: value for name, value in vars(module).items() if name.startswith(prefixes)}


def test_the_wire_constants_are_the_same_on_both_sides():
    ours = constants(wire, "REQUEST_", "REPORT_", "SPAWN_", "KEEPER_", "INIT_", "MAX_")
    ours |= constants(steps, "OP_", "TOLERATE_", "KEEPER_")
    del ours["REPORT_SIZE"]
    assert set(re.findall(r"\b([A-Z_]{4,}) = ", WIRE.read_text())) == set(ours)
    assert_in_c([WIRE], ours)


def test_the_wire_structures_are_laid_out_alike():
    layout = {"sizeof(struct report)": wire.REPORT_SIZE}

    def locate(structure, raw, size, **values):
        for field, value in values.items():
            layout[f"offsetof(struct {structure}, {field})"] = raw.index(
                value.to_bytes(size, "little")
            )

    request = wire.request(101, 102, 103, 104)
    locate("request", request, 4, kind=101, id=102, flags=103, base=104)
    raw = struct.pack("4I", 101, 102, 103, 104)
    report = wire.report(raw, -1, 0)
    locate("report", raw, 4, kind=report.kind, id=report.id, step=report.step, value=report.value)
    header = wire.program([])
    step = wire.program([steps.Step("openat", 1001, into=1002, tolerate=1003)])[len(header) :]
    locate("step", step, 8, number=abi.SYSCALLS["openat"], args=1001, into=1002, tolerate=1003)
    program = wire.program([steps.Step("chdir", b"/")] * 3 + [steps.Step("getpid")] * 2)
    locate("program", program, 8, steps=len(header), step_count=5, relocation_count=3)
    for structure, raw in (("request", request), ("program", header), ("step", step)):
        layout[f"sizeof(struct {structure})"] = len(raw)
    assert_in_c(["stddef.h", WIRE], layout)


def test_this_machines_table_has_every_call_of_the_installed_headers():
    names = set(re.findall(r"#define __NR_(\w+)", preprocess(["asm/unistd.h"], "", "-dM")))
    names -= {"syscalls", "arch_specific_syscall"}
    assert len(names) > 300
    assert names <= set(abi.SYSCALLS)
    assert_in_c(["asm/unistd.h"], {f"__NR_{name}": abi.SYSCALLS[name] for name in names})


def test_the_aarch64_table_agrees_with_the_generic_header():
    table = syscalls_aarch64.NUMBERS
    body = "".join(f"@{name} __NR_{name}\n" for name in table)
    expanded = preprocess(
        ["asm-generic/unistd.h"], body, "-D__ARCH_WANT_RENAMEAT", "-D__ARCH_WANT_NEW_STAT"
    )
    known = {name: int(n) for name, n in re.findall(r"^@(\w+) (\d+)$", expanded, re.MULTILINE)}
    assert len(known) > 290
    assert known.items() <= table.items()


def test_new_calls_have_one_number_everywhere():
    x86_64, aarch64 = (
        {name: number for name, number in table.NUMBERS.items() if number >= 424}
        for table in (syscalls_x86_64, syscalls_aarch64)
    )
    assert x86_64 == aarch64


def test_the_kernels_constants():
    values = constants(abi, "AT_", "CLONE_", "MS_", "OPEN_", "RENAME_", "PR_", "CAP_", "FICLONE")
    values |= constants(abi, "MFD_", "F_")
    values |= seccomp.TERMINAL_IOCTLS | {
        f"AUDIT_ARCH_{abi.MACHINE.upper()}": abi.AUDIT_ARCH,
        "SECCOMP_RET_KILL_PROCESS": bpf.KILL,
        "SECCOMP_IOCTL_NOTIF_RECV": notify._RECV,
        "SECCOMP_IOCTL_NOTIF_SEND": notify._SEND,
        "SECCOMP_IOCTL_NOTIF_ADDFD": notify._ADDFD,
    }
    headers = "fcntl memfd sched mount fs prctl capability audit seccomp kd".split()
    assert_in_c(["asm/ioctls.h", *(f"linux/{name}.h" for name in headers)], values)


def test_the_runtime_and_the_supervisor_share_one_layout():
    header = RUNTIME / "wire.h"
    ours = constants(shared, "ZONE_", "SETTING_", "ASK_", "RULE_", "IDENTITY_", "MESSAGE_")
    ours |= constants(shared, "MAILBOX_", "FILTER_SLOTS", "TELL_", "COMMAND_")
    ours |= constants(
        shared, "LIVE_SLOTS", "TOP_", "LOADER_", "SHARED_CACHE_", "LOAD_ADDRESS_", "PIN_SIZE"
    )
    assert set(re.findall(r"\b([A-Z_]{4,}) = ", header.read_text())) == set(ours)
    ours |= {
        "sizeof(struct shared)": shared.SHARED_SIZE,
        "sizeof(struct request_header)": shared.REQUEST_HEADER_SIZE,
        "offsetof(struct shared, top_names)": shared.TOPS_OFFSET,
        "offsetof(struct shared, changes)": shared.CHANGES_OFFSET,
        "offsetof(struct shared, renaming)": shared.RENAMING_OFFSET,
        "offsetof(struct shared, used)": shared.USED_OFFSET,
        "sizeof(struct config)": shared.CONFIG_SIZE,
        "offsetof(struct config, rules)": shared.RULES_OFFSET,
        "offsetof(struct config, filter)": shared.FILTER_OFFSET,
        "offsetof(struct config, live_count)": shared.LIVE_COUNT_OFFSET,
        "offsetof(struct config, live)": shared.LIVE_OFFSET,
        "offsetof(struct config, cache_seed)": shared.SEED_OFFSET,
        "sizeof(struct live_rule)": shared.LIVE_RULE_SIZE,
        "offsetof(struct message, kind)": shared.BODY_OFFSET,
        "offsetof(struct message, data)": shared.DATA_OFFSET,
        "offsetof(struct shared, identities)": shared.IDENTITIES_OFFSET,
    }
    assert_in_c(["stddef.h", header], ours)


def test_the_runtime_classifies_every_system_call_once():
    named = re.findall(
        r"\b(?:FORWARDED|GUARDED|REMAPPING|HANDLED|IN_CONTEXT|SWITCHED|TRANSLATED)\((\w+)",
        (RUNTIME / "table.inc").read_text(),
    )
    assert sorted(named) == sorted(syscalls_x86_64.NUMBERS)
    numbers = re.findall(r"#define NR_(\w+) (\d+)", (RUNTIME / "numbers.h").read_text())
    assert {name: int(number) for name, number in numbers} == syscalls_x86_64.NUMBERS
    assert (
        f"#define CALL_COUNT {max(syscalls_x86_64.NUMBERS.values()) + 1}\n"
        in (RUNTIME / "call.h").read_text()
    )
