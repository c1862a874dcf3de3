// Causal attention with heads of 64, fused so that no score reaches memory. A block takes 64 queries or 64 keys of one
// head. The backward pass is two kernels that each compute the scores again, so that no gradient is summed by atomics.
#pragma once

#include "square.cuh"

namespace train {

constexpr float kScoreScale = 0.125f, kScoreToBits = kScoreScale * kLog2E;
// Two squares that stay, two pairs that take turns, and two turns of the queries' totals and deltas.
constexpr u32 kAttentionBytes = 6 * kSquareBytes + 4 * kSide * sizeof(float), kForwardBytes = 5 * kSquareBytes;

DEVICE u8* attention_memory() {
    extern __shared__ __align__(1024) u8 attention_shared[];
    return attention_shared;
}

struct Head {
    enum Part { kQuery, kKey, kValue };
    u32 bands, index, pitch; // `pitch` is the bytes of a row of the output; one of `qkv` has three times as many
    u64 first_row, first_total, offset;

    DEVICE explicit Head(const AttentionArgs& args) : bands(args.sequence / kSide), index(blockIdx.x % bands), pitch(args.heads * 128) {
        const u32 head = blockIdx.x / bands;
        first_row = head / args.heads * args.sequence, first_total = head * args.sequence, offset = head % args.heads * 128;
    }

    DEVICE u64 in_qkv(u64 base, Part part, u32 band) const { return base + ((first_row + band * kSide) * 3 + part) * pitch + offset; }
    DEVICE u64 in_out(u64 base, u32 band) const { return base + (first_row + band * kSide) * pitch + offset; }
    DEVICE float* of_queries(u64 base, u32 band) const { return reinterpret_cast<float*>(base) + first_total + band * kSide; }

    DEVICE void fetch_keys(u32 squares, u64 qkv, u32 band) const {
        fetch_square(squares, in_qkv(qkv, kKey, band), 3 * pitch);
        fetch_square(squares + kSquareBytes, in_qkv(qkv, kValue, band), 3 * pitch);
    }

