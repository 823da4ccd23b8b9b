"""Reads and writes machine-dialect's profiles for profile-guided optimisation (PGO).

They come as JSON or as pickles, and that package is not needed. Missing keys take its defaults.
Converting keeps the stored averages, flags and benefits. Merging, in `data/pgo.py`, works them out
again from the counts.

Unlike machine-dialect, we make no result depend on the order of the inputs: ties go by name, and a
merge has the name and metadata of the input that sorts last. Also, a merged loop or call that no
longer qualifies for a benefit gets 0, and a loop that never ran is no fault.
"""
