"""Real programs, unmodified, that lean hard on threads, signals and exec."""

import pytest

from support.scratch import need, program

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("linking", ["-pie", "-no-pie", "-static", "-static-pie"])
def test_signals_threads_and_descriptors(engine_or_native, linking):
    built = program(engine_or_native, "conformance/programs/signals.c", linking)
    assert engine_or_native.run(str(built)).stdout == "ok\n"


GO = """package main

import ("fmt"; "os"; "os/exec"; "runtime"; "time")

func main() {
    runtime.GOMAXPROCS(1)
    go func() { for {} }() // ends its turn only by a signal
    time.Sleep(20 * time.Millisecond)
    runtime.GC()
    func() {
        defer func() { fmt.Println(recover() != nil) }()
        var nothing *int
        fmt.Println(*nothing)
    }()
    os.WriteFile("made", []byte("by go\\n"), 0o644)
    out, _ := exec.Command("cat", "made").Output()
    fmt.Print(string(out))
}
"""


def test_a_static_go_program_is_built_and_starts_a_child(each_engine):
    each_engine.write({"main.go": GO})
    script = f"CGO_ENABLED=0 {need('go')} build -o main main.go; ./main"
    assert each_engine.run(script, "--rm").stdout == "true\nby go\n"


RUST = """fn main() {
    let worker = std::thread::spawn(|| std::fs::write("made", "by rust").unwrap());
    worker.join().unwrap();
    let out = std::process::Command::new("cat").arg("made").output().unwrap();
    println!("{}", String::from_utf8(out.stdout).unwrap());
    println!("{}", std::panic::catch_unwind(|| panic!()).is_err());
}
"""


def test_rust(each_engine):
    each_engine.write({"main.rs": RUST})
    assert each_engine.run(f"{need('rustc')} main.rs; ./main").stdout == "by rust\ntrue\n"


JAVA = """import java.nio.file.*;
public class Main {
    static int length(String text) { return text.length(); }
    static int deep(int n) { return deep(n + 1) + 1; }
    public static void main(String[] args) throws Exception {
        int caught = 0;
        for (int i = 0; i < 300000; i++)
            try { length(i % 50000 == 49999 ? null : "x"); }
            catch (NullPointerException e) { caught++; }
        try { deep(0); } catch (StackOverflowError e) { caught++; }
        Files.writeString(Path.of("made"), caught + "\\n");
        System.gc();
        new ProcessBuilder("cat", "made").inheritIO().start().waitFor();
    }
}
"""


@pytest.mark.long
def test_java_with_its_deliberate_faults(each_engine):
    each_engine.write({"Main.java": JAVA})
    assert each_engine.run(f"{need('java')} Main.java").stdout == "7\n"


def test_node_with_a_worker_a_child_and_a_watcher(each_engine):
    code = """
        const fs = require("fs"), {Worker} = require("worker_threads");
        const watcher = fs.watch("folder", () => {
            if (fs.readFileSync("folder/file", "utf8") != "new\\n") return;
            watcher.close();
            new Worker("console.log('seen')", {eval: true});
        });
        require("child_process").execSync("echo new > folder/file");
    """
    each_engine.write({"main.js": code, "folder/file": "old\n"})
    assert each_engine.run(f"{need('node')} main.js").stdout == "seen\n"


def test_static_busybox(each_engine):
    each_engine.write({"folder/file": "old\n"})
    script = "cp -a folder copy; tar cf x.tar copy; rm -r copy folder; tar xf x.tar; cat copy/file"
    assert each_engine.run(f"{need('busybox')} sh -ec '{script}'").stdout == "old\n"


def test_cp_and_tar_on_paths_that_only_the_workspace_has(each_engine):
    script = """
        mkdir -p new/inner; echo x > new/inner/file; ln -s inner new/link; chmod 750 new/inner
        cp -a new copy; tar cf x.tar copy; mkdir out; tar xpf x.tar -C out; diff -r new out/copy
        stat -c %a out/copy/inner
    """
    assert each_engine.run(script).stdout == "750\n"


def test_sqlite3(each_engine):
    each_engine.call([need("sqlite3"), "db", "create table t(n); insert into t values (1)"])
    script = "sqlite3 db 'insert into t values (2); vacuum'; sqlite3 db 'select sum(n) from t'"
    assert each_engine.run(script).stdout == "3\n"


def test_gdb_starts(each_engine):
    script = f"{need('gdb')} -nx -batch -ex 'print 6 * 7' -ex 'info files' /bin/true"
    assert each_engine.run(script).stdout.startswith("$1 = 42\n")


def test_tmux(each_engine):
    tmux = f"{need('tmux')} -f /dev/null -S socket"
    inner = f"tty > made; {tmux} wait-for -S over; sleep 60"
    script = f"{tmux} new -d '{inner}'; {tmux} wait-for over; cat made"
    assert each_engine.run(script).stdout.startswith("/dev/pts/")
