"""Element types, under one name each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    """`storage` names the dtype of the tensors, in torch and in TileLang; `spelling` is the instructions' name."""

    name: str
    storage: str
    spelling: str
    itemsize: int

    def __str__(self) -> str:
        return self.name


FP16 = DType("float16", "float16", "fp16", 2)
BF16 = DType("bfloat16", "bfloat16", "bf16", 2)
FP32 = DType("float32", "float32", "fp32", 4)
TF32 = DType("tf32", "float32", "tf32", 4)
INT8 = DType("int8", "int8", "int8", 1)
INT32 = DType("int32", "int32", "int32", 4)
E4M3 = DType("float8_e4m3fn", "float8_e4m3fn", "e4m3", 1)
E5M2 = DType("float8_e5m2", "float8_e5m2", "e5m2", 1)
E4M3FNUZ = DType("float8_e4m3fnuz", "float8_e4m3fnuz", "e4m3fnuz", 1)
E5M2FNUZ = DType("float8_e5m2fnuz", "float8_e5m2fnuz", "e5m2fnuz", 1)
FP8 = E4M3, E5M2, E4M3FNUZ, E5M2FNUZ

_ALL = (FP16, BF16, FP32, TF32, INT8, INT32, *FP8)
_BY_NAME = {name: dtype for dtype in _ALL for name in (dtype.name, dtype.spelling)} | {
    "f16": FP16,
    "half": FP16,
    "f32": FP32,
    "tfloat32": TF32,
    "custom[tfloat32]": TF32,
    "float8_e4m3": E4M3,
}


def as_dtype(dtype: object) -> DType:
    """Takes a string, a torch dtype or a TileLang dtype."""
    if isinstance(dtype, DType):
        return dtype
    if not isinstance(dtype, str) and type(dtype).__name__ != "dtype":
        raise TypeError(f"a dtype is a string, a torch dtype or a TileLang dtype, not {dtype!r}")
    name = str(dtype).removeprefix("torch.")
    if name not in _BY_NAME:
        raise ValueError(f"unsupported dtype {name!r}; use one of {', '.join(map(str, _ALL))}")
    return _BY_NAME[name]
