"""Attaches to a program whose code does not mention us.

`opscope run` puts `bootstrap` on `PYTHONPATH`, `opentelemetry-instrument` loads `instrumentor`, and
vLLM and SGLang load their plugins. All lead to `activation`.
"""
