"""Reads and writes profiles and other files. `readers` is the way in for any source of timings."""
