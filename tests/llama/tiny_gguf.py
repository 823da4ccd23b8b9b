"""Tiny models with random weights, written by llama.cpp's own `gguf` package."""

import pytest

LAYERS, WIDTH, WIDE, HEADS, KEY_HEADS, HEAD = 2, 64, 128, 4, 2, 16
VOCABULARY, EXPERTS, CHOSEN, WINDOW = 259, 8, 2, 16
QKV = WIDTH * (HEADS + 2 * KEY_HEADS) * HEAD
"""The weights of one layer's three projections."""
END, LETTERS = 2, range(3 + ord("a"), 3 + ord("z") + 1)


def q8_bytes(weights):
    return weights // 32 * 34


def write_model(path, family="llama", experts=0, seed=0, layers=LAYERS, **writer_options):
    """A family of `llama`, `gemma2`, which has a window, or `bert`. Matrices are Q8_0."""
    gguf, numpy = pytest.importorskip("gguf"), pytest.importorskip("numpy")
    writer, random = gguf.GGUFWriter(path, family, **writer_options), numpy.random.default_rng(seed)
    is_bert, q8 = family == "bert", gguf.GGMLQuantizationType.Q8_0
    key_heads = HEADS if is_bert else KEY_HEADS

    def matrix(name, *shape, is_quantised=True):
        values = random.normal(0, 0.3, shape).astype("float32")
        if name == "output":  # a server refuses to send bytes that are not UTF-8
            values[: LETTERS.start] = values[LETTERS.stop :] = 0
        if is_quantised:
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, q8), raw_dtype=q8)
        else:
            writer.add_tensor(f"{name}.weight", values)
        if is_bert and name.startswith("blk"):
            writer.add_tensor(f"{name}.bias", numpy.zeros(shape[0], "float32"))

    def norms(*names):
        for name in names:
            writer.add_tensor(f"{name}.weight", numpy.ones(WIDTH, "float32"))
            if is_bert:
                writer.add_tensor(f"{name}.bias", numpy.zeros(WIDTH, "float32"))

    writer.add_name("Tiny")
    writer.add_block_count(layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDE)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_add_space_prefix(False)
    writer.add_token_scores([0.0] * VOCABULARY)
    writer.add_token_types([2, 3, 3] + [6] * 256)
    matrix("token_embd", VOCABULARY, WIDTH)
    if is_bert:
        writer.add_layer_norm_eps(1e-5)
        writer.add_causal_attention(False)
        writer.add_pooling_type(gguf.PoolingType.MEAN)
        writer.add_token_type_count(2)
        matrix("token_types", 2, WIDTH, is_quantised=False)
        matrix("position_embd", 4096, WIDTH, is_quantised=False)
    norms("token_embd_norm" if is_bert else "output_norm")
    if family == "llama":
        matrix("output", VOCABULARY, WIDTH)
    if family == "gemma2":
        writer.add_sliding_window(WINDOW)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(CHOSEN)
    for block in (f"blk.{layer}." for layer in range(layers)):
        for name, heads in (("q", HEADS), ("k", key_heads), ("v", key_heads), ("output", HEADS)):
            matrix(f"{block}attn_{name}", heads * HEAD, WIDTH)
        names = ["attn_output_norm", "layer_output_norm"] if is_bert else ["attn_norm", "ffn_norm"]
        names += ["post_attention_norm", "post_ffw_norm"] * (family == "gemma2")
        norms(*(block + name for name in names))
        stack, suffix = ((experts,), "_exps") if experts else ((), "")
        if experts:
            matrix(f"{block}ffn_gate_inp", experts, WIDTH, is_quantised=False)
        for name in ("up",) if is_bert else ("gate", "up"):
            matrix(f"{block}ffn_{name}{suffix}", *stack, WIDE, WIDTH)
        matrix(f"{block}ffn_down{suffix}", *stack, WIDTH, WIDE)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
