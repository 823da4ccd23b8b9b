"""A platform plugin: the CPU, without the kernels and settings that vLLM's CPU build brings."""


def name():
    return "bare_cpu.BareCpu"
