"""Reads and writes the pmat files of trueno's `BrickProfiler`: totals of bricks and of tiles.

Reading one and writing it again gives the same values. They have no distributions. The format
cannot say "unknown", so an amount that was not recorded is written as 0, and 0 is read as unknown.
"""
