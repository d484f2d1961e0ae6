"""Carries guests' TCP connections."""
