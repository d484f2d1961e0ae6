"""Fuzzes the runtime's parsers with libFuzzer, ASan and UBSan.

Each gets a fixed number of runs from a fixed seed, or else CHIMERA_FUZZ_SECONDS from a random one.
A failure names the program and the input that repeat it.
"""

import ctypes
import os
import platform
import random
import subprocess
from pathlib import Path

import pytest

from chimera.linux import dirfd
from fuzz.native import layers, samples
from support.scratch import need

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the runtime needs x86-64"),
]

SECONDS = float(os.environ.get("CHIMERA_FUZZ_SECONDS") or 0)
SEED = random.randrange(1, 1 << 31) if SECONDS else 1
HARNESSES = Path(__file__).with_name("harnesses")
RUNTIME = Path(__file__).parents[3] / "native/runtime"
OVERLAY = "lookup dentry dcache identity procfs readdir".split()
SOURCES = {
    "decoder": ["translate/decode.c"],
    "filter": ["filter.c"],
    "loader": [],
    "script": ["exec.c", "elf_image.c"],
    "lookup": ["descriptors.c", *(f"overlay/{name}.c" for name in OVERLAY)],
}
FLAGS = [
    *"-std=gnu11 -D_GNU_SOURCE -O1 -gline-tables-only -fno-strict-aliasing".split(),
    *"-fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all".split(),
    # These make a run depend on where the stack and the heap happen to lie.
    *([] if SECONDS else ["-fno-sanitize-coverage=stack-depth,trace-cmp"]),
    # A harness stands in only for what it reaches. To call anything else is a crash.
    *"-no-pie -Wl,--unresolved-symbols=ignore-in-object-files".split(),
    *(f"-I{RUNTIME / directory}" for directory in ("", "dispatch")),
    *(f"-idirafter{RUNTIME / 'translate'}", "-include", HARNESSES / "system.h"),
]


def fuzz(target, directory, runs, longest):
    """Returns the inputs that reached something new."""
    program, corpus = directory / target, directory / "corpus"
    sources = [HARNESSES / f"{target}.c", HARNESSES / "system.c"]
    sources += [RUNTIME / name for name in SOURCES[target]]
    subprocess.run([need("clang"), *FLAGS, *sources, "-o", program], check=True)
    corpus.mkdir()
    for number, seed in enumerate(samples.SEEDS[target]):
        (corpus / str(number)).write_bytes(seed)
    limit = f"-max_total_time={max(1, round(SECONDS))}" if SECONDS else f"-runs={runs}"
    options = [limit, f"-seed={SEED}", f"-max_len={longest}", "-reload=0", "-timeout=60"]
    done = subprocess.run(
        [program, *options, f"-artifact_prefix={directory}/", corpus],
        env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0", "SCENES": str(directory / "scenes")},
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, f"{program}, seed {SEED}:\n{done.stderr[-5000:]}"
    print(target, *(line for line in done.stderr.splitlines() if "DONE" in line))
    found = [path.read_bytes() for path in corpus.iterdir()]
    assert len(found) > len(samples.SEEDS[target])
    return found


@pytest.mark.slow
def test_elf_loader(tmp_path):
    fuzz("loader", tmp_path, runs=50_000, longest=4400)


@pytest.mark.slow
def test_scripts(tmp_path):
    fuzz("script", tmp_path, runs=20_000, longest=400)


@pytest.mark.slow
def test_filter(tmp_path):
    fuzz("filter", tmp_path, runs=3000, longest=304)


@pytest.mark.slow
def test_decoder(tmp_path):
    from integration.engines.translate.test_decoder import compare

    corpus = fuzz("decoder", tmp_path, runs=150_000, longest=32)
    library = tmp_path / "decode.so"
    words = ["-shared", "-fPIC", RUNTIME / "translate/decode.c", "-o", library]
    subprocess.run([need("clang"), *words], check=True)
    assert len(compare(ctypes.CDLL(library), corpus)) > 200


@pytest.mark.slow
def test_lookups_and_listings(tmp_path):
    layers.make(tmp_path / "scenes", SEED)
    fuzz("lookup", tmp_path.resolve(), runs=2000, longest=128)
    with dirfd.DirCache(os.fsencode(tmp_path)) as top:
        dirfd.remove_tree(*top.locate(b"/scenes"))
