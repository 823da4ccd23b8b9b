"""Names a block's linear layers. Widths and the order of use decide; names only break ties.

The patterns here are loose for that reason: `wo` may end attention or a feed-forward block. A
server's layers have no such evidence, so `served/layers.py` has a strict table of whole names.
"""

import re
from itertools import permutations
from typing import NamedTuple

from torch import nn

from otel_opscope.engines.torch.eager.bytecode import code_of
from otel_opscope.engines.torch.eager.layers import is_linear
from otel_opscope.engines.torch.eager.operands import linear_widths
from otel_opscope.engines.torch.tensors import child_or_self

_OUTPUT = re.compile(
    r"(o|wo|w_o|out|output|to_out|dense|o_[ab])(_?(proj|lin|net))?|(c_)?proj", re.I
)
_INPUT = re.compile(r"(^|_|^w)(q|k|v|kv|qkv|query|key|value)($|_)", re.I)
_GATE = re.compile("gate|w1$|wi_0$", re.I)
_DOWN = re.compile("down|w2$|wo$|fc2$", re.I)
_FEED_FORWARD = re.compile("mlp|ffn|feed_?forward|expert", re.I)
_SCAN = re.compile(r"(^|_)(cumsum|scan|ssm|recurrent|delta_rule)($|_)")


class Projection(NamedTuple):
    """A linear layer of a block, with its input and output widths."""

    name: str
    layer: nn.Module
    k: int
    n: int


def projections_of(block: nn.Module) -> list[Projection]:
    """Lists a block's linear layers in order of use, with any that is alone in a wrapper, as in
    BERT.
    """
    found = []
    for name, child in block.named_children():
        inner = [child] if is_linear(child) else _wrapped(child)
        if len(inner) == 1 and (widths := linear_widths(inner[0])):
            found.append(Projection(name, inner[0], *widths))
    used = code_of(block).names
    return sorted(found, key=lambda each: used.index(each.name) if each.name in used else len(used))


def _wrapped(wrapper: nn.Module) -> list[nn.Module]:
    if (base := child_or_self(wrapper, "base_layer")) is not wrapper:
        return [base] if is_linear(base) else []
    layers = (child_or_self(child, "base_layer") for child in wrapper.children())
    return list(filter(is_linear, layers))


def attention_names(found: list[Projection]) -> dict[nn.Module, str]:
    """Names each linear layer of a block that computes attention."""
    outputs = [each for each in found if _OUTPUT.fullmatch(each.name)]
    if not outputs and len(found) not in (1, 3):  # three are the query, key and value
        outputs = [each for each in found[-1:] if not _INPUT.search(each.name)]
    return {
        each.layer: "OutputProjection" if each in outputs else "QkvProjection" for each in found
    }


def query_groups(found: list[Projection]) -> tuple[int, int] | None:
    """The query's width, and how many of its heads share one key head."""
    names = attention_names(found)
    inputs = sorted(each.n for each in found if names[each.layer] == "QkvProjection")
    outputs = [each.k for each in found if names[each.layer] == "OutputProjection"]
    if len(inputs) == 3 and inputs[0] == inputs[1]:
        query, key = inputs[2], inputs[0]
    elif len(inputs) == len(outputs) == 1:
        query, key = outputs[0], (inputs[0] - outputs[0]) // 2
    else:
        return None
    return (query, query // key) if key > 0 and query % key == 0 else None


def feed_forward_names(block: nn.Module, found: list[Projection]) -> dict[nn.Module, str]:
    """Names a feed-forward block's layers. Empty unless some widen the input and one narrows it."""
    declared = bool(_FEED_FORWARD.search(type(block).__name__))
    if len(found) > 4 or is_mixer(block, found):
        return {}
    # With equal widths any could be the last, so try the one named so, then the latest defined.
    defined = list(block._modules)
    ends = sorted(found, key=lambda x: (not _DOWN.search(x.name), -defined.index(x.name)))
    for down in ends:
        others = [each for each in found if each is not down and each.k == down.n]
        pairs = permutations([each for each in others if each.n == down.k], 2)
        for gate, up in sorted(pairs, key=lambda pair: not _GATE.search(pair[0].name)):
            if declared or down.k != down.n:
                return _named(GateProjection=gate, UpProjection=up, DownProjection=down)
        for up in others:
            if up.n == 2 * down.k:
                return _named(GateUpProjection=up, DownProjection=down)
            in_order = defined.index(up.name) < defined.index(down.name)
            if up.n == down.k and (declared or (in_order and down.k > down.n)):
                return _named(UpProjection=up, DownProjection=down)
    return {}


def projection_named(name: str, holders: str, widens: bool | None) -> str:
    """Names a layer of an FX graph, where only the names of the classes round it are left."""
    if re.search("attention|attn", holders, re.I):
        return "OutputProjection" if _OUTPUT.fullmatch(name) else "QkvProjection"
    if widens is None or not (_FEED_FORWARD.search(holders) or re.search("Layer|Block", holders)):
        return "LmHead" if name == "lm_head" else "Linear"
    if _DOWN.search(name) or not widens:
        return "DownProjection"
    if _GATE.search(name):
        return "GateUpProjection" if "up" in name else "GateProjection"
    return "UpProjection"


def is_mixer(block: nn.Module, found: list[Projection]) -> bool:
    """Whether a block carries a state along the sequence between its projections, as Mamba does."""
    if len(found) < 2 or _FEED_FORWARD.search(type(block).__name__):
        return False
    # A convolution at the model's own width comes before or after a feed-forward block.
    outer = {found[0].k, found[-1].n}
    return any(map(_SCAN.search, code_of(block).names)) or any(
        isinstance(each, (nn.RNNBase, nn.RNNCellBase))
        or (isinstance(each, nn.Conv1d) and each.in_channels not in outer)
        for each in block.children()
    )


def names_its_inputs(found: list[Projection]) -> bool:
    return len(found) > 1 and any(_INPUT.search(each.name) for each in found)


def _named(**projections: Projection) -> dict[nn.Module, str]:
    return {projection.layer: brick for brick, projection in projections.items()}
