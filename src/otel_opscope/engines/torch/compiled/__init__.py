"""Bricks inside code that Inductor or FX has generated, on a CPU. `passes.py` is the way in."""
