// The persistent split-K GEMM, for outputs too small to give every SM a tile. Eight blocks each take an eighth of
// a tile's K and pass their sums on through L2. Each then adds up an eighth of the columns, always in the same
// order, and applies the row-wise scales.
//
// Blocks wait for each other, so the grid must be resident all at once and hold whole groups of slices.
#pragma once

#include "../gemm/tile.cuh"
#include "pipeline.cuh"

namespace hopper {

constexpr u32 kSlices = 8, kPieceColumns = kTileColumns / kSlices, kPieceSums = kSums / kSlices;

// Where the same warp of a tile's eight blocks exchange their sums, as [piece][slice][vector][lane].
//
// A vector holds eight sums in FP16, which rounds them less than the FP8 tensor cores already have. Its lowest bit
// is a flag that changes with every launch, so the data shows its own arrival and needs no fence.
class Exchange {
    static constexpr u32 kVectors = kPieceSums / 8;
    uint4* const vectors;
    const u32 own, flag;

    DEVICE uint4* at(u32 piece, u32 slice, u32 vector) const {
        return vectors + ((piece * kSlices + slice) * kVectors + vector) * 32 + lane_id();
    }

    DEVICE bool is_stale(u32 first_word) const { return (first_word ^ flag) & 1; }

    DEVICE void send(uint4* to, const float* sums) const {
        u32 words[4];
        UNROLL for (int i = 0; i < 4; ++i) pack_pair<__half>(sums[2 * i], sums[2 * i + 1], words + i);
        asm volatile("{ .reg .b128 v; mov.b128 v, {%1, %2, %3, %4}; st.relaxed.gpu.global.b128 [%0], v; }" ::"l"(to),
                     "r"(words[0] & ~1u | flag), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    }

    DEVICE void refresh(uint4& v, const uint4* from) const {
        asm volatile("{ .reg .pred stale; .reg .b128 v; setp.ne.u32 stale, %5, 0; mov.b128 v, {%0, %1, %2, %3};"
                     "@stale ld.relaxed.gpu.global.b128 v, [%4]; mov.b128 {%0, %1, %2, %3}, v; }"
                     : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(from), "r"(static_cast<u32>(is_stale(v.x))));
    }

    // Watches only the last vector of each sender. Polling them all would hold up the stores that it waits for.
    DEVICE void await_senders() const {
        const u32 sender = lane_id() % kSlices;
        uint4 last = {sender == own ? flag : ~flag};
        do refresh(last, at(own, sender, kVectors - 1) - lane_id() + 31);
        while (__any_sync(~0u, is_stale(last.x)));
    }

  public:
    // The host zeroes the scratch, and steps the rotation by one from 1.
    DEVICE Exchange(const GemmArgs& args, u32 index, u32 slice)
        : vectors(reinterpret_cast<uint4*>(args.scratch) + static_cast<u64>(index) * kSlices * kSlices * kVectors * 32),
          own(slice), flag(args.rotation % 2) {}

    DEVICE void add_slices(const float (&sums)[kSums], float (&total)[kPieceSums]) const {
        UNROLL for (u32 piece = 0; piece < kSlices; ++piece) {
            const float* first = sums + piece * kPieceSums;
            if (piece == own) {
                // Written as a plain copy, this becomes an index at run time, and the sums leave their registers.
                UNROLL for (u32 i = 0; i < kPieceSums; ++i) asm volatile("mov.f32 %0, %1;" : "=f"(total[i]) : "f"(first[i]));
            } else {
                UNROLL for (u32 v = 0; v < kVectors; ++v) send(at(piece, own, v), first + 8 * v);
            }
        }
        await_senders();

        constexpr u32 kParts = (kSlices - 1) * kVectors;
        uint4 parts[kParts];
        UNROLL for (u32 i = 0; i < kParts; ++i) parts[i] = {~flag};
        for (bool missing = true; __any_sync(~0u, missing);) {
            UNROLL for (u32 i = 0; i < kParts; ++i) refresh(parts[i], at(own, (own + 1 + i / kVectors) % kSlices, i % kVectors));
            missing = false;
            UNROLL for (u32 i = 0; i < kParts; ++i) missing |= is_stale(parts[i].x);
        }
        UNROLL for (u32 i = 0; i < kParts; ++i) {
            __half halves[8];
            parts[i].x &= ~1u;
            memcpy(halves, &parts[i], sizeof halves);
            UNROLL for (u32 j = 0; j < 8; ++j) total[i % kVectors * 8 + j] += static_cast<float>(halves[j]);
        }
    }
};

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

            float sums[kSums] = {}, total[kPieceSums] = {};
            pipeline.multiply<T, 1>(sums, warp, end_step - first_step, [](int) {});
            Exchange(args, index * kMathWarps + warp, slice).add_slices(sums, total);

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
