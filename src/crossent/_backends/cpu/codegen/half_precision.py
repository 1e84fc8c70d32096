"""Conversions between float32 and the 16-bit floats, which kernels load and store as integers."""

from crossent._backends.cpu.codegen.ir import F16, F32, I16, I32, VectorValue
from crossent._backends.cpu.target import has_feature


def decode_bfloat16(bits: VectorValue) -> VectorValue:
    return (bits.to_dtype(I32) << 16).bitcast(F32)


def encode_bfloat16(value: VectorValue) -> VectorValue:
    """Round to nearest, with ties to even. NaN is encoded separately: rounding could carry."""
    bits = value.bitcast(I32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return value.builder.where(value == value, rounded, 0x7FC0).to_dtype(I16)


def decode_float16(bits: VectorValue) -> VectorValue:
    # Without F16C, LLVM would call runtime library functions that the process may not have.
    if has_feature("f16c"):
        return bits.bitcast(F16).to_dtype(F32)
    extended = bits.to_dtype(I32)
    shifted = (extended & 0x7FFF) << 13
    # Multiplying by 2^(127 − 15) corrects the exponent bias, and also normalizes subnormals.
    finite = (shifted.bitcast(F32) * 2.0**112).to_dtype(F32).bitcast(I32)
    is_inf_or_nan = (extended & 0x7C00) == 0x7C00
    magnitude = bits.builder.where(is_inf_or_nan, shifted | 0x7F800000, finite)
    return (magnitude | (extended & -(2**31))).bitcast(F32)


def encode_float16(value: VectorValue) -> VectorValue:
    """Round to nearest, with ties to even."""
    if has_feature("f16c"):
        return value.to_dtype(F16).bitcast(I16)
    where, absolute = value.builder.where, value.builder.call_elementwise("llvm.fabs", value)
    # 65536 is encoded as infinity.
    bits = where(absolute > 65536.0, 65536.0, absolute).bitcast(I32)
    normal = (bits - (112 << 23) + (0xFFF + ((bits >> 13) & 1))) >> 13
    # Adding ½ rounds to a multiple of 2⁻²⁴, and leaves that multiple in the low mantissa bits.
    subnormal = (absolute + 0.5).bitcast(I32) - 0x3F000000
    magnitude = where(absolute < 2.0**-14, subnormal, where(absolute == absolute, normal, 0x7E00))
    return (magnitude | ((value.bitcast(I32) >> 16) & 0x8000)).to_dtype(I16)
