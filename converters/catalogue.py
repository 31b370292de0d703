"""The published files that have short names, with the figures that say what each needs before it is downloaded."""

from typing import NamedTuple

from converters.errors import Ds4jaxError


class Drafter(NamedTuple):
    source: str
    size_bytes: int
    is_measured: bool = False  # to pay on a GPU. No other comes unasked.


class Family(NamedTuple):
    """A model, whatever the types of its weights. Figures that depend on those are its default file's."""

    name: str
    default: str  # the quantisation that the name alone stands for
    architecture: str
    layers: int
    experts: int  # in a layer
    active: int  # of those, for a token
    pools: tuple[float, ...]  # when its experts stream: the size of each one's slots, over that of the mean expert
    active_weights: int  # that prefill multiplies a token by
    embedding_share: float  # of the dense bytes
    padding: float  # an expert's size in memory, over its size in the file
    state_bytes: tuple[int, int]  # of a sequence in bfloat16: for any context, and for each token of it
    scratch_bytes: int  # for each token of a chunk
    drafter: Drafter


class Entry(NamedTuple):
    family: Family
    quant: str
    source: str  # a hub id, with its first shard's name
    size_bytes: int
    expert_bytes: int
    table_bytes: int = 0

    @property
    def name(self) -> str:
        return self.family.name if self.quant == self.family.default else f"{self.family.name}:{self.quant}"

    @property
    def dense_bytes(self) -> int:
        return self.size_bytes - self.expert_bytes - self.table_bytes


FLASH = Family(
    "deepseek-v4-flash", "Q2", "deepseek4", layers=43, experts=256, active=6, pools=(1,),
    active_weights=12_740_000_000, embedding_share=0.12, padding=1, state_bytes=(20_570_000, 6880),
    scratch_bytes=278_528,
    drafter=Drafter("antirez/deepseek-v4-gguf:DeepSeek-V4-Flash-DSpark-support-0731.gguf", 5_989_114_272),
)  # fmt: skip
V41 = Family(
    "deepseek-v4.1-flash", "Q2", "deepseek41", layers=40, experts=384, active=6, pools=(1,),
    active_weights=15_469_000_000, embedding_share=0.132, padding=1.0099, state_bytes=(5_669_000, 3200),
    scratch_bytes=447_488,
    drafter=Drafter("unsloth/DeepSeek-V4.1-Flash-1017-GGUF:dspark-DeepSeek-V4.1-Flash-1017-Q8_0.gguf", 7_978_000_000),
)  # fmt: skip
QWEN = Family(
    "qwen3.8-flash-next", "IQ3_XXS", "qwen4exp", layers=48, experts=512, active=10, pools=(0.85, 1.03, 1.24),
    active_weights=6_036_000_000, embedding_share=0.07, padding=1.023, state_bytes=(142_800_000, 25_344),
    scratch_bytes=212_480,
    drafter=Drafter("unsloth/Qwen3.8-Flash-Next-GGUF:MTP/mtp-Qwen3.8-Flash-Next-shared-Q8_0.gguf", 2_786_568_256, True),
)  # fmt: skip

_FLASH = "antirez/deepseek-v4-gguf:DeepSeek-V4-Flash-{}-0731.gguf"
_Q2_REST = "AProjQ8-SExpQ8-OutQ8-chat-v2-imatrix"
_Q4_REST = "F16HC-F16Compressor-F16Indexer-Q8Attn-Q8Shared-Q8Out-chat-v2"
_MIXED = f"Layers37-42Q4KExperts-OtherExpertLayersIQ2XXSGateUp-Q2KDown-{_Q2_REST}-fixed"
_V41 = "antirez/deepseek-v4.1-flash-gguf:DeepSeek-V4.1-Flash-1017-IQ2_XXS-Q2_K-imatrix.gguf"
_ISTA = "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF:{0}/Qwen3.8-Flash-Next-GSQ-RCO-{0}-00001-of-00002.gguf"
_UNSLOTH = "unsloth/Qwen3.8-Flash-Next-GGUF:{0}/Qwen3.8-Flash-Next-{0}-00001-of-{1:05}.gguf"
_TABLE_IQ4_NL, _TABLE_Q8_0 = 28_800_138_240, 54_400_261_120

ENTRIES = (
    Entry(FLASH, "Q2", _FLASH.format(f"IQ2XXS-w2Q2K-{_Q2_REST}"), 86_720_111_488, 77_913_391_104),
    Entry(FLASH, "Q2-Q4", _FLASH.format(_MIXED), 97_591_747_456, 88_785_027_072),
    Entry(FLASH, "MXFP4", _FLASH.format(f"MXFP4Experts-{_Q4_REST}-mxfp4"), 155_976_458_848, 147_169_738_752),
    Entry(FLASH, "Q4", _FLASH.format(f"Q4KExperts-{_Q4_REST}-imatrix"), 164_633_502_592, 155_826_782_208),
    Entry(V41, "Q2", _V41, 365_713_686_528, 152_882_380_800, 202_758_032_400),
    *(
        Entry(QWEN, quant, _ISTA.format(quant), size_bytes, expert_bytes, _TABLE_IQ4_NL)
        for quant, size_bytes, expert_bytes in [
            ("Q2_0", 66_423_878_624, 34_000_000_000),
            ("IQ2_XS", 68_026_093_024, 35_500_000_000),
            ("IQ3_XXS", 75_839_998_528, 42_912_972_800),
            ("IQ3_S", 83_617_662_656, 50_300_000_000),
        ]
    ),
    *(
        Entry(QWEN, quant, _UNSLOTH.format(quant, shards), *sizes)
        for quant, shards, *sizes in [
            ("UD-IQ4_XS", 3, 93_682_584_224, 59_500_000_000, _TABLE_IQ4_NL),
            ("UD-Q4_K_XL", 4, 111_334_654_784, 77_000_000_000, _TABLE_IQ4_NL),
            ("UD-Q5_K_XL", 6, 158_286_406_650, 98_400_000_000, _TABLE_Q8_0),
            ("Q8_0", 6, 188_225_033_248, 128_300_000_000, _TABLE_Q8_0),
        ]
    ),
)


def find(name: str) -> Entry | None:
    """Reads `NAME` or `NAME:QUANT`, in either case. None means that it is no short name."""
    family, colon, quant = name.lower().partition(":")
    if not (entries := {entry.quant.lower(): entry for entry in ENTRIES if entry.family.name == family}):
        return None
    if not colon:
        return next(entry for entry in entries.values() if entry.name == family)
    if quant not in entries:
        choices = ", ".join(entry.quant for entry in entries.values())
        raise Ds4jaxError(f"{name}: no such quantisation is known; the choices are {choices}")
    return entries[quant]
