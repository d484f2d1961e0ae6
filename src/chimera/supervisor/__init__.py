"""One loop per sandbox: it starts commands, answers seccomp and keeps the workspace's books."""
