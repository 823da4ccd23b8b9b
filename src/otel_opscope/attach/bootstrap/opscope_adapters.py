"""For each library's module, ours whose `adapt(undo)` is called once that one has been loaded."""

ADAPTERS = {
    "torch": "otel_opscope.instrumentation.discovery",
    "transformers.generation.utils": "otel_opscope.attach.transformers_generate",
    "transformers.cli.serving.model_manager": "otel_opscope.attach.transformers_serve",
    "sentence_transformers": "otel_opscope.attach.sentence_transformers",
}