    DEVICE void fetch_queries(u32 squares, const AttentionArgs& args, u32 band) const {
        fetch_square(squares, in_qkv(args.qkv, kQuery, band), 3 * pitch);
        fetch_square(squares + kSquareBytes, in_out(args.out_gradient, band), pitch);
    }
};

DEVICE float sum_over_row(float value) {
    value += __shfl_xor_sync(~0u, value, 1);
    return value + __shfl_xor_sync(~0u, value, 2);
}

template <bool kRowsAreKeys = false> DEVICE void hide_future(Sums& scores) {
    UNROLL for (int i = 0; i < 32; ++i)
        if (kRowsAreKeys ? row_of(i) > column_of(i) : column_of(i) > row_of(i)) scores[i] = -1e30f;
}

template <class T> DEVICE void attend(const AttentionArgs& args) {
    const Head head(args);
    // The longest first.
    const u32 own = head.bands - 1 - head.index, queries = shared_address(attention_memory());
    const auto turn = [&](u32 band) { return queries + (1 + band % 2 * 2) * kSquareBytes; };
    fetch_square(queries, head.in_qkv(args.qkv, Head::kQuery, own), 3 * head.pitch);
    head.fetch_keys(turn(0), args.qkv, 0);
    Sums out = {}, scores;
    float peaks[2] = {-1e30f, -1e30f}, totals[2] = {};
    _Pragma("unroll 1") for (u32 band = 0; band <= own; ++band) {
        await_squares();
        begin_product<T>(scores, queries, turn(band));
        if (band < own) head.fetch_keys(turn(band + 1), args.qkv, band + 1);
        finish(scores);
        if (band == own) hide_future(scores);
        float shrink[2];
        UNROLL for (int half = 0; half < 2; ++half) {
            float peak = scores[2 * half];
            UNROLL for (int i = 2 * half; i < 32; i += 4) peak = fmaxf(peak, fmaxf(scores[i], scores[i + 1]));
            peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
            peak = fmaxf(peaks[half], kScoreToBits * fmaxf(peak, __shfl_xor_sync(~0u, peak, 2)));
            shrink[half] = approximate::exp2(peaks[half] - peak);
            peaks[half] = peak, totals[half] *= shrink[half];
        }
        UNROLL for (int i = 0; i < 32; ++i) {
            scores[i] = approximate::exp2(scores[i] * kScoreToBits - peaks[i / 2 % 2]);
            totals[i / 2 % 2] += scores[i];
            out[i] *= shrink[i / 2 % 2];
        }
        Operand weights;
        pack_operand<T>(weights, scores);
        begin_adding<T>(out, weights, turn(band) + kSquareBytes);
        finish(out);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
        totals[half] = sum_over_row(totals[half]);
        if (lane_id() % 4 == 0) head.of_queries(args.totals, own)[row_of(2 * half)] = peaks[half] + approximate::log2(totals[half]);
        totals[half] = approximate::reciprocal(totals[half]);
    }
    UNROLL for (int i = 0; i < 32; ++i) out[i] *= totals[i / 2 % 2];
    __syncthreads();
    store_square<T>(head.in_out(args.out, own), head.pitch, queries, out);
}

// It also leaves the deltas, for the kernel that follows.
template <class T> DEVICE void query_gradients(const AttentionArgs& args) {
    const Head head(args);
    const u32 own = head.bands - 1 - head.index, queries = shared_address(attention_memory());
    const auto turn = [&](u32 band) { return queries + (2 + band % 2 * 2) * kSquareBytes; };
    head.fetch_queries(queries, args, own);
    head.fetch_keys(turn(0), args.qkv, 0);
    float totals[2], deltas[2] = {};
    UNROLL for (int half = 0; half < 2; ++half) {
        const u32 row = row_of(2 * half);
        UNROLL for (u32 column = 0; column < kSide; column += 32) {
            const u32 element = row * head.pitch / 2 + column + lane_id() % 4 * 8;
            const Floats out = load<T>(head.in_out(args.out, own), element), gradient = load<T>(head.in_out(args.out_gradient, own), element);
            EACH(i) deltas[half] += out.at[i] * gradient.at[i];
        }
        totals[half] = head.of_queries(args.totals, own)[row];
    }
    UNROLL for (int half = 0; half < 2; ++half) {
        deltas[half] = sum_over_row(deltas[half]);
        if (lane_id() % 4 == 0) head.of_queries(args.deltas, own)[row_of(2 * half)] = deltas[half];
    }
    Sums sums = {}, scores, slopes;
    _Pragma("unroll 1") for (u32 band = 0; band <= own; ++band) {
        await_squares();
        begin_product<T>(scores, queries, turn(band));
        begin_product<T>(slopes, queries + kSquareBytes, turn(band) + kSquareBytes);
        if (band < own) head.fetch_keys(turn(band + 1), args.qkv, band + 1);
        finish(scores), finish(slopes);
        if (band == own) hide_future(scores);
        UNROLL for (int i = 0; i < 32; ++i)
            scores[i] = approximate::exp2(scores[i] * kScoreToBits - totals[i / 2 % 2]) * (slopes[i] - deltas[i / 2 % 2]);
        Operand score_gradients;
        pack_operand<T>(score_gradients, scores);
        begin_adding<T>(sums, score_gradients, turn(band));
        finish(sums);
    }
    UNROLL for (int i = 0; i < 32; ++i) sums[i] *= kScoreScale;
    __syncthreads();
    store_square<T>(head.in_qkv(args.qkv_gradient, Head::kQuery, own), 3 * head.pitch, queries, sums);
}

// The scores are transposed here: their rows are keys.
template <class T> DEVICE void key_gradients(const AttentionArgs& args) {
    const Head head(args);
    const u32 own = head.index, keys = shared_address(attention_memory());
    const auto turn = [&](u32 band) { return keys + (2 + band % 2 * 2) * kSquareBytes; };
    const auto totals = [&](u32 band) { return reinterpret_cast<float*>(attention_memory() + 6 * kSquareBytes) + band % 2 * 2 * kSide; };
    const auto fetch = [&](u32 band) {
        head.fetch_queries(turn(band), args, band);
        const float* from = head.of_queries(threadIdx.x < 16 ? args.totals : args.deltas, band) + threadIdx.x % 16 * 4;
        if (threadIdx.x < 32) copy_async(shared_address(totals(band) + 4 * threadIdx.x), reinterpret_cast<u64>(from));
    };
    head.fetch_keys(keys, args.qkv, own);
    fetch(own);
    Sums of_keys = {}, of_values = {}, scores, slopes;
    _Pragma("unroll 1") for (u32 band = own; band < head.bands; ++band) {
        await_squares();
        begin_product<T>(scores, keys, turn(band));
        begin_product<T>(slopes, keys + kSquareBytes, turn(band) + kSquareBytes);
        if (band + 1 < head.bands) fetch(band + 1);
        finish(scores), finish(slopes);
        if (band == own) hide_future<true>(scores);
        Operand weights, score_gradients;
        UNROLL for (int i = 0; i < 32; i += 2) {
            const float2* of_query = reinterpret_cast<const float2*>(totals(band)) + column_of(i) / 2;
            const float2 total = of_query[0], delta = of_query[kSide / 2];
            const float first = approximate::exp2(scores[i] * kScoreToBits - total.x);
            const float second = approximate::exp2(scores[i + 1] * kScoreToBits - total.y);
            weights[i / 2] = pack<T>(first, second);
            score_gradients[i / 2] = pack<T>(first * (slopes[i] - delta.x), second * (slopes[i + 1] - delta.y));
        }
        begin_adding<T>(of_values, weights, turn(band) + kSquareBytes);
        begin_adding<T>(of_keys, score_gradients, turn(band));
        finish(of_values), finish(of_keys);
    }
    UNROLL for (int i = 0; i < 32; ++i) of_keys[i] *= kScoreScale;
    __syncthreads();
    store_square<T>(head.in_qkv(args.qkv_gradient, Head::kKey, own), 3 * head.pitch, keys, of_keys);
    store_square<T>(head.in_qkv(args.qkv_gradient, Head::kValue, own), 3 * head.pitch, keys + kSquareBytes, of_values);
}

} // namespace train
