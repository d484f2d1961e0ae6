#!/bin/bash
# This made cff6a97.tar.gz: in an empty directory, with `chimera` and `python` of that commit on PATH.
set -e
if [ "$1" != inside ]; then
    mkdir -p media/example/home/project
    unshare -Urm bash -ec "mount --bind media /media; cd /media/example/home/project
        HOME=/media/example/home exec unshare --map-user=$(id -u) --map-group=$(id -g) \
            bash $(realpath "$0") inside"
    exec tar -czf cff6a97.tar.gz --format=pax --xattrs '--xattrs-include=user.*' --sparse \
        --owner=0 --group=0 --numeric-owner -C media/example home
fi

seq 9 > notes
mkdir gone remade
for file in gone/x remade/old overlay-edited overlay-dropped portable-edited portable-dropped; do
    echo old > $file
done

WORK='sed -i s/1/guest/ notes; rm -r gone remade; mkdir -m 700 remade; echo new > remade/new
    ln remade/new twin; touch -d @981173106.123456789 twin; setfattr -n user.tag -v kept twin
    ln -s notes link; mkfifo fifo; echo odd > $(printf "\377"); truncate -s 64K sparse
    echo end >> sparse'
run() { chimera run "${@:2}" sh -ec "$1"; }

# One workspace in each whiteout format. Checkpoint 1 is from before the apply that is on record.
# Checkpoint 2 is from after an apply that was then undone, and checkpoint 3 is of the final state.
for pair in overlay:kernel portable:dispatch; do
    name=${pair%:*} engine=--engine=${pair#*:}
    run "$WORK" --name $name $engine --net none
    chimera workspace checkpoint $name
    run "echo undone > $name-undone" -w $name $engine
    chimera workspace apply $name $name-undone
    chimera workspace checkpoint $name
    chimera workspace undo $name
    run "rm $name-undone $name-dropped; echo new | tee $name-edited > $name-added" -w $name $engine
    chimera workspace apply $name $name-{added,edited,dropped}
    chimera workspace checkpoint $name
    chimera workspace export $name ../$name.tar
    chimera workspace export $name ../$name.db
    chimera workspace push $name file://$HOME/remote/$name
done

# A rollback that was committed, and then cut short.
run 'echo first > first' --name rolling
chimera workspace checkpoint rolling
run 'rm first; echo second > second' -w rolling
python -c 'import os; from chimera import cli; from chimera.workspace import checkpoints
checkpoints.finish_rollback = lambda _: os._exit(0); cli.main()' workspace rollback rolling 1

# An apply that was cut short when the host had everything.
run 'echo closing > closing' --name closing
python -c 'import os; from chimera import cli; from chimera.workspace.apply import forward
forward.Apply.close = lambda _: os._exit(0); cli.main()' workspace apply closing

# A long-lived sandbox, and a run that was killed before its changes had bases.
python -c 'from chimera import Sandbox
with Sandbox(name="served") as box: box.run(["touch", "served"])'
chimera run --name killed --engine kernel sh -c 'echo killed > killed; exec sleep 60' &
until [ -s ~/.local/state/chimera/workspaces/$(readlink ~/.local/state/chimera/names/killed)/tree$PWD/killed ]; do
    sleep 0.05
done
kill -9 $!
sleep 1
chmod -R u+rwx ~/.local/state/chimera/workspaces/*/work
