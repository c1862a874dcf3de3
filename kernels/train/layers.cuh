// The parts of a transformer that move more than they compute: layer norm, GELU and the biases' gradients.
// No sum uses atomics. Each block leaves partial sums over its rows, and `fold` adds those in order.
#pragma once

#include "vector.cuh"

namespace train {

constexpr u32 kThreads = 256, kRowsInFlight = 4, kRowsPerSum = 32, kWidestNorm = 4096;

// A block takes kRowsInFlight rows, with a thread for every eight columns.
template <class T> DEVICE void norm(const NormArgs& args) {
    const u32 column = threadIdx.x * 8, first = blockIdx.x * kRowsInFlight;
    const auto place = [&](u32 row) { return static_cast<u64>(first + row) * args.width + column; };
    uint4 before[kRowsInFlight], addend[kRowsInFlight] = {};
    UNROLL for (u32 row = 0; row < kRowsInFlight; ++row) {
        before[row] = vector_at(args.before, place(row));
        if (args.addend) addend[row] = vector_at(args.addend, place(row));
    }
    Floats x[kRowsInFlight];
    float sums[2 * kRowsInFlight] = {};
    UNROLL for (u32 row = 0; row < kRowsInFlight; ++row) {
        x[row] = widen<T>(before[row]);
        const Floats more = widen<T>(addend[row]);
        EACH(i) x[row].at[i] += more.at[i];
        const uint4 rounded = vector_at(args.stream, place(row)) = narrow<T>(x[row]);
        x[row] = widen<T>(rounded);
        EACH(i) sums[2 * row] += x[row].at[i], sums[2 * row + 1] += x[row].at[i] * x[row].at[i];
    }
    const Floats gain = load<T>(args.gain, column), shift = load<T>(args.shift, column);
    block_sum(sums);
    const float share = approximate::reciprocal(args.width);
    UNROLL for (u32 row = 0; row < kRowsInFlight; ++row) {
        const float mean = sums[2 * row] * share;
        const float scale = approximate::reciprocal_root(fmaxf(sums[2 * row + 1] * share - mean * mean, 0) + 1e-5f);
        EACH(i) x[row].at[i] = (x[row].at[i] - mean) * scale * gain.at[i] + shift.at[i];
        store<T>(args.normed, place(row), x[row]);
        if (threadIdx.x == 0) reinterpret_cast<float2*>(args.statistics)[first + row] = {mean, scale};
    }
}

// A block takes kRowsPerSum rows.
template <class T> DEVICE void norm_backward(const NormBackwardArgs& args) {
    const u32 column = threadIdx.x * 8;
    const float share = approximate::reciprocal(args.width);
    const Floats gain = load<T>(args.gain, column);
    Floats partials[3] = {};
    _Pragma("unroll 1") for (u32 first = blockIdx.x * kRowsPerSum; first < (blockIdx.x + 1) * kRowsPerSum; first += kRowsInFlight) {
        const auto place = [&](u32 row) { return static_cast<u64>(first + row) * args.width + column; };
        uint4 stream[kRowsInFlight], gradient[kRowsInFlight], upstream[kRowsInFlight] = {};
        float2 statistics[kRowsInFlight];
        UNROLL for (u32 row = 0; row < kRowsInFlight; ++row) {
            stream[row] = vector_at(args.stream, place(row));
            gradient[row] = vector_at(args.gradient, place(row));
            if (args.upstream) upstream[row] = vector_at(args.upstream, place(row));
            statistics[row] = reinterpret_cast<const float2*>(args.statistics)[first + row];
        }
        const auto standard = [&](u32 row) {
            Floats x = widen<T>(stream[row]);
            EACH(i) x.at[i] = (x.at[i] - statistics[row].x) * statistics[row].y;
            return x;
        };
        float sums[2 * kRowsInFlight] = {};
        UNROLL for (u32 row = 0; row < kRowsInFlight; ++row) {
            const Floats x = standard(row), dy = widen<T>(gradient[row]);
            EACH(i) {
                sums[2 * row] += dy.at[i] * gain.at[i];
                sums[2 * row + 1] += dy.at[i] * gain.at[i] * x.at[i];
                partials[0].at[i] += dy.at[i] * x.at[i];
                partials[1].at[i] += dy.at[i];
            }
        }
        block_sum(sums);
        UNROLL for (u32 row = 0; row < kRowsInFlight; ++row) {
            const Floats x = standard(row), dy = widen<T>(gradient[row]);
            Floats out = widen<T>(upstream[row]);
            EACH(i) {
                out.at[i] += statistics[row].y * (dy.at[i] * gain.at[i] - share * (sums[2 * row] + x.at[i] * sums[2 * row + 1]));
                partials[2].at[i] += out.at[i];
            }
            store<T>(args.out, place(row), out);
        }
    }
    UNROLL for (int which = 0; which < 3; ++which)
        store_floats(args.partials[which], static_cast<u64>(blockIdx.x) * args.pitch + column, partials[which]);
}

// GPT-2's GELU is x * gate(x), where gate(x) = (1 + tanh(kSlope * x + kBend * x^3)) / 2.
constexpr float kSlope = 0.7978845608028654f, kBend = 0.044715f * kSlope;

DEVICE float gate(float x) {
    float tanh;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x * (kSlope + kBend * x * x)));
    return 0.5f + 0.5f * tanh;
}

