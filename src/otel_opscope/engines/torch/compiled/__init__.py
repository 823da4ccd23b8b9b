"""Bricks inside code that Inductor or FX has generated, on a CPU. `passes.py` is the way in.

Nothing compiles again, and no cache key changes. This rests on Inductor's private code. Kernels
under `cpp_wrapper`, in an AOTInductor package or from another back end cannot be seen, and
`flex_attention` has no cost.
"""
