"""The root daemon, which loads the eBPF programs and serves sandboxes."""
