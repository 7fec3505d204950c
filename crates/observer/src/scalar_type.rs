//! The numbers of `c10::ScalarType`. They are in saved files, so they never change.

use tch_flops_report::Dtype;

const BYTE: i8 = 0;
const CHAR: i8 = 1;
const SHORT: i8 = 2;
const LONG: i8 = 4;
const HALF: i8 = 5;
const FLOAT: i8 = 6;
const DOUBLE: i8 = 7;
const COMPLEX_HALF: i8 = 8;
const COMPLEX_DOUBLE: i8 = 10;
const QINT8: i8 = 12;
const QUINT8: i8 = 13;
const QINT32: i8 = 14;
const BFLOAT16: i8 = 15;
const FLOAT8_E5M2: i8 = 23;
const FLOAT8_E4M3FNUZ: i8 = 26;
const UINT16: i8 = 27;
const UINT64: i8 = 29;
const FLOAT8_E8M0FNU: i8 = 44;
const FLOAT4_E2M1FN_X2: i8 = 45;

#[inline]
pub(crate) fn dtype(scalar_type: i8) -> Dtype {
    // The commonest is tested first, which spares it a jump through a table.
    if scalar_type == FLOAT { Dtype::Fp32 } else { any_dtype(scalar_type) }
}

#[cold]
fn any_dtype(scalar_type: i8) -> Dtype {
    match scalar_type {
        BYTE | CHAR | QINT8 | QUINT8 => Dtype::Int8,
        SHORT..=LONG | QINT32 | UINT16..=UINT64 => Dtype::Int,
        HALF => Dtype::Fp16,
        FLOAT => Dtype::Fp32,
        DOUBLE => Dtype::Fp64,
        COMPLEX_HALF..=COMPLEX_DOUBLE => Dtype::Complex,
        BFLOAT16 => Dtype::Bf16,
        FLOAT8_E5M2..=FLOAT8_E4M3FNUZ | FLOAT8_E8M0FNU => Dtype::Fp8,
        FLOAT4_E2M1FN_X2 => Dtype::Fp4,
        _ => Dtype::Other,
    }
}
