"""ONNX Runtime. `sessions` takes its runs, and `runs` makes steps of them."""
