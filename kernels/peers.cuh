// Traffic between GPUs, through pointers into each other's memory. Lengths are multiples of 16 bytes.
#pragma once

#include "memory.cuh"

namespace peers {

// Enough bytes in flight to cover the round trip over NVLink.
using Shape = memory::Shape<256, 4>;

// Copies along every lane at once. The grid is a multiple of the lanes.
DEVICE void copy(const PeerArgs& args) {
    const u32 lane = blockIdx.x % args.lanes;
    const CopyArgs own = {args.to[lane], args.from[lane], args.bytes};
    for (u64 piece = blockIdx.x / args.lanes; piece * Shape::kBytes < args.bytes; piece += gridDim.x / args.lanes)
        memory::copy_piece<Shape>(own, piece);
}

// One GPU's share of an all-reduce: adds the floats of all sources in their order, and writes the sum to all targets.
DEVICE void sum(const PeerArgs& args) {
    const u64 stride = static_cast<u64>(gridDim.x) * Shape::kThreads * 16;
    for (u64 offset = (blockIdx.x * Shape::kThreads + threadIdx.x) * 16ull; offset < args.bytes; offset += stride) {
        float4 total = {};
        _Pragma("unroll 8") for (u32 lane = 0; lane < args.lanes; ++lane) {
            const float4 term = __ldcg(reinterpret_cast<const float4*>(args.from[lane] + offset));
            total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
        }
        for (u32 lane = 0; lane < args.lanes; ++lane) __stcg(reinterpret_cast<float4*>(args.to[lane] + offset), total);
    }
}

} // namespace peers
