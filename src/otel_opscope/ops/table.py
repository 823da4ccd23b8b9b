"""The one table that names and costs an op, whichever source saw it.

A source turns what it sees into an op's name and operands. `op_rule(name)` then gives the brick,
and the rule's `cost` the FLOPs and bytes. A source that has an op's arguments in order, as a trace
or a capture does, has `bind` name them. To teach every source an op, add a row to `_OPS`.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache, partial
from typing import Any, NamedTuple

from otel_opscope.data.vocabulary import OTHER_CATEGORY, as_label, identify_brick
from otel_opscope.ops import formulas
from otel_opscope.ops.formulas import Cost, Growing
from otel_opscope.ops.kernel_names import short_name
from otel_opscope.ops.name_words import brick_in, category_in
from otel_opscope.ops.operand import UNKNOWN, Operand

Formula = Callable[..., Cost | Growing | None]
GLUE_BRICK = "TensorGlue"
UNNAMED = "Unattributed"
# The arguments that are not operands, and those that gather several.
_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("causal", "transposed"), bool),
    **dict.fromkeys(("stride", "padding", "dilation", "terms"), list),
    "equation": str,
    "head_size": int,
    "out_dtype": int | str,
}
_GATHERED = ("learned", "others")


class Nesting(Enum):
    """How an op relates to the ops that a trace shows inside it."""

    WHOLE = auto()
    """Everything nested in it is its own work."""
    PLAIN = auto()
    """Ops nested in it are bricks of their own."""
    WRAPPER = auto()
    """It says nothing about the kernels below it, so it counts only on the host's clock."""


class Rule(NamedTuple):
    """What the table says of one op: its brick, and how to cost it."""

    brick: str
    category: str
    nesting: Nesting
    formula: Formula | None = None
    arguments: tuple[str, ...] = ()

    def cost(self, operands: Mapping[str, Any] | None) -> Cost | Growing | None:
        if not (self.formula and operands):
            return None
        for value in operands.values():
            if value is UNKNOWN or (type(value) is list and UNKNOWN in value):
                return None
        return self.formula(**operands)

    def bind(self, values: Sequence[object]) -> dict[str, Any] | None:
        """Names an op's arguments. None if one that the formula needs is missing."""
        bound: dict[str, Any] = {}
        for at, argument in enumerate(self.arguments):
            name, value = argument.rstrip("?"), values[at] if at < len(values) else None
            if name == "_":
                continue
            if not (value is UNKNOWN or isinstance(value, _SETTINGS.get(name, Operand))):
                if name == argument:
                    return None
            elif name in _GATHERED:
                bound.setdefault(name, []).append(value)
            else:
                bound[name] = value
        return bound

    def dtype(self, values: Sequence[object]) -> str:
        """What it computes in: its source's dtype. A scalar takes the other operand's."""
        if self.formula is formulas.float4_linear:
            return "float4"
        at = self.arguments.index("source") if "source" in self.arguments else 0
        flat = (
            each for value in values[at:] for each in (value if type(value) is list else [value])
        )
        operands = [each for each in flat if isinstance(each, Operand)]
        return min(operands, key=lambda each: not each.shape).dtype if operands else ""


def _by_element(brick: str, arguments: str = "source") -> tuple[str, Formula, str]:
    return brick, partial(formulas.elementwise, brick), arguments


def _linear(formula: Formula, arguments: str) -> tuple[str, Formula, str]:
    return "Linear", formula, arguments


def _attention(arguments: str) -> tuple[str, Formula, str]:
    return "FusedAttention", formulas.attention, f"source key value {arguments}"


_SDPA = "_scaled_dot_product"
_PACKED = formulas.packed_product
_CONVOLUTION = "source weight bias? stride padding dilation"
_GATED = "silu_and_mul gelu_and_mul gelu_tanh_and_mul"
_ROTATION = ("RopeEmbedding", formulas.rotation, "positions source key? head_size angles")
_ARITHMETIC = "add sub rsub mul div neg"
_ACTIVATIONS = "relu relu6 gelu silu mish elu leaky_relu hardswish hardtanh sigmoid tanh softplus"

