"""Steps, floors and bricks for ONNX Runtime's sessions, with neither torch nor `onnx`.

`sessions` wraps the runs, and `runs` makes steps of them. `inputs` counts a run's tokens, and
`run_costs` works out its cost. For bricks, `bridge` turns the profiler on, `pool` makes that safe,
`profiler` reads the nodes' times, `model_file` finds their modules, and `bricks` gathers them.
"""
