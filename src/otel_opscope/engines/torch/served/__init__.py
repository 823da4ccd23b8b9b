"""Models that a server runs on packed batches, with vLLM's layers or SGLang's, which are alike."""
