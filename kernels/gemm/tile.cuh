// The order in which GEMM kernels take their tiles, and how they store them.
#pragma once

#include "../digest.cuh"
#include "types.cuh"

struct TilePlace {
    u32 row, column; // in tiles; rows run on through the batch
    u32 matrix;
};

// Walks each matrix in bands of kBand rows, so that the tiles in work at one time form a square that shares
// its operands in L2. Every other band runs backwards, to start on the columns that are still there.
template <u32 kBand> DEVICE TilePlace place_tile(u32 index, u32 rows, u32 columns) {
    const u32 matrix = index / (rows * columns);
    index -= matrix * rows * columns;
    const u32 band = index / (kBand * columns);
    index -= band * kBand * columns;
    const u32 height = min(kBand, rows - band * kBand);
    const u32 column = index / height;
    return {matrix * rows + band * kBand + index % height, band % 2 ? columns - 1 - column : column, matrix};
}

DEVICE Digest tile_digest(const GemmArgs& args, u32 tile) { return Digest(args.fault, tile, args.records, tile); }

// Digests and stores kWords neighbouring words of one row of a tile.
struct TileWriter {
    Digest digest;
    u8* origin;
    u32 pitch;

    template <int kWords> DEVICE void write(int group, u32 row, u32 word, u32 (&words)[kWords]) {
        digest.add(group, words, [&](int i) { return make_uint2(row, word + i); });
        struct alignas(4 * kWords) Words {
            u32 words[kWords];
        } vector;
        memcpy(&vector, words, sizeof vector);
        *reinterpret_cast<Words*>(origin + static_cast<u64>(row) * pitch + word * 4) = vector;
    }
};
