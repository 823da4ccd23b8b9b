"""Peak arithmetic rates and memory bandwidth of common accelerators, as their makers state them.

Rates are dense matrix peaks, with a multiply-add counted as two operations. "float32" is plain
FP32, not TF32. Where a maker distinguishes, float16, bfloat16 and float8 accumulate in FP32, as
PyTorch does by default. A missing dtype means there is no confirmed figure, not that the part
cannot run it. Parts from before TF32 run it as FP32, and have that rate for it.

Some figures were taken from other projects that quote the makers' documents. The H20 has no entry,
because we found no maker's figures for it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True)
class DataSheet:
    """The published peaks of one whole device."""

    names: tuple[str, ...]  # exactly as torch.cuda.get_device_name() returns them
    bytes_per_second: float
    flops_per_second: Mapping[str, float]  # by dtype name; integer operations for "int8"
    source: str  # the maker's document


def _tera(**rates: float) -> Mapping[str, float]:
    # Read-only, because every caller gets the same rows and some rows share their rates.
    return MappingProxyType({dtype: rate * 1e12 for dtype, rate in rates.items()})


_A100 = _tera(float64=19.5, float32=19.5, tfloat32=156, float16=312, bfloat16=312, int8=624)

# "/ 2" marks a figure that the maker prints only with 2:4 sparsity, which doubles it.
# The H200 differs from the H100 in memory alone, so the two share their rates.
_HOPPER_SXM = _tera(
    float64=67,
    float32=67,
    tfloat32=989 / 2,
    float16=1979 / 2,
    bfloat16=1979 / 2,
    float8=3958 / 2,
    int8=3958 / 2,
)
_HOPPER_NVL = _tera(
    float64=60,
    float32=60,
    tfloat32=835 / 2,
    float16=1671 / 2,
    bfloat16=1671 / 2,
    float8=3341 / 2,
    int8=3341 / 2,
)

_NVL72 = {"float32": 80, "tfloat32": 1250, "float16": 2500, "bfloat16": 2500, "float8": 5000}

# The MI300X and MI325X differ in memory alone.
_CDNA3 = _tera(
    float64=163.4,
    float32=163.4,
    tfloat32=653.7,
    float16=1307.4,
    bfloat16=1307.4,
    float8=2614.9,
    int8=2614.9,
)

DATA_SHEETS: tuple[DataSheet, ...] = (
    DataSheet(
        names=("Tesla T4",),
        # NVIDIA quotes both 300 and 320 GB/s; the bus (256 bits at 10 Gbit/s) gives 320.
        bytes_per_second=320e9,
        flops_per_second=_tera(float32=8.1, tfloat32=8.1, float16=65, int8=130),
        source="NVIDIA T4 Tensor Core GPU product page",
    ),
    DataSheet(
        names=("Tesla V100-SXM2-16GB", "Tesla V100-SXM2-32GB"),
        bytes_per_second=900e9,
        flops_per_second=_tera(float64=7.8, float32=15.7, tfloat32=15.7, float16=125),
        source="NVIDIA V100 Tensor Core GPU datasheet",
    ),
    DataSheet(
        names=("Tesla V100-PCIE-16GB", "Tesla V100-PCIE-32GB"),
        bytes_per_second=900e9,
        flops_per_second=_tera(float64=7, float32=14, tfloat32=14, float16=112),
        source="NVIDIA V100 Tensor Core GPU datasheet",
    ),
    DataSheet(
        names=("NVIDIA A10",),
        bytes_per_second=600e9,
        flops_per_second=_tera(float32=31.2, tfloat32=62.5, float16=125, bfloat16=125, int8=250),
        source="NVIDIA A10 Tensor Core GPU datasheet",
    ),
    DataSheet(
        # The same memory as the A10, with slower tensor cores.
        names=("NVIDIA A10G",),
        bytes_per_second=600e9,
        flops_per_second=_tera(float32=35, tfloat32=35, float16=70, bfloat16=70),
        source="NVIDIA A10G Tensor Core GPU datasheet",
    ),
    DataSheet(
        names=("NVIDIA A30",),
        bytes_per_second=933e9,
        flops_per_second=_tera(float32=10.3, tfloat32=82, float16=165, bfloat16=165, int8=330),
        source="NVIDIA A30 Tensor Core GPU datasheet",
    ),
    DataSheet(
        names=("NVIDIA A40",),
        bytes_per_second=696e9,
        flops_per_second=_tera(
            float32=37.4, tfloat32=74.8, float16=149.7, bfloat16=149.7, int8=299.3
        ),
        source="NVIDIA A40 datasheet",
    ),
    DataSheet(
        names=("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"),
        bytes_per_second=1555e9,
        flops_per_second=_A100,
        source="NVIDIA A100 Tensor Core GPU datasheet",
    ),
    DataSheet(
        names=("NVIDIA A100-SXM4-80GB",),
        bytes_per_second=2039e9,
        flops_per_second=_A100,
        source="NVIDIA A100 Tensor Core GPU datasheet",
    ),
    DataSheet(
        names=("NVIDIA A100 80GB PCIe",),
        bytes_per_second=1935e9,
        flops_per_second=_A100,
        source="NVIDIA A100 Tensor Core GPU datasheet",
    ),
    DataSheet(
        names=("NVIDIA L4",),
        bytes_per_second=300e9,
        flops_per_second=_tera(
            float32=30.3,
            tfloat32=120 / 2,
            float16=242 / 2,
            bfloat16=242 / 2,
            float8=485 / 2,
            int8=485 / 2,
        ),
        source="NVIDIA L4 Tensor Core GPU datasheet",
    ),
    DataSheet(
        names=("NVIDIA L40",),
        bytes_per_second=864e9,
        # Half the L40S's tensor rates on the same chip: that is what NVIDIA states as dense.
        flops_per_second=_tera(
            float32=90.5, tfloat32=90.5, float16=181.05, bfloat16=181.05, float8=362, int8=362
        ),
        source="NVIDIA L40 datasheet",
    ),
    DataSheet(
        names=("NVIDIA L40S",),
        bytes_per_second=864e9,
        flops_per_second=_tera(
            float32=91.6, tfloat32=183, float16=362.05, bfloat16=362.05, float8=733, int8=733
        ),
        source="NVIDIA L40S datasheet",
    ),
    DataSheet(
        # The SXM part. A bare "NVIDIA H100" is another board, with different memory.
        names=("NVIDIA H100 80GB HBM3",),
        bytes_per_second=3350e9,
        flops_per_second=_HOPPER_SXM,
        source="NVIDIA H100 Tensor Core GPU datasheet",
    ),
    DataSheet(
        names=("NVIDIA H100 PCIe",),
        bytes_per_second=2000e9,
        flops_per_second=_tera(
            float64=51,
            float32=51,
            tfloat32=756 / 2,
            float16=1513 / 2,
            bfloat16=1513 / 2,
            float8=3026 / 2,
            int8=3026 / 2,
        ),
        source="NVIDIA H100 Tensor Core GPU datasheet",
    ),
    DataSheet(
        names=("NVIDIA H100 NVL",),
        bytes_per_second=3900e9,
        flops_per_second=_HOPPER_NVL,
        source="NVIDIA H100 Tensor Core GPU datasheet",
    ),
    DataSheet(
        names=("NVIDIA H200",),
        bytes_per_second=4800e9,
        flops_per_second=_HOPPER_SXM,
        source="NVIDIA H200 Tensor Core GPU datasheet",
    ),
    DataSheet(
        names=("NVIDIA H200 NVL",),
        bytes_per_second=4800e9,
        flops_per_second=_HOPPER_NVL,
        source="NVIDIA H200 Tensor Core GPU datasheet",
    ),
    DataSheet(
        # The H100 SXM, but for FP64 and its links.
        names=("NVIDIA H800",),
        bytes_per_second=3350e9,
        flops_per_second=MappingProxyType(
            {dtype: rate for dtype, rate in _HOPPER_SXM.items() if dtype != "float64"}
        ),
        source="NVIDIA H800 Tensor Core GPU datasheet",
    ),
    DataSheet(
        # These are named for their CPU's memory. The GPU has 96 GB of HBM3.
        names=("NVIDIA GH200 120GB", "NVIDIA GH200 480GB"),
        bytes_per_second=4000e9,
        flops_per_second=_HOPPER_SXM,
        source="NVIDIA GH200 Grace Hopper Superchip datasheet",
    ),
    DataSheet(
        names=("NVIDIA GH200 144G HBM3e",),
        bytes_per_second=4900e9,
        flops_per_second=_HOPPER_SXM,
        source="NVIDIA GH200 Grace Hopper Superchip datasheet",
    ),
    DataSheet(
        names=("NVIDIA B200",),
        # The per-GPU figure; NVIDIA's system pages imply a rounder 8 TB/s.
        bytes_per_second=7700e9,
        flops_per_second=_tera(
            float64=37,
            float32=75,
            tfloat32=2200 / 2,
            float16=4500 / 2,
            bfloat16=4500 / 2,
            float8=9000 / 2,
            int8=9000 / 2,
            float4=18000 / 2,
        ),
        source="NVIDIA Blackwell datasheet (HGX B200)",
    ),
    DataSheet(
        names=("NVIDIA GB200",),
        bytes_per_second=8000e9,
        flops_per_second=_tera(float64=40, **_NVL72, int8=10000 / 2, float4=20000 / 2),
        source="NVIDIA Blackwell datasheet (GB200 NVL72)",
    ),
    # No INT8 for Blackwell Ultra: the figures quoted for it differ thirtyfold.
    DataSheet(
        names=("NVIDIA B300 SXM6 AC",),
        bytes_per_second=7700e9,
        flops_per_second=_tera(
            float32=75, tfloat32=1100, float16=2250, bfloat16=2250, float8=4500, float4=14000
        ),
        source="NVIDIA Blackwell Ultra datasheet (HGX B300)",
    ),
    DataSheet(
        names=("NVIDIA GB300",),
        bytes_per_second=8000e9,
        flops_per_second=_tera(**_NVL72, float4=15000),
        source="NVIDIA Blackwell Ultra datasheet (GB300 NVL72)",
    ),
    # GeForce parts accumulate in FP32 at half the rate that is usually advertised for them.
    DataSheet(
        names=("NVIDIA GeForce RTX 3090",),
        bytes_per_second=936e9,
        flops_per_second=_tera(float32=35.6, tfloat32=35.6, float16=71, bfloat16=71, int8=284),
        source="NVIDIA Ampere GA102 GPU Architecture whitepaper",
    ),
    DataSheet(
        names=("NVIDIA GeForce RTX 4090",),
        bytes_per_second=1008e9,
        # Editions before 2.02 gave twice this float8 rate, which NVIDIA then corrected.
        flops_per_second=_tera(
            float32=82.6, tfloat32=82.6, float16=165.2, bfloat16=165.2, float8=330.3, int8=660.6
        ),
        source="NVIDIA Ada GPU Architecture whitepaper",
    ),
    DataSheet(
        names=("NVIDIA GeForce RTX 5090",),
        bytes_per_second=1792e9,
        flops_per_second=_tera(
            float32=104.8, tfloat32=104.8, float16=209.5, bfloat16=209.5, float8=419, int8=838
        ),
        source="NVIDIA RTX Blackwell GPU Architecture whitepaper",
    ),
    DataSheet(
        names=("NVIDIA RTX A6000",),
        bytes_per_second=768e9,
        flops_per_second=_tera(
            float32=38.7, tfloat32=77.4, float16=154.8, bfloat16=154.8, int8=309.7
        ),
        source="NVIDIA Ampere GA102 GPU Architecture whitepaper",
    ),
    DataSheet(
        names=("NVIDIA RTX 6000 Ada Generation",),
        bytes_per_second=960e9,
        flops_per_second=_tera(float32=91.1, float16=364.2, bfloat16=364.2, float8=728.5),
        source="NVIDIA Ada Lovelace Professional GPU Architecture whitepaper",
    ),
    DataSheet(
        names=("NVIDIA RTX PRO 6000 Blackwell Workstation Edition",),
        bytes_per_second=1792e9,
        flops_per_second=_tera(
            float32=125, float16=503.8, bfloat16=503.8, float8=1007.6, float4=2015.2
        ),
        source="NVIDIA RTX PRO 6000 Blackwell Workstation Edition datasheet",
    ),
    DataSheet(
        names=("NVIDIA RTX PRO 6000 Blackwell Server Edition",),
        bytes_per_second=1597e9,
        flops_per_second=_tera(
            float32=120, float16=1000 / 2, bfloat16=1000 / 2, float8=2000 / 2, float4=4000 / 2
        ),
        source="NVIDIA RTX PRO 6000 Blackwell Server Edition product page",
    ),
    # No MI250 or MI250X: they can report one name, and each torch device is half of the card.
    DataSheet(
        names=("AMD Instinct MI210",),
        bytes_per_second=1600e9,
        # The matrix cores run true FP32 and FP64, at twice the vector rate.
        flops_per_second=_tera(float64=45.3, float32=45.3, float16=181, bfloat16=181, int8=181),
        source="AMD Instinct MI210 Accelerator brochure",
    ),
    # The parts below can be split into several devices. The figures are for an unsplit one.
    DataSheet(
        names=("AMD Instinct MI300X",),
        bytes_per_second=5300e9,
        flops_per_second=_CDNA3,
        source="AMD Instinct MI300X Accelerator data sheet",
    ),
    DataSheet(
        names=("AMD Instinct MI325X",),
        bytes_per_second=6000e9,
        flops_per_second=_CDNA3,
        source="AMD Instinct MI325X Accelerator data sheet",
    ),
    DataSheet(
        names=("AMD Instinct MI355X",),
        bytes_per_second=8000e9,
        flops_per_second=_tera(
            float64=78.6, float32=157.3, float16=2516.6, bfloat16=2516.6, float8=5033.2, int8=5033.2
        ),
        source="AMD Instinct MI355X GPU brochure",
    ),
)

# In GiB. Parts whose GDDR has error correction on by default give up a sixteenth to it.
_MEMORY = {
    15: ("Tesla T4",),
    16: ("Tesla V100-SXM2-16GB", "Tesla V100-PCIE-16GB"),
    22.5: ("NVIDIA A10", "NVIDIA A10G", "NVIDIA L4"),
    24: ("NVIDIA A30", "NVIDIA GeForce RTX 3090", "NVIDIA GeForce RTX 4090"),
    32: ("Tesla V100-SXM2-32GB", "Tesla V100-PCIE-32GB", "NVIDIA GeForce RTX 5090"),
    40: ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"),
    45: ("NVIDIA A40", "NVIDIA L40", "NVIDIA L40S"),
    48: ("NVIDIA RTX A6000", "NVIDIA RTX 6000 Ada Generation"),
    64: ("AMD Instinct MI210",),
    80: (
        *("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"),
        *("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H800"),
    ),
    94: ("NVIDIA H100 NVL",),
    96: (
        *("NVIDIA GH200 120GB", "NVIDIA GH200 480GB"),
        "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition",
    ),
    141: ("NVIDIA H200", "NVIDIA H200 NVL"),
    144: ("NVIDIA GH200 144G HBM3e",),
    180: ("NVIDIA B200",),
    186: ("NVIDIA GB200",),
    192: ("AMD Instinct MI300X",),
    256: ("AMD Instinct MI325X",),
    270: ("NVIDIA B300 SXM6 AC",),
    279: ("NVIDIA GB300",),
    288: ("AMD Instinct MI355X",),
}
_BY_NAME = {name: sheet for sheet in DATA_SHEETS for name in sheet.names}


def find_data_sheet(device_name: str) -> DataSheet | None:
    """Return the data sheet for exactly this device name, or None.

    A similar name is not enough: MIG slices, virtual GPUs and laptop parts are named after a
    full card but have a fraction of its peaks.
    """
    return _BY_NAME.get(device_name)


def memory_bytes(device_name: str) -> int | None:
    sizes = (size for size, names in _MEMORY.items() if device_name in names)
    return next((int(size * 2**30) for size in sizes), None)
