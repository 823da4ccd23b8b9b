"""The table of engines: which of our modules to `install` once a library's module is imported."""

# These only make requests of the calls of a model, so `instrument` uses them too.
PIPELINES = {
    "transformers.pipelines.base": "otel_opscope.engines.transformers.pipelines",
    "diffusers.pipelines.pipeline_utils": "otel_opscope.engines.diffusers",
    "diffusers.modular_pipelines.modular_pipeline": "otel_opscope.engines.diffusers",
    "sentence_transformers": "otel_opscope.engines.sentence_transformers",
}
ENGINES = {
    "onnxruntime": "otel_opscope.engines.onnxruntime.sessions",
    "torch": "otel_opscope.engines.torch.discovery",
    "transformers.generation.utils": "otel_opscope.engines.transformers.engine",
    "transformers.cli.serving.model_manager": "otel_opscope.engines.transformers.serve",
    "llama_cpp": "otel_opscope.engines.llama_cpp.bindings",
    **PIPELINES,
}
# For a library's module and its class of model, ours that has `instrument` and `uninstrument`.
MODELS = {
    ("torch.nn", "Module"): "otel_opscope.engines.torch.models",
    ("onnxruntime", "InferenceSession"): "otel_opscope.engines.onnxruntime.sessions",
    ("llama_cpp", "Llama"): "otel_opscope.engines.llama_cpp.bindings",
}
