"""Finds the registries, proxies and git remotes that the host's settings name. It runs nothing."""
