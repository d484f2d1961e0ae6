"""The `kernel` engine: overlayfs in a mount namespace."""
