// The independent answer for a library's convolution: plain sums, one element to a thread.
#pragma once

#include "common.cuh"

namespace convolution {

constexpr u32 kThreads = 256;

template <class T> DEVICE void compare(const ConvolutionArgs& p) {
    const u32 out_side = (p.side + 2 * p.pad - p.window) / p.stride + 1;
    const u32 index = blockIdx.x * kThreads + threadIdx.x;
    if (index >= p.count) return;
    const auto at = [](u64 base, u32 element) { return static_cast<float>(reinterpret_cast<const T*>(base)[element]); };
    // The image's coordinate, or one past its edge if that falls in the padding.
    const auto source = [&](u32 out, u32 tap) { return min(out * p.stride + tap - p.pad, p.side); };
    const auto image = [&](u32 n, u32 y, u32 x, u32 c) { return at(p.image, ((n * p.side + y) * p.side + x) * p.channels + c); };
    const auto filter = [&](u32 k, u32 r, u32 s, u32 c) { return at(p.filter, ((k * p.window + r) * p.window + s) * p.channels + c); };
    const auto result = [&](u32 n, u32 y, u32 x, u32 k) { return at(p.result, ((n * out_side + y) * out_side + x) * p.filters + k); };

    const u32 depth = p.pass == kForwardPass ? p.filters : p.channels;
    const u32 side = p.pass == kForwardPass ? out_side : p.pass == kDataPass ? p.side : p.window;
    const u32 last = index % depth, x = index / depth % side, y = index / depth / side % side, first = index / depth / side / side;
    const u32 span = p.pass == kFilterPass ? out_side : p.window;
    const u32 terms = p.pass == kForwardPass ? p.channels : p.pass == kDataPass ? p.filters : p.batch;
    float expected = 0;
    for (u32 tap = 0; tap < span * span; ++tap) {
        const u32 r = tap / span, s = tap % span;
        float sum = 0;
        if (p.pass == kForwardPass && max(source(y, r), source(x, s)) < p.side) {
            _Pragma("unroll 2") for (u32 c = 0; c < terms; ++c) sum += image(first, source(y, r), source(x, s), c) * filter(last, r, s, c);
        } else if (p.pass == kFilterPass && max(source(r, y), source(s, x)) < p.side) {
            _Pragma("unroll 2") for (u32 n = 0; n < terms; ++n) sum += image(n, source(r, y), source(s, x), last) * result(n, r, s, first);
        } else if (p.pass == kDataPass) {
            const u32 row = (y + p.pad - r) / p.stride, column = (x + p.pad - s) / p.stride;
            if (max(row, column) >= out_side || source(row, r) != y || source(column, s) != x) continue;
            _Pragma("unroll 2") for (u32 k = 0; k < terms; ++k) sum += result(first, row, column, k) * filter(k, r, s, last);
        }
        expected += sum;
    }
    const float actual = at(p.pass == kForwardPass ? p.result : p.pass == kDataPass ? p.image : p.filter, index);
    Ledger* ledger = reinterpret_cast<Ledger*>(p.ledger);
    const auto bits = [](double value) { return static_cast<u64>(__double_as_longlong(value)); };
    if (!(fabsf(actual - expected) <= p.absolute + p.relative * fabsf(expected))) record_mismatch(ledger, {index, bits(expected), bits(actual)});
    if (threadIdx.x == 0) record_progress(ledger, min(kThreads, p.count - index));
}

} // namespace convolution
