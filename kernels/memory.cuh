// Streaming kernels: they write patterns, check them and copy. The bandwidth checks and the memory test use the
// same ones, so every byte that is timed is also compared. A block takes one contiguous piece, which keeps the
// blocks in flight on few DRAM pages; lengths are multiples of 16 bytes.
#pragma once

#include "common.cuh"

namespace memory {

// A block's threads, and the 16-byte vectors that each has in flight.
template <u32 kBlockThreads, u32 kThreadVectors> struct Shape {
    static constexpr u32 kThreads = kBlockThreads, kVectors = kThreadVectors, kBytes = kThreads * kVectors * 16;
};

using ReadShape = Shape<256, 4>;
using WriteShape = Shape<256, 2>;
using CopyShape = Shape<128, 1>;
using LinkShape = Shape<256, 2>;

template <u32 kKind> DEVICE u64 pattern_word(const Pattern& pattern, u64 offset) {
    const u64 address = pattern.origin + offset;
    if constexpr (kKind == kAddress) return address ^ pattern.invert;
    if constexpr (kKind == kConstant) return pattern.value ^ pattern.invert;
    if constexpr (kKind == kWalking) return 1ull << (address / 8 + pattern.value) % 64 ^ pattern.invert;
    // One round of mixing: a second would make the sweep wait for arithmetic.
    const u64 x = (address + pattern.value) * kGoldenRatio;
    return (x ^ x >> 32) * 0xbf58476d1ce4e5b9ull ^ pattern.invert;
}

// The reread tells a bad read from a bad stored value.
__device__ __noinline__ void report(Ledger* ledger, u64 address, u64 expected, u64 actual) {
    if (actual != expected) record_mismatch(ledger, {address, expected, actual, __ldcv(reinterpret_cast<u64*>(address))});
}

template <class S, bool kCheck, bool kWrite, u32 kKind> DEVICE void sweep_piece(const SweepArgs& args) {
    const u64 piece = static_cast<u64>(args.descending ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * S::kBytes;
    const auto offset = [&](u32 i) { return piece + (i * S::kThreads + threadIdx.x) * 16; };
    const auto vector = [&](u32 i) { return reinterpret_cast<ulonglong2*>(args.base + offset(i)); };
    if constexpr (kCheck) {
        Ledger* ledger = reinterpret_cast<Ledger*>(args.ledger);
        ulonglong2 found[S::kVectors];
        UNROLL for (u32 i = 0; i < S::kVectors; ++i)
            if (offset(i) < args.bytes) found[i] = __ldcg(vector(i));
        UNROLL for (u32 i = 0; i < S::kVectors; ++i) {
            const u64 x = pattern_word<kKind>(args.expect, offset(i)), y = pattern_word<kKind>(args.expect, offset(i) + 8);
            if (offset(i) < args.bytes && (found[i].x != x || found[i].y != y)) {
                report(ledger, args.base + offset(i), x, found[i].x);
                report(ledger, args.base + offset(i) + 8, y, found[i].y);
            }
        }
        if (threadIdx.x == 0) record_progress(ledger, min(args.bytes - piece, static_cast<u64>(S::kBytes)));
    }
    if constexpr (kWrite) {
        UNROLL for (u32 i = 0; i < S::kVectors; ++i)
            if (offset(i) < args.bytes)
                __stcg(vector(i), make_ulonglong2(pattern_word<kKind>(args.write, offset(i)),
                                                  pattern_word<kKind>(args.write, offset(i) + 8)));
    }
}

template <class S, bool kCheck, bool kWrite> DEVICE void sweep(const SweepArgs& args) {
    switch (kCheck ? args.expect.kind : args.write.kind) {
    case kAddress: return sweep_piece<S, kCheck, kWrite, kAddress>(args);
    case kConstant: return sweep_piece<S, kCheck, kWrite, kConstant>(args);
    case kWalking: return sweep_piece<S, kCheck, kWrite, kWalking>(args);
    default: return sweep_piece<S, kCheck, kWrite, kRandom>(args);
    }
}

template <class S> DEVICE void copy_piece(const CopyArgs& args, u64 piece) {
    const auto offset = [&](u32 i) { return piece * S::kBytes + (i * S::kThreads + threadIdx.x) * 16; };
    uint4 vectors[S::kVectors];
    UNROLL for (u32 i = 0; i < S::kVectors; ++i)
        if (offset(i) < args.bytes) vectors[i] = __ldcg(reinterpret_cast<const uint4*>(args.from + offset(i)));
    UNROLL for (u32 i = 0; i < S::kVectors; ++i)
        if (offset(i) < args.bytes) __stcg(reinterpret_cast<uint4*>(args.to + offset(i)), vectors[i]);
}

template <class S> DEVICE void copy(const CopyArgs& args) { copy_piece<S>(args, blockIdx.x); }

// For a grid of any size.
template <class S> DEVICE void strided_copy(const CopyArgs& args) {
    for (u64 piece = blockIdx.x; piece * S::kBytes < args.bytes; piece += gridDim.x) copy_piece<S>(args, piece);
}

} // namespace memory
