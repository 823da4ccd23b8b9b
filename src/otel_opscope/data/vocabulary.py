"""The bricks that we know by name, and how any other text becomes a label."""

OTHER_CATEGORY = "Other"
# Its bricks are functions whose time includes their callees', so they have no total or shares.
INCLUSIVE_CATEGORY = "InclusiveFunction"
FOLDED = "_other"
NO_STEP = "none"
COMPILING_BRICK = "Compilation"
TILE_LEVELS = ("macro", "midi", "micro")
CLOCKS = ("host", "device")
BOTTLENECKS = ("compute", "memory", "encode", "host", "unknown")
MAX_LABEL_LENGTH = 256

# category -> brick -> aliases
VOCABULARY: dict[str, dict[str, tuple[str, ...]]] = {
    "Norm": {"RmsNorm": (), "LayerNorm": (), "BatchNorm": (), "GroupNorm": ()},
    "Attention": {
        "QkvProjection": ("Qkv",),
        "RopeEmbedding": ("Rope",),
        "AttentionScore": (),
        "AttentionSoftmax": ("Softmax",),
        "AttentionOutput": (),
        "OutputProjection": ("OutProj",),
        "FusedAttention": (),
        "AttentionGlue": (),
        "KvCache": (),
    },
    "FFN": {
        "GateProjection": ("Gate",),
        "UpProjection": ("Up",),
        "Activation": ("SiLU", "GELU", "ReLU"),
        "DownProjection": ("Down",),
        "GateUpProjection": (),
        "MoeRouter": (),
        "MoeExperts": (),
    },
    "Sparse": {"SpMV": (), "SpMM": (), "FormatConvert": ()},
    "FFT": {"FFT1D": ("FFT",), "FFT2D": ()},
    "Solver": {"LUFactorize": ("LU",), "QRFactorize": ("QR",), "SVDCompute": ("SVD",)},
    OTHER_CATEGORY: {
        "Embedding": ("Embed",),
        "LmHead": ("Head",),
        "Sampling": ("Sample",),
        "Linear": (),
        "Conv": (),
        "Adapter": (),
        "Residual": (),
        "Collective": (),
        "Unattributed": (),
    },
}

_BRICKS = {
    spelling.lower(): (brick, category)
    for category, bricks in VOCABULARY.items()
    for brick, aliases in bricks.items()
    for spelling in (brick, *aliases)
}
_CATEGORIES = {category.lower(): category for category in VOCABULARY}


def identify_brick(name: str, category: str | None = None) -> tuple[str, str]:
    """A brick's own name and category, given any spelling of them."""
    brick, usual_category = _BRICKS.get(name.lower(), (name, OTHER_CATEGORY))
    if not category:
        return brick, usual_category
    return brick, _CATEGORIES.get(category.lower(), category)


def as_label(text: object, what: str, *, required: bool = False) -> str:
    """Text that every exporter can carry: valid UTF-8, of bounded length."""
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a str, not {type(text).__name__}")
    if required and not text:
        raise ValueError(f"{what} must not be empty")
    return text[:MAX_LABEL_LENGTH].encode(errors="backslashreplace").decode()[:MAX_LABEL_LENGTH]
