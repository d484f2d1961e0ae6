"""What runs in Ray's workers. A node's own records are in `cluster` in its state directory."""
