"""One of the soak's processes. It takes one workspace after another through its whole life.

It reads its scratch, seed and deadline as a pickle, and prints its counts as JSON.
"""

import collections
import contextlib
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import time

from stress import leftovers
from support import canaries
from support.scratch import CHIMERA, NO_WALLS, eventually, snapshot

PATIENCE = 300
UNITS = 4
MAKEFILE = f"""\
.SECONDARY:
sum: main.o {" ".join(f"unit{n}.o" for n in range(UNITS))}
\tcc -o $@ $^
"""
TOKENS = sorted(f"token {n}" for n in range(48))
LOOK = "(find deck -type d; grep -r . deck) | sort"
VANDALISE = """
    cd ~/canary; echo spoilt >> kept/file; chmod 600 kept/file; rm -rf doomed
    if test -d movable; then mv movable moved; fi
    ls -R ~/restless >/dev/null 2>&1 || true; echo vandal ok
"""


class Round:
    def __init__(self, scratch, rng, counts):
        self.scratch, self.rng, self.counts = scratch, rng, counts
        self.name = scratch.project.name
        self.is_stored = self.is_doomed = False

    def plant(self):
        calls = "+".join(f"unit{n}()" for n in range(UNITS))
        declared = "".join(f"int unit{n}(void);" for n in range(UNITS))
        main = f'int printf(const char*,...);{declared}int main(){{printf("%d\\n",{calls});}}\n'
        files = {"Makefile": MAKEFILE, "main.c": main}
        files |= {f"unit{n}.c": f"int unit{n}(void){{return VALUE+{n};}}\n" for n in range(UNITS)}
        for n, token in enumerate(TOKENS):
            files[f"deck/{('a', 'a/b', 'a/b/c', 'd', 'd/e', 'f')[n % 6]}/t{n}"] = token + "\n"
        self.scratch.write(files)

    def jobs(self):
        """Scripts, each with what it prints."""
        value, seed = self.rng.randrange(1000), self.rng.randrange(1 << 20)
        programs = self.scratch.root
        build = f"make -sB -j3 CFLAGS=-DVALUE={value} && ./sum"
        return {
            build: str(UNITS * value + sum(range(UNITS))),
            f"{programs}/storm 100": "storm ok",
            f"cd deck; {programs}/shuffle {seed} {self.rng.choice((10, 40, 150))}": "shuffle ok",
            VANDALISE: "vandal ok",
        }

    def flags(self):
        return ("-w" if self.is_stored else "--name", self.name, "--show", "~/canary")

    def spawn(self, argv):
        return self.scratch.spawn(argv, stdin=subprocess.DEVNULL)

    def outlasts(self, processes, seconds):
        deadline = time.monotonic() + seconds
        while any(each.poll() is None for each in processes):
            if time.monotonic() >= deadline:
                return True
            time.sleep(0.005)
        return False

    def kill(self, supervisor):
        assert self.is_doomed, f"it hangs:\n{leftovers.described(supervisor.pid)}"
        supervisor.kill()
        supervisor.wait()
        self.counts["kills"] += 1

    def one_off(self, life):
        jobs = self.jobs()
        started = "".join(f"({script}) & pids+=($!)\n" for script in jobs)
        script = started + 'for pid in "${pids[@]}"; do wait $pid; done'
        supervisor = self.spawn([*self.scratch.launcher(*self.flags()), "bash", "-ec", script])
        if self.outlasts([supervisor], life):
            return self.kill(supervisor)
        self.judge(supervisor, jobs.values())
        return None

    def warm(self, life):
        deadline = time.monotonic() + life
        supervisor = self.spawn(self.scratch.server(*self.flags()))
        if life < 0.1 and self.outlasts([supervisor], life):
            return self.kill(supervisor)
        assert supervisor.stdout.readline(), supervisor.stderr.read()
        command = [CHIMERA, "exec", self.name, "bash", "-ec"]
        clients = {self.spawn([*command, script]): said for script, said in self.jobs().items()}
        if self.outlasts(clients, deadline - time.monotonic()):
            self.kill(supervisor)
            for client, said in clients.items():
                if client.wait(60) == 0:
                    self.judge(client, [said])
                else:
                    assert "Traceback" not in client.stderr.read()
            return None
        for client, said in clients.items():
            self.judge(client, [said])
        self.check_descriptors(supervisor)
        self.scratch.chimera("stop", self.name)
        assert supervisor.wait(60) == 0, supervisor.stderr.read()
        return None

    def ambush(self):
        """Kill a supervisor while all that it does is rename, as it then has most to get wrong."""
        script = f"cd deck; echo; {self.scratch.root}/shuffle {self.rng.randrange(1 << 20)} 1000000"
        supervisor = self.spawn([*self.scratch.launcher(*self.flags()), "bash", "-ec", script])
        assert supervisor.stdout.readline(), supervisor.stderr.read()
        assert self.outlasts([supervisor], self.rng.uniform(0, 0.2)), supervisor.stderr.read()
        self.kill(supervisor)

    def check_descriptors(self, supervisor):
        """A sandbox that stays keeps nothing of a command that has ended, such as its pipes."""

        def channels():
            held = canaries.descriptors(supervisor.pid)
            return {each for each in held if each.startswith(("pipe:", "socket:"))}

        before = channels()
        self.scratch.chimera("exec", self.name, "true")
        eventually(lambda: channels() <= before, "the closing of a command's descriptors")

    def judge(self, process, expected):
        output, said = process.communicate(timeout=60)
        result = (process.returncode, sorted(output.splitlines()))
        assert result == (0, sorted(expected)), (result, said.replace(NO_WALLS, ""))
        assert "Traceback" not in said, said
        self.counts["jobs checked"] += len(expected)

    def sandbox(self, usual):
        """Returns how long it took, if it was left alone."""
        kind = self.rng.choice((self.one_off, self.warm, self.ambush))
        # Many lives are short, since set-up and the first renames are over soon.
        life = usual * 1.1 * self.rng.random() ** 2 if self.rng.random() < 0.7 else None
        began, self.is_doomed = time.monotonic(), life is not None or kind == self.ambush
        with self.scratch.cleanup:
            if kind == self.ambush:
                self.ambush()
            else:
                kind(PATIENCE if life is None else life)
        took = time.monotonic() - began
        self.counts[kind.__name__.replace("_", "-")] += 1
        self.counts["resumed"] += self.is_stored
        assert leftovers.processes() == []
        link = self.scratch.state / "names" / self.name
        if link.is_symlink():
            directory = self.scratch.state / "workspaces" / os.readlink(link)
            assert not leftovers.is_locked(directory)
            self.is_stored = (directory / "manifest.json").exists()
        return None if self.is_doomed else took

    def check_workspace(self):
        scratch = self.scratch
        changes = scratch.diff(self.name)
        assert not [line for line in changes if ".chimera-" in line], changes
        seen = scratch.run(LOOK, "-w", self.name).stdout
        assert_once_each(seen)
        scratch.apply(self.name, scratch.project)
        applied = scratch.host(LOOK).stdout
        assert applied == seen, set(applied.splitlines()) ^ set(seen.splitlines())
        scratch.chimera("workspace", "rm", self.name)
        self.counts["applied"] += 1


def assert_once_each(listing):
    found = collections.Counter(line.split(":")[1] for line in listing.splitlines() if ":" in line)
    wanted = collections.Counter(TOKENS)
    assert found == wanted, f"lost {list(wanted - found)}, doubled {list(found - wanted)}"


def main():
    scratch, worker, seed, deadline = pickle.load(sys.stdin.buffer)
    leftovers.adopt_orphans()
    counts, usual = collections.Counter(), 1.0
    while not counts["applied"] or time.monotonic() < deadline:
        counts["projects"] += 1
        scratch.project = scratch.home / "projects" / f"worker{worker}-{counts['projects']}"
        scratch.cleanup = contextlib.ExitStack()
        this = Round(scratch, random.Random(f"{seed} {scratch.project.name}"), counts)
        this.plant()
        before = snapshot(scratch.project)
        try:
            for _ in range(this.rng.randint(1, 3)):
                usual = this.sandbox(usual) or usual
                assert snapshot(scratch.project) == before
                if time.monotonic() >= deadline:
                    break
            if this.is_stored:
                this.check_workspace()
            assert leftovers.processes() == []
        except BaseException as error:
            error.add_note(f"in {scratch.project}")
            raise
        shutil.rmtree(scratch.project)
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
