# The aarch64 VM's first process, run by busybox. arm.py fills in the words between @ signs.
set -e
mount() { /vm/busybox mount "$@"; }

# The disk's files belong to whoever filled it.
[ -O /usr ] || /vm/busybox chown -hR 0:0 /bin /checkout /etc /home /lib /root /sbin /tmp /usr /var
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t tmpfs -o mode=755 tmpfs /run
/vm/busybox mkdir /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm
/vm/busybox ln -s /proc/self/fd /dev/fd
/vm/busybox ln -s fd/0 /dev/stdin
/vm/busybox ln -s fd/1 /dev/stdout
/vm/busybox ln -s fd/2 /dev/stderr
/vm/busybox chmod 1777 /tmp /var/tmp
/vm/busybox chown 1000:1000 /home/tester
/vm/busybox ip link set lo up

export PATH=/usr/bin:/usr/sbin HOME=/home/tester
export LANG=C.UTF-8 CI=@CI@ PYTHONDONTWRITEBYTECODE=1 COLUMNS=100
cd /checkout
uname -srm
status=0
/usr/bin/setpriv --reuid=1000 --regid=1000 --clear-groups python3 -m pytest -q --color=no \
    --timeout=600 -o console_output_style=classic @ARGUMENTS@ </dev/null || status=$?
echo "@VERDICT@$status"
/vm/busybox poweroff -f
