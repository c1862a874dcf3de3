// The narrow floating-point types on AMD.
#pragma once

using Half = _Float16;
using Bfloat16 = __bf16;

// gfx942 has the FNUZ formats, whose bias is one more than OCP's and which have no negative zero. A value is always
// rounded as OCP would, which FNUZ holds exactly, so every GPU multiplies the same numbers. Only for magnitudes up to 1.
template <int kFractionBits> struct Float8 {
    static constexpr int kOcpBias = (1 << (6 - kFractionBits)) - 1, kShift = 23 - kFractionBits;
#ifdef __gfx942__
    static constexpr int kBias = kOcpBias + 1;
#else
    static constexpr int kBias = kOcpBias;
#endif

    u8 bits;

    static DEVICE float two_to(int exponent) { return __builtin_bit_cast(float, (127 + exponent) << 23); }

    DEVICE explicit Float8(float x) {
        const int exponent = (__builtin_bit_cast(int, x) >> 23 & 0xff) - 127;
        // Its last place is the spacing of the format here, so adding it rounds to nearest even.
        const float ballast = two_to((exponent > 1 - kOcpBias ? exponent : 1 - kOcpBias) + kShift);
        const float magnitude = __builtin_fabsf(x) + ballast - ballast;
        bits = __builtin_bit_cast(u32, magnitude * two_to(kBias - 127)) >> kShift | (x < 0 && magnitude != 0) << 7;
    }

    DEVICE explicit operator float() const {
        return __builtin_bit_cast(float, (bits & 0x80u) << 24 | (bits & 0x7fu) << kShift) * two_to(127 - kBias);
    }
};

using Float8E4m3 = Float8<3>;
using Float8E5m2 = Float8<2>;
