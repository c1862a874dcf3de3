// The persistent split-K GEMM, for outputs too small to give every SM a tile. Eight blocks each take an eighth of
// a tile's K and leave their sums in L2. Each then adds up an eighth of the columns, always in the order of the
// slices, and applies the row-wise scales.
//
// Blocks wait for each other, so the grid must be resident all at once and hold whole groups of slices.
#pragma once

#include "../gemm/tile.cuh"
#include "pipeline.cuh"

namespace hopper {

constexpr u32 kSlices = 8, kPieceColumns = kTileColumns / kSlices, kPieceSums = kSums / kSlices;

// The same warp of the eight blocks meets here. The counter only grows, so no launch has to reset it.
DEVICE void meet(u32* counter) {
    __syncwarp();
    if (lane_id() == 0) {
        u32 seen;
        asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(seen) : "l"(counter) : "memory");
        const u32 round = seen++ / kSlices;
        while (seen / kSlices == round)
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    }
    __syncwarp();
}

// Where one warp of one tile exchanges its sums: a counter, then [piece][slice][vector][lane].
struct Exchange {
    static constexpr u32 kVectors = kPieceSums / 4, kBytes = 128 + kSlices * kSlices * kVectors * 32 * 16;
    u8* base;

    DEVICE u32* counter() const { return reinterpret_cast<u32*>(base); }
    DEVICE float4* at(u32 piece, u32 slice, u32 vector) const {
        return reinterpret_cast<float4*>(base + 128) + ((piece * kSlices + slice) * kVectors + vector) * 32 + lane_id();
    }
};

#ifndef PACKED
DEVICE void add_slices(const Exchange& exchange, u32 slice, const float (&sums)[kSums], float (&total)[kPieceSums]) {
    UNROLL for (u32 i = 0; i < kSums / 4; ++i)
        __stcg(exchange.at(i / Exchange::kVectors, slice, i % Exchange::kVectors),
               make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]));
    meet(exchange.counter());
    float4 parts[kSlices][Exchange::kVectors];
    UNROLL for (u32 from = 0; from < kSlices; ++from)
        UNROLL for (u32 v = 0; v < Exchange::kVectors; ++v) parts[from][v] = __ldcg(exchange.at(slice, from, v));
    UNROLL for (u32 from = 0; from < kSlices; ++from) {
        UNROLL for (u32 v = 0; v < Exchange::kVectors; ++v) {
            total[4 * v] += parts[from][v].x;
            total[4 * v + 1] += parts[from][v].y;
            total[4 * v + 2] += parts[from][v].z;
            total[4 * v + 3] += parts[from][v].w;
        }
    }
}
#else
DEVICE void add_slices(const Exchange& exchange, u32 slice, const float (&sums)[kSums], float (&total)[kPieceSums]) {
    UNROLL for (u32 i = 0; i < kSums / 8; ++i) {
        u32 w[4];
        UNROLL for (int j = 0; j < 4; ++j) pack_pair<__half>(sums[8 * i + 2 * j], sums[8 * i + 2 * j + 1], w + j);
        __stcg((uint4*)exchange.at(i / 2, slice, i % 2), make_uint4(w[0], w[1], w[2], w[3]));
    }
    meet(exchange.counter());
    uint4 parts[kSlices][2];
    UNROLL for (u32 from = 0; from < kSlices; ++from)
        UNROLL for (u32 v = 0; v < 2; ++v) parts[from][v] = __ldcg((uint4*)exchange.at(slice, from, v));
    UNROLL for (u32 from = 0; from < kSlices; ++from) {
        __half h[16];
        memcpy(h, parts[from], 32);
        UNROLL for (u32 v = 0; v < 16; ++v) total[v] += (float)h[v];
    }
}
#endif

// A thread's share of a piece lies in rows `row` and `row + 8`, at columns `column + 8 * i` and the next.
struct PieceScales {
    float a[2], b[kPieceSums / 2];

    DEVICE PieceScales(const Matrices& p, u32 row, u32 column) {
        const float *a_scale = reinterpret_cast<const float*>(p.a_scale), *b_scale = reinterpret_cast<const float*>(p.b_scale);
        UNROLL for (u32 i = 0; i < 2; ++i) a[i] = a_scale ? a_scale[row + 8 * i] : 1.0f;
        UNROLL for (u32 i = 0; i < kPieceSums / 2; ++i) b[i] = a_scale ? b_scale[column + i / 2 * 8 + i % 2] : 1.0f;
    }

    DEVICE float of(u32 sum) const { return a[sum / 2 % 2] * b[sum / 4 * 2 + sum % 2]; }
};

template <class T> DEVICE void split_gemm(const GemmArgs& args) {
    Pipeline pipeline(args);
    const Matrices& p = args.matrices;
    const u32 rows = p.m / (kCluster * kTileRows), columns = p.n / kTileColumns, steps = p.k_bytes / kStepBytes;
    const u32 groups = gridDim.x / (kCluster * kSlices), pairs = rows * columns * p.batch;
    const u32 cluster = (blockIdx.x / kCluster + args.rotation) % (groups * kSlices), slice = cluster / groups;
    const u32 first_step = steps * slice / kSlices, end_step = steps * (slice + 1) / kSlices;
    const auto place = [&](u32 pair) {
        return TilePlace{pair / columns * kCluster + blockIdx.x % kCluster, pair % columns, pair / columns / rows};
    };

    const u32 warp = warp_id();
    if (warp >= kMathWarps) {
        Pipeline::become_loader();
        if (threadIdx.x == kMathWarps * 32) {
            for (u32 pair = cluster % groups; pair < pairs; pair += groups) {
                const TilePlace tile = place(pair);
                const u32 b_row = tile.matrix * p.n + tile.column * kTileColumns;
                for (u32 step = first_step; step < end_step; ++step) pipeline.load(args, tile.row * kTileRows, b_row, step);
            }
            pipeline.drain();
        }
    } else {
        Pipeline::become_multiplier();
        for (u32 pair = cluster % groups; pair < pairs; pair += groups) {
            const TilePlace tile = place(pair);
            const u32 index = tile.row * columns + tile.column;
            const u32 row_in_tile = warp * 16 + lane_id() / 4, row = tile.row * kTileRows + row_in_tile;
            const u32 column = tile.column * kTileColumns + slice * kPieceColumns + lane_id() % 4 * 2;
            const PieceScales scales(p, row, tile.matrix * p.n + column);

            float sums[kSums], total[kPieceSums] = {};
            pipeline.multiply<T>(sums, warp, end_step - first_step);
            const u64 exchange = args.scratch + static_cast<u64>(index * kMathWarps + warp) * Exchange::kBytes;
            add_slices({reinterpret_cast<u8*>(exchange)}, slice, sums, total);

            u32 words[kPieceSums / 2];
            UNROLL for (u32 i = 0; i < kPieceSums; i += 2)
                pack_pair<typename T::Out>(total[i] * scales.of(i), total[i + 1] * scales.of(i + 1), words + i / 2);
            Digest digest = tile_digest(args, index * kSlices + slice);
            digest.add(0, words, [&](int i) { return make_uint2(row_in_tile + i % 2 * 8, i / 2 * 4 + lane_id() % 4); });
            u32* out = reinterpret_cast<u32*>(p.c) + (static_cast<u64>(row) * p.n + column) / 2;
            UNROLL for (u32 i = 0; i < kPieceSums / 2; ++i) out[i % 2 * 8 * (p.n / 2) + i / 2 * 4] = words[i];
            digest.publish();
        }
    }
}

} // namespace hopper
