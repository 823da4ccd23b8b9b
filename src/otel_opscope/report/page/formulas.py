"""The formulas for FLOPs in words, which the page shows in an opened brick."""

from otel_opscope.ops.formulas import ELEMENTWISE_FLOPS
from otel_opscope.report.losses import PRODUCTS

_PRODUCT = "2·M·K·N for a product of M×K by K×N, and M·N more for a bias"  # noqa: RUF001
_PAIRS = "for each query-key pair that the mask allows, in each query head"
FORMULAS = {
    **dict.fromkeys((*sorted(PRODUCTS), "Adapter", "MoeRouter"), _PRODUCT),
    **{
        name: f"{flops} for each element"
        + (", and 1 more for each learned scale or shift" if name.endswith("Norm") else "")
        for name, flops in ELEMENTWISE_FLOPS.items()
    },
    "MoeExperts": "2 for each weight of an expert, for each token that is sent to it",
    "Conv": "2·M·K·N, with M output positions, K taps times input channels, and N output channels",
    "FusedAttention": f"2·(key size + value size) {_PAIRS}",
    "AttentionScore": f"2·(key size) {_PAIRS}",
    "AttentionOutput": f"2·(value size) {_PAIRS}",
    "Embedding": "none: it only reads the rows that it looks up",
    "KvCache": "none: it only reads and writes the new keys and values",
}