# Namespace -> ops -> the brick (None for the op's own name), its formula, and which of the
# formula's parameters each argument is. `_` is not needed, and one with `?` may be left out.
_OPS: dict[str, dict[str, tuple[str | None, Formula | None, str]]] = {
    "aten::": {
        "linear": _linear(formulas.linear, "source weight bias?"),
        "mm matmul": _linear(formulas.product, "source right"),
        "addmm addmm_ _addmm_activation": _linear(formulas.product, "bias? source right"),
        "_int_mm": _linear(partial(formulas.product, out_dtype="int32"), "source right"),
        "_scaled_mm": _linear(formulas.product, "source right others? others? bias? _ out_dtype?"),
        "bmm": (None, formulas.product, "source right"),
        "baddbmm baddbmm_": (None, formulas.product, "bias? source right"),
        "einsum": (None, formulas.einsum, "equation terms"),
        "scaled_dot_product_attention": _attention("mask? _ causal"),
        f"{_SDPA}_flash_attention": _attention("_ causal"),
        f"{_SDPA}_flash_attention_for_cpu": _attention("_ causal mask?"),
        f"{_SDPA}_efficient_attention {_SDPA}_cudnn_attention": _attention("mask? _ _ causal"),
        "softmax _softmax _safe_softmax": _by_element("AttentionSoftmax"),
        "layer_norm native_layer_norm": _by_element("LayerNorm", "source _ learned? learned?"),
        "rms_norm _fused_rms_norm": _by_element("RmsNorm", "source _ learned?"),
        "group_norm": _by_element("GroupNorm", "source _ learned? learned?"),
        "native_group_norm": _by_element("GroupNorm", "source learned? learned?"),
        "batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm": _by_element(
            "BatchNorm", "source learned? learned? others? others?"
        ),
        f"{_ACTIVATIONS} {_ACTIVATIONS.replace(' ', '_ ')}_": _by_element("Activation"),
        "conv1d conv2d conv3d": ("Conv", formulas.convolution, _CONVOLUTION),
        "convolution _convolution": ("Conv", formulas.convolution, f"{_CONVOLUTION} transposed"),
        "embedding": ("Embedding", formulas.embedding, "source indices"),
        "embedding_bag _embedding_bag": (
            "Embedding",
            formulas.embedding_bag,
            "source indices offsets _ _ _ scales?",
        ),
        _ARITHMETIC: (None, formulas.arithmetic, "others? others?"),
        _ARITHMETIC.replace(" ", "_ ") + "_": (None, formulas.arithmetic, "updated others?"),
        "copy_": (None, formulas.copy, "out source"),
    },
    # vLLM's kernels and wrappers, and then SGLang's kernels.
    "_C::": {
        "cutlass_scaled_mm": _linear(formulas.product, "out source right others others bias?"),
        "cutlass_scaled_mm_azp": _linear(
            formulas.product, "out source right others others others others? bias?"
        ),
        "cutlass_scaled_fp4_mm": _linear(
            formulas.float4_linear, "out source weight others others others bias?"
        ),
        "marlin_gemm": _linear(_PACKED, "source _ weight bias? scales others? others?"),
        "machete_mm": _linear(
            _PACKED, "source weight _ out_dtype? others? others? _ others? others?"
        ),
        "awq_gemm": _linear(_PACKED, "source weight scales others"),
        "gptq_gemm": _linear(_PACKED, "source weight others scales"),
        "rms_norm rms_norm_static_fp8_quant": _by_element("RmsNorm", "out source learned?"),
        "fused_add_rms_norm": _by_element("RmsNorm", "source residual learned?"),
        "fused_add_rms_norm_static_fp8_quant": _by_element(
            "RmsNorm", "out source residual learned"
        ),
        _GATED: _by_element("Activation", "out source"),
        "rotary_embedding": _ROTATION,
    },
    "_C_cache_ops::": {
        "reshape_and_cache reshape_and_cache_flash": (
            "KvCache",
            formulas.cache_update,
            "others others cache",
        ),
    },
    "vllm::": {
        "marlin_gemm": _linear(_PACKED, "source weight bias? scales others? others?"),
        "cuda_flashinfer_bf16_gemm cuda_skinny_unquantized_gemm": _linear(
            formulas.linear, "source weight bias?"
        ),
    },
    "sgl_kernel::": {
        "fp8_scaled_mm int8_scaled_mm fp8_blockwise_scaled_mm": _linear(
            formulas.product, "source right others others out_dtype bias?"
        ),
        "rmsnorm gemma_rmsnorm": _by_element("RmsNorm", "out source learned"),
        "fused_add_rmsnorm gemma_fused_add_rmsnorm": _by_element(
            "RmsNorm", "source residual learned"
        ),
        _GATED: _by_element("Activation", "out source"),
        "rotary_embedding": _ROTATION,
    },
    "sglang::": {
        "bf16_gemm_dispatch": _linear(formulas.linear, "source weight bias?"),
        "fp8_blockwise_scaled_mm": _linear(formulas.product, "out source right others others"),
        "_run_activation_inplace": _by_element("Activation", "_ source out"),
        "store_cache": ("KvCache", formulas.cache_update, "others others cache"),
    },
    # What layers and functions do that ATen has no op for.
    "opscope::": {
        "activation": _by_element("Activation"),
        "rope": _by_element("RopeEmbedding"),
        "rope_from_table": _ROTATION,
        "cache_update": ("KvCache", formulas.cache_update, ""),
        "adapted_linear": _linear(formulas.adapted_linear, ""),
        "stacked_experts": ("MoeExperts", formulas.experts, ""),
        # A trace shows the ops inside these, or does not give the size of their result.
        "bilinear": ("Bilinear", formulas.bilinear, "source right weight bias?"),
        "recurrent": ("RNN", formulas.recurrent, ""),
        "encoder_layer": ("TransformerEncoderLayer", formulas.encoder_layer, ""),
        "pooling": ("Pooling", formulas.pooling, "source"),
        "resize": ("Interpolate", formulas.copy, "source"),
    },
}
# ATen's ops with no formula: the brick -> ops.
_ONLY_NAMED = {
    "Linear": "_scaled_mm_v2 _weight_int4pack_mm _weight_int8pack_mm mkldnn_linear",
    "MoeExperts": "_grouped_mm _scaled_grouped_mm",
    "FusedAttention": "_flash_attention_forward _efficient_attention_forward",
    "Conv": "cudnn_convolution miopen_convolution mkldnn_convolution"
    " conv_transpose1d conv_transpose2d conv_transpose3d",
    "Sampling": "multinomial",
    "SpMM": "_sparse_mm _sparse_addmm",
    "FormatConvert": "to_sparse to_sparse_csr to_dense",
    "FFT1D": "fft_fft fft_ifft fft_rfft fft_irfft",
    "FFT2D": "fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2",
    "LUFactorize": "linalg_lu linalg_lu_factor linalg_lu_factor_ex",
    "QRFactorize": "linalg_qr",
    "SVDCompute": "linalg_svd _linalg_svd",
    None: "mean sum pow cat argmax topk index index_select log_softmax where",
}
_OPS["aten::"] |= {names: (brick, None, "") for brick, names in _ONLY_NAMED.items()}
_ROWS = {
    namespace + name: row
    for namespace, rows in _OPS.items()
    for names, row in rows.items()
    for name in names.split()
}

