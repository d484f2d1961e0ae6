"""Reads a guest's HTTP requests, decides them, and passes them on. `inspector` is its face."""
