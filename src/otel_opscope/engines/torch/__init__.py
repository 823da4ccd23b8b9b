"""Times torch models from outside. The modules in here import torch, so they are loaded late.

`models.instrument` puts an `Entry` in a model's call slot, and `discovery` does so by itself at a
model's first call. The entry reads each call (`forwards`) and makes it a step (`passes`). A
detailed step gets its bricks from `eager`, `compiled` or `cuda`, and every step gets its cost from
`step_costs`. `whole_calls` makes requests of pipelines and the like.

All of this rests on private parts of torch. A failure of ours is logged and counted, and the model
runs on.
"""
