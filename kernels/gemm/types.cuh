// The element types. `In` and `Out` are stored, `Sum` is the accumulator of the fast kernels,
// and `Exact` is that of the reference.
#pragma once

#include "../common.cuh"

template <class I, class O, class S, class E> struct Element {
    using In = I;
    using Out = O;
    using Sum = S;
    using Exact = E;
    static DEVICE In from_real(double x) { return In(static_cast<float>(x)); }
};

struct Fp32 : Element<float, float, float, double> {};
struct Fp16 : Element<Half, Half, float, float> {};
struct Bf16 : Element<Bfloat16, Bfloat16, float, float> {};
struct E4m3 : Element<Float8E4m3, Bfloat16, float, float> {};
struct E5m2 : Element<Float8E5m2, Bfloat16, float, float> {};

struct Fp64 : Element<double, double, double, double> {
    static DEVICE In from_real(double x) { return x; }
};

// Tensor cores ignore the low 13 bits. Clearing them here lets every implementation see the same inputs.
struct Tf32 : Element<float, float, float, float> {
    static DEVICE In from_real(double x) {
        return __uint_as_float(__float_as_uint(static_cast<float>(x)) & 0xffffe000);
    }
};

struct Int8 : Element<signed char, int, int, int> {
    static DEVICE In from_real(double x) { return static_cast<In>(max(-128.0, min(127.0, floor(x * 256)))); }
};

// Two neighbouring sums as the words that are stored: one word of 16-bit outputs, two of 32, four of 64.
template <class Out, class Sum> DEVICE void pack_pair(Sum first, Sum second, u32* words) {
    if constexpr (sizeof(Out) == 2) {
        words[0] = pack_halves<Out>(first, second);
    } else {
        const Out pair[2] = {first, second};
        memcpy(words, pair, sizeof pair);
    }
}
