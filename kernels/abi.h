// What the host and the kernels exchange. src/gpu/abi.rs holds the same layouts.
// Every kernel takes one struct by value, and exports `<kernel>_geometry` to say how it is launched.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct Geometry {
    u32 threads;
    u32 shared_bytes; // kAny asks for all that a block can have
    u32 cluster;      // blocks that are scheduled together
    u32 tile_rows;    // of the output that one block makes at a time
    u32 tile_columns; // in elements for a GEMM, in bytes for a memory kernel
    u32 load_rows;    // height of a TMA load box, or 0 if the kernel takes no tensor maps
    u32 store_rows;   // height of a TMA store box
    u32 slices;       // blocks that share the K of one tile, or 0 if a tile is the work of one
};

#define GEOMETRY(kernel, ...) extern "C" { __device__ Geometry kernel##_geometry = {__VA_ARGS__}; }

constexpr u32 kAny = 0xffffffff;

// Turns one 32-bit word of an output tile into (word | set) ^ flip, ahead of the digest and the store.
struct Fault {
    u32 flip, set;
    u32 sm, tile; // either may be kAny
    u32 row, word;
};

// Zeroed by the host before the launch.
struct TileRecord {
    u64 digest[2];
    u32 sm;
    u32 warps; // how many have added to the digest
};

struct alignas(64) TensorMap {
    u64 opaque[16];
};

// C = A * transpose(B). Rows of A and B are `k_bytes` long; the matrices of a batch are stacked.
// The host pads m and n to 256 and k_bytes to 128, with zeros.
struct Matrices {
    u64 a, b, c;
    u64 a_scale, b_scale; // one float per row, or both 0
    u32 m, n, k_bytes, batch;
};

struct GemmArgs {
    TensorMap a_map, b_map, c_map;
    Matrices matrices;
    u64 records; // one per tile in row-major order, or 0 for an unchecked launch
    u64 scratch; // the partial sums of a split-K kernel
    u32 rotation;
    Fault fault;
    u32 unused;
    u64 bias; // one for each column, or 0; only a layer's kernel takes it
    u32 padding[4];
};

enum Distribution : u32 { kUniform, kNormal, kExact };

struct FillArgs {
    u64 out, seed;
    u32 rows, columns;
    u32 padded_rows, padded_columns;
    u32 batch, distribution;
};

// For a memory test `place` is an address and the values are bits; for a GEMM it is an element index
// and the values are doubles.
struct Mismatch {
    u64 place, expected, actual, reread;
};

constexpr u32 kMismatchesKept = 32;
constexpr u32 kProgressCounters = 64;

// Zeroed by the host. The work done is counted too, so that a kernel that did not run cannot pass.
struct Ledger {
    u64 wrong;
    u64 worst_error; // bits of the largest absolute error, as a double
    double squared_error, squared_value;
    u64 checked[kProgressCounters];
    Mismatch mismatches[kMismatchesKept];
};

struct ReferenceArgs {
    Matrices matrices;
    u64 ledger;
    double absolute, relative; // an element may be off by absolute * its scales + relative * |expected|
};

enum PatternKind : u32 { kAddress, kConstant, kWalking, kRandom };

struct Pattern {
    u64 value;  // the constant, the shift of the walking bit, or the seed
    u64 invert; // XORed onto every word
    u64 origin; // the address that the first word is taken to have
    u32 kind, padding;
};

struct SweepArgs {
    u64 base, bytes, ledger;
    Pattern expect, write; // of one kind, in a sweep that does both
    u32 descending, padding;
};

struct CopyArgs {
    u64 to, from, bytes;
};

constexpr u32 kMostPeers = 64;

struct PeerArgs {
    u64 to[kMostPeers], from[kMostPeers];
    u64 bytes; // of each lane
    u32 lanes, padding;
};

struct TermsArgs {
    u64 base, count;
    u64 first; // the number of the element at `base`
    u64 seed, ledger;
    u32 element_bytes;
    u32 fraction_bits;  // 0 for integers, which use every bit and wrap
    u32 magnitude_bits; // of one rank's term
    u32 sparsity;       // a term is zero unless (element + rank) & sparsity is
    u32 first_rank, ranks;
};

enum Unit : u32 { kFp64, kFp32, kInteger, kSpecial, kSpecialAccuracy, kShared, kL2, kAtomics, kUnits };

constexpr u32 kUnitThreads = 1024, kUnitRounds = 64, kUnitScratchWords = 24 * 1024;

// A fault's `tile` is a unit here, and its `row` a thread.
struct UnitArgs {
    u64 records; // kUnits for each block
    u64 scratch; // kUnitScratchWords of 64 bits for each block
    u64 seed;
    Fault fault;
};

struct CountArgs {
    u64 counter;
};

enum ConvolutionPass : u32 { kForwardPass, kDataPass, kFilterPass };

// Square images and filters, with the channels last. The pass says which of the three is the output.
struct ConvolutionArgs {
    u64 image, filter, result, ledger;
    u32 batch, channels, side, filters, window, stride, pad, pass;
    u32 count;                // of the output's elements
    float absolute, relative; // as for a GEMM
    u32 padding;
};

// A block takes each row.
struct FrameArgs {
    u64 base, sums;
    u32 pitch, row_bytes;
};

static_assert(sizeof(GemmArgs) == 512 && sizeof(SweepArgs) == 96 && sizeof(Ledger) == 1568);
