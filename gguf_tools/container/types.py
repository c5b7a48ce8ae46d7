"""ggml's tensor types. The `gguf` package lags llama.cpp, so the table is kept here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GgmlType:
    name: str
    id: int
    block: int  # weights in a block
    size: int  # bytes in a block
    f16_fields: tuple[int, ...] = ()  # where a block holds f16 scales
    file_type: int | None = None  # llama.cpp's `general.file_type` for a file that is mostly of this type

    def bytes_for(self, weights: int) -> int:
        return weights // self.block * self.size

    @property
    def is_quantized(self) -> bool:
        return self.block > 1 or self == F8_E4M3

    @property
    def is_fp4(self) -> bool:
        return self in (NVFP4, MXFP4)


F32 = GgmlType("F32", 0, 1, 4, file_type=0)
F16 = GgmlType("F16", 1, 1, 2, file_type=1)
Q4_0 = GgmlType("Q4_0", 2, 32, 18, (0,), 2)
Q4_1 = GgmlType("Q4_1", 3, 32, 20, (0, 2), 3)
Q5_0 = GgmlType("Q5_0", 6, 32, 22, (0,), 8)
Q5_1 = GgmlType("Q5_1", 7, 32, 24, (0, 2), 9)
Q8_0 = GgmlType("Q8_0", 8, 32, 34, (0,), 7)
Q8_1 = GgmlType("Q8_1", 9, 32, 36, (0, 2))
Q2_K = GgmlType("Q2_K", 10, 256, 84, (80, 82), 10)
Q3_K = GgmlType("Q3_K", 11, 256, 110, (108,), 12)
Q4_K = GgmlType("Q4_K", 12, 256, 144, (0, 2), 15)
Q5_K = GgmlType("Q5_K", 13, 256, 176, (0, 2), 17)
Q6_K = GgmlType("Q6_K", 14, 256, 210, (208,), 18)
Q8_K = GgmlType("Q8_K", 15, 256, 292)
IQ2_XXS = GgmlType("IQ2_XXS", 16, 256, 66, (0,), 19)
IQ2_XS = GgmlType("IQ2_XS", 17, 256, 74, (0,), 20)
IQ3_XXS = GgmlType("IQ3_XXS", 18, 256, 98, (0,), 23)
IQ1_S = GgmlType("IQ1_S", 19, 256, 50, (0,), 24)
IQ4_NL = GgmlType("IQ4_NL", 20, 32, 18, (0,), 25)
IQ3_S = GgmlType("IQ3_S", 21, 256, 110, (0,), 26)
IQ2_S = GgmlType("IQ2_S", 22, 256, 82, (0,), 28)
IQ4_XS = GgmlType("IQ4_XS", 23, 256, 136, (0,), 30)
I8 = GgmlType("I8", 24, 1, 1)
I16 = GgmlType("I16", 25, 1, 2)
I32 = GgmlType("I32", 26, 1, 4)
I64 = GgmlType("I64", 27, 1, 8)
F64 = GgmlType("F64", 28, 1, 8)
IQ1_M = GgmlType("IQ1_M", 29, 256, 56, file_type=31)
BF16 = GgmlType("BF16", 30, 1, 2, file_type=32)
TQ1_0 = GgmlType("TQ1_0", 34, 256, 54, (52,), 36)
TQ2_0 = GgmlType("TQ2_0", 35, 256, 66, (64,), 37)
MXFP4 = GgmlType("MXFP4", 39, 32, 17, file_type=38)
NVFP4 = GgmlType("NVFP4", 40, 64, 36, file_type=39)
Q1_0 = GgmlType("Q1_0", 41, 128, 18, (0,), 40)
Q2_0 = GgmlType("Q2_0", 42, 64, 18, (0,), 41)
F8_E4M3 = GgmlType("F8_E4M3", 43, 1, 1, file_type=42)

BY_NAME = {kind.name: kind for kind in list(globals().values()) if isinstance(kind, GgmlType)}
BY_ID = {kind.id: kind for kind in BY_NAME.values()}
