# The test VM's first process, run by busybox. boot.py fills in the words between @ signs.
set -e
mount() { /vm/busybox mount "$@"; }

# The disk was filled by an ordinary user, whose files these would otherwise be.
/vm/busybox find / -xdev -path /dev -prune -o -exec /vm/busybox chown -h 0:0 {} +
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t tmpfs -o mode=755 tmpfs /run
@MOUNTS@

export PATH=@BIN@:/usr/bin:/usr/sbin:/bin:/sbin
export LANG=C.UTF-8 CI=@CI@ CHIMERA_TEST_SAMPLE=@SAMPLE@ PYTHONDONTWRITEBYTECODE=1 COLUMNS=100
export CHIMERA_TEST_SHARE=@SHARE@
mkdir -p /dev/pts /dev/shm /home/tester
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
chmod 1777 /tmp /var/tmp
owner=@OWNER@
chown $owner /home/tester
/vm/busybox ip link set lo up

# A cgroup that is delegated to the tester, below which each test of limits makes its own.
mount -t cgroup2 cgroup2 /sys/fs/cgroup
export CHIMERA_TEST_CGROUP=/sys/fs/cgroup/tests
mkdir -p $CHIMERA_TEST_CGROUP/runner
for each in /sys/fs/cgroup $CHIMERA_TEST_CGROUP; do
    echo +cpu +io +memory +pids >$each/cgroup.subtree_control
done
chown $owner $CHIMERA_TEST_CGROUP $CHIMERA_TEST_CGROUP/cgroup.procs
echo $$ >$CHIMERA_TEST_CGROUP/runner/cgroup.procs
mkdir -p /run/systemd/system # without which a user's systemd will not start

# The guard's tests load eBPF only where they find this, and run guests as the tester.
mount -t bpf bpf /sys/fs/bpf
export CHIMERA_TEST_VM_USER=$owner

cd @CHECKOUT@
uname -sr
status=0
# Arguments may select none of a pass's tests in this share, for which pytest's status is 5.
tests() {
    "$@" -q --color=no --timeout=280 -o console_output_style=classic @ARGUMENTS@ </dev/null ||
        [ $? = 5 ] || status=1
}
as_tester() {
    /usr/bin/setpriv --reuid=${owner%:*} --regid=${owner#*:} --clear-groups \
        env HOME=/home/tester "$@"
}
@TESTS@
# boot.py now kills the machine, with nothing synced.
echo "@VERDICT@$status"
/vm/busybox sleep 300
