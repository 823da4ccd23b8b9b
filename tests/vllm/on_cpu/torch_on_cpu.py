"""A platform plugin. vLLM calls it before its platforms can be imported."""


def platform_name():
    return "torch_kernels.TorchOnCpu"
