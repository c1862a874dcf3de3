// The way out for a finished tile. Each warp sends its 16 rows in pieces 128 bytes wide, through two swizzled
// buffers of its own.
#pragma once

#include "../gemm/tile.cuh"
#include "pipeline.cuh"

namespace hopper {

template <class T> class Outbox {
    using Out = typename T::Out;
    static constexpr int kPieces = kTileColumns * sizeof(Out) / 128;
    static constexpr int kPairs = kSums / 2 / kPieces, kPairWords = sizeof(Out) / 2;

    const GemmArgs& args;
    const u32 warp, buffers;
    Digest digest;
    u32 byte, row;
    bool holding = false;
    // Pair p of a piece lies in row lane / 4 + 8 * (p % 2), at column 8 * (p / 2) + 2 * (lane % 4).
    u32 pieces[kPieces][16];

    DEVICE void send(int piece) {
        u32(&words)[16] = pieces[piece];
        const u32 lane = lane_id(), buffer = buffers + piece % 2 * kStoreBytes;
        digest.add(piece, words, [&](int i) {
            const int p = i / kPairWords;
            return make_uint2(warp * kStoreRows + lane / 4 + p % 2 * 8,
                              piece * 32 + (p / 2 * 4 + lane % 4) * kPairWords + i % kPairWords);
        });

        if (lane == 0) tma_store_wait<1>();
        __syncwarp();
        if constexpr (sizeof(Out) == 2) {
            UNROLL for (int i = 0; i < 4; ++i) {
                const u32 to = buffer + lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16;
                asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                             "r"(words[4 * i]), "r"(words[4 * i + 1]), "r"(words[4 * i + 2]), "r"(words[4 * i + 3])
                             : "memory");
            }
        } else {
            UNROLL for (int p = 0; p < kPairs; ++p) {
                const u32 chunk = (p / 2 * 2 + lane % 4 / 2) ^ lane / 4;
                const u32 to = buffer + (lane / 4 + p % 2 * 8) * 128 + chunk * 16 + lane % 2 * 8;
                asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to), "r"(words[2 * p]), "r"(words[2 * p + 1])
                             : "memory");
            }
        }
        tma_fence();
        __syncwarp();
        if (lane == 0) tma_store(args.c_map, byte + piece * 128, row, buffer);
        if (piece == kPieces - 1) digest.publish();
        __syncwarp();
    }

  public:
    // So many pieces fit in registers beside the sums of the next tile, and leave while those are made.
    // They are all of a tile of 16-bit outputs.
    static constexpr int kHeld = 4;

    DEVICE Outbox(const GemmArgs& args, u32 shared, u32 warp)
        : args(args), warp(warp), buffers(shared + kStoreOffset + warp * 2 * kStoreBytes), digest(tile_digest(args, 0)) {}

    // To be called for each piece below kHeld, in order, before the next tile is put.
    DEVICE void send_held(int piece) {
        if (holding) send(kPieces - kHeld + piece);
    }

    DEVICE void put(const typename T::Sum (&sums)[kSums], TilePlace tile) {
        const u32 index = tile.row * (args.matrices.n / kTileColumns) + tile.column;
        digest.begin(index, index);
        byte = tile.column * kPieces * 128;
        row = tile.row * kTileRows + warp * kStoreRows;
        UNROLL for (int piece = 0; piece < kPieces; ++piece) {
            UNROLL for (int p = 0; p < kPairs; ++p) {
                const int first = 2 * (piece * kPairs + p);
                pack_pair<Out>(sums[first], sums[first + 1], pieces[piece] + p * kPairWords);
            }
            if (piece < kPieces - kHeld) send(piece);
        }
        holding = true;
    }
};

} // namespace hopper
