"""Runs the stack from a clone, on real programs, without Docker."""
