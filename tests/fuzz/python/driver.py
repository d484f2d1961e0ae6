"""Runs one target: `python -m fuzz.python.driver TARGET SCRATCH (--runs N | --seconds S)`.

A target is a class in `fuzz.targets` with:

    watched   the modules whose branches guide the fuzzer
    seeds()   good inputs: bytes, or if the target `is_structured`, values that JSON can hold
    take(x)   True if the input was accepted and False if it was refused. Any exception is a fault.

The run goes on after a fault. Its report is SCRATCH/report.json, and one input for each kind of
fault is in SCRATCH/faults. `--again FILE` gives the target just that input.
"""

import argparse
import gc
import itertools
import json
import os
import pkgutil
import random
import resource
import signal
import sys
import time
import traceback
import types
import zlib
from pathlib import Path

import atheris
from atheris import instrument_bytecode

from fuzz.python import jail, mutations

SECONDS_FOR_ONE = 3
"""Of processor time, with the instrumentation."""
MEMORY = 2 << 30
LONGEST_INPUT = 16384
_GOOD_KEPT = 64


class TooSlow(BaseException):
    pass


def _interrupt(*_):
    raise TooSlow


def _instrument(modules):
    """Only these, since atheris needs seconds for the whole package."""
    # It numbers a function's branches in the order of a set, which would go by their addresses.
    if kind := getattr(instrument_bytecode, "Instruction", None):
        numbers = itertools.count()
        kind.__hash__ = lambda each: vars(each).setdefault("_number", next(numbers))
    files = {pkgutil.resolve_name(name).__file__ for name in modules}
    functions = (each for each in gc.get_objects() if isinstance(each, types.FunctionType))
    found = (each for each in functions if each.__code__.co_filename in files)
    for each in sorted(found, key=lambda each: (each.__module__, each.__code__.co_firstlineno)):
        atheris.instrument_func(each)


class Campaign:
    def __init__(self, target, runs, seconds):
        self._target, self._runs = target, runs
        self._good = {}
        self._end = time.process_time() + seconds
        self._report = dict.fromkeys(("runs", "seconds", "accepted", "refused", "checksum"), 0)
        self._report["faults"] = {}

    def take(self, data):
        report = self._report
        if self._target.is_structured and not data:  # libFuzzer always starts with this one.
            return
        given = json.loads(data) if self._target.is_structured else data
        report["runs"] += 1
        report["checksum"] = zlib.crc32(data, report["checksum"])
        try:
            signal.setitimer(signal.ITIMER_PROF, SECONDS_FOR_ONE)
            is_accepted = self._target.take(given)
            report["accepted" if is_accepted else "refused"] += 1
            if is_accepted and self._target.is_structured:
                self._good[report["accepted"] % _GOOD_KEPT] = data
        except mutations.Unbuildable:
            pass
        except (Exception, TooSlow) as fault:
            self._note(fault, data)
        signal.setitimer(signal.ITIMER_PROF, 0)
        now = time.process_time()
        is_over = report["runs"] >= self._runs and now >= self._end
        if is_over or now >= report["seconds"] + 1:
            report["seconds"] = now
            (jail.TOP / "out/report.json").write_text(json.dumps(report, indent=1))
        if is_over:
            os._exit(0)

    def mutate(self, data, most, seed):
        """Most of libFuzzer's inputs are kept for a new way to fail, so half start from others."""
        rng = random.Random(seed)
        if self._good and rng.random() < 0.5:
            data = rng.choice(list(self._good.values()))
        value = json.loads(data or b"[]")
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            mutations.change(value, rng)
        return new if len(new := mutations.spell(value)) <= most else data

    def _note(self, fault, data):
        frames = traceback.extract_tb(fault.__traceback__)
        own = [each for each in frames if "/chimera/" in each.filename] or frames
        kind = f"{type(fault).__name__}-{Path(own[-1].filename).stem}-{own[-1].lineno}"
        if kind not in self._report["faults"]:
            self._report["faults"][kind] = "".join(traceback.format_exception(fault))[-3000:]
            (jail.TOP / "out/faults" / kind).write_bytes(data)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("target")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--runs", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0)
    parser.add_argument("--again", type=lambda name: Path(name).read_bytes())
    asked = parser.parse_args()
    jail.enter(asked.scratch)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, _interrupt)
    os.urandom = random.Random(0).randbytes
    os.fsync = lambda _: None
    target = pkgutil.resolve_name(f"fuzz.python.targets.{asked.target.replace('.', ':')}")()
    if asked.again is not None:
        print(target.take(json.loads(asked.again) if target.is_structured else asked.again))
        return

    corpus = jail.TOP / "out/corpus"
    for directory in (corpus, jail.TOP / "out/faults"):
        directory.mkdir(exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        assert target.take(seed), f"seed {number} is refused"
        (corpus / f"seed{number}").write_bytes(
            mutations.spell(seed) if target.is_structured else seed
        )
    _instrument(target.watched)
    flags = [f"-max_len={LONGEST_INPUT}", "-reload=0", "-mutate_depth=2"]
    flags += [f"-artifact_prefix={jail.TOP}/out/faults/"]
    # Compared values guide it well, but times and inode numbers among them differ in each run.
    flags += [] if asked.seconds else ["-seed=1", "-use_cmp=0", "-use_memmem=0"]
    words = ("".join(f"\\x{byte:02x}" for byte in each.encode()) for each in mutations.TOKENS)
    (jail.TOP / "out/words").write_text("".join(f'"{each}"\n' for each in words))
    flags.append(f"-dict={jail.TOP}/out/words")
    campaign = Campaign(target, asked.runs, asked.seconds)
    more = {"custom_mutator": campaign.mutate} if target.is_structured else {}
    atheris.Setup([sys.argv[0], *flags, "-timeout=600", str(corpus)], campaign.take, **more)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