# Views, allocations, and ops that only pass their work on.
_GLUE = re.compile(
    r"aten::(as_strided_?|_?(unsafe_)?view(_as)?|_?reshape(_alias|_as)?|t|transpose_?|permute"
    r"|numpy_T|mT|expand(_as)?|(un)?squeeze_?|(un)?flatten|slice|select|narrow|unbind|chunk"
    r"|split(_with_sizes)?|alias|detach_?|lift_fresh|(new_)?empty(_like|_strided)?|resize_|set_"
    r"|resolve_(conj|neg)|result_type|to|_to_copy|type_as|contiguous|clone|linear|matmul|einsum"
    r"|conv[123]d|dropout)|detach_?|autograd::engine::evaluate_function: .*"
)
_WRAPPERS = re.compile(r"Torch-Compiled Region|CompiledFunction|TorchDynamo|## |Python[A-Z]")

_COUNTER = re.compile(r"(?<=\w)_\d+$|: \d+(/\d*)?(_\d+)?$")
_LONGEST_NAME = 4096


@lru_cache(maxsize=1024)
def op_rule(name: str, *, taken_apart: bool = False) -> Rule:
    """Gives the rule for an op. One that has no row is named from the words in its name.

    With `taken_apart`, the source also sees the ops that this one passes its work to.
    """
    is_glue = _GLUE.fullmatch(name)
    if name in _ROWS and not (is_glue and taken_apart):
        brick, formula, arguments = _ROWS[name]
        return Rule(*identify_brick(brick or name), Nesting.WHOLE, formula, (*arguments.split(),))
    if is_glue:
        return Rule(GLUE_BRICK, OTHER_CATEGORY, Nesting.WRAPPER)
    own_name = as_label(_COUNTER.sub("", name), "name") or UNNAMED
    if _WRAPPERS.match(name):
        return Rule(own_name, OTHER_CATEGORY, Nesting.WRAPPER)
    brick = brick_in(name)
    # A library's op is what it is called. A fused or a backward op only has to do with that.
    is_that = "::" in name and not re.search(r"^aten::|backward|bwd", name, re.IGNORECASE)
    if brick and (is_that or brick == "Collective"):
        return Rule(*identify_brick(brick), Nesting.PLAIN)
    return Rule(own_name, category_in(name), Nesting.PLAIN)


def kernel_rule(name: str) -> Rule:
    """Gives the rule for a GPU kernel that no op claims. It has a name and no cost."""
    name = name[:_LONGEST_NAME]
    brick = as_label(_COUNTER.sub("", short_name(name)), "name") or UNNAMED
    # Its template's arguments name many things, so they count only if its own name says nothing.
    return Rule(brick, category_in(brick, name), Nesting.PLAIN)
