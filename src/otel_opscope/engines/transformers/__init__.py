"""Follows transformers' `generate`, pipelines, continuous batching and `transformers serve`."""