// A block takes kRowsInFlight rows of kThreads vectors.
template <class T> DEVICE void gelu(const MapArgs& args) {
    const auto place = [&](u32 row) { return ((static_cast<u64>(blockIdx.x) * kRowsInFlight + row) * kThreads + threadIdx.x) * 8; };
    Floats x[kRowsInFlight];
    UNROLL for (u32 row = 0; row < kRowsInFlight; ++row) x[row] = load<T>(args.in, place(row));
    UNROLL for (u32 row = 0; row < kRowsInFlight; ++row) {
        EACH(i) x[row].at[i] *= gate(x[row].at[i]);
        store<T>(args.out, place(row), x[row]);
    }
}

// Sums the columns of `out`. With `in`, it first turns `out` into the gradient of that input of a GELU.
// A thread takes eight columns of kRowsPerSum rows.
template <class T> DEVICE void column_sums(const MapArgs& args) {
    const u32 index = blockIdx.x * kThreads + threadIdx.x, band = index / (args.columns / 8), column = index % (args.columns / 8) * 8;
    Floats sums = {};
    _Pragma("unroll 1") for (u32 first = band * kRowsPerSum; first < (band + 1) * kRowsPerSum; first += kRowsInFlight) {
        const auto place = [&](u32 row) { return static_cast<u64>(first + row) * args.columns + column; };
        uint4 gradient[kRowsInFlight], input[kRowsInFlight];
        UNROLL for (u32 row = 0; row < kRowsInFlight; ++row) {
            gradient[row] = vector_at(args.out, place(row));
            if (args.in) input[row] = vector_at(args.in, place(row));
        }
        UNROLL for (u32 row = 0; row < kRowsInFlight; ++row) {
            Floats dy = widen<T>(gradient[row]);
            if (args.in) {
                const Floats x = widen<T>(input[row]);
                EACH(i) {
                    const float open = gate(x.at[i]);
                    dy.at[i] *= open + 2 * open * (1 - open) * x.at[i] * (kSlope + 3 * kBend * x.at[i] * x.at[i]);
                }
                store<T>(args.out, place(row), dy);
            }
            EACH(i) sums.at[i] += dy.at[i];
        }
    }
    store_floats(args.partials, static_cast<u64>(band) * args.pitch + column, sums);
}

template <class T> DEVICE void fold(const MapArgs& args) {
    const u32 column = blockIdx.x * kThreads + threadIdx.x;
    float sum = 0;
    _Pragma("unroll 8") for (u32 row = 0; row < args.rows; ++row)
        sum += reinterpret_cast<const float*>(args.partials)[static_cast<u64>(row) * args.pitch + column];
    reinterpret_cast<typename T::Out*>(args.out)[column] = sum;
}

// These two let a GEMM that takes no bias and no transposed operand do the work of Hopper's.
template <class T> DEVICE void add_bias(const MapArgs& args) {
    Floats x = load<T>(args.out, own_element());
    const Floats bias = load<T>(args.in, own_element() % args.columns);
    EACH(i) x.at[i] += bias.at[i];
    store<T>(args.out, own_element(), x);
}

constexpr u32 kTransposeSide = 64;

DEVICE void transpose(const MapArgs& args) {
    __shared__ u16 square[kTransposeSide][kTransposeSide + 2];
    const u32 across = args.columns / kTransposeSide, x = threadIdx.x % kTransposeSide;
    const u64 row = blockIdx.x / across * kTransposeSide, column = blockIdx.x % across * kTransposeSide;
    for (u32 y = threadIdx.x / kTransposeSide; y < kTransposeSide; y += kThreads / kTransposeSide)
        square[y][x] = reinterpret_cast<const u16*>(args.in)[(row + y) * args.columns + column + x];
    __syncthreads();
    for (u32 y = threadIdx.x / kTransposeSide; y < kTransposeSide; y += kThreads / kTransposeSide)
        reinterpret_cast<u16*>(args.out)[(column + y) * args.rows + row + x] = square[x][y];
}

} // namespace train
