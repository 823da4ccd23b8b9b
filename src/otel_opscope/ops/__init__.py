"""Names and costs ops for every source, and finds the peaks that give them floors.

An op's *cost* is its FLOPs and bytes. `table` is the way in, `formulas` has the arithmetic, `peaks`
finds what a device allows, and `roofline` compares the two.
"""
