/* Matrix products in which one side is a batch of a few examples.

   A BLAS library first copies the large matrix into a layout of its own, which takes as long as the
   arithmetic when the batch is this small. These loops read it once, in order, and ask the cache for
   its next rows ahead of time. Each value is summed in the same order on any number of threads.

   A thread has the same rows of the large matrix in every product, so they stay in its cache. On
   cores that share no cache, moving them costs more than the second core gains. */

#include <omp.h>

#define LANES 8   /* The floats in a register of AVX2. */
#define TALL 5    /* A tile has 5 x 2 sums, which fill the 16 registers along with their operands. */
#define WIDE 2
#define BLOCK 20  /* The rows of the large matrix that are used up while they are in the cache. */
#define STRIPS 2  /* For each thread. With more, threads wait less but read shorter pieces of a row. */

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int mask __attribute__((vector_size(4 * LANES)));

#define AT(pointer) (*(vector *)(pointer))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (long i = 0; i < (count); i++)
#define INLINE static inline __attribute__((always_inline))

typedef struct { long first, end; } range;

/* One of `parts` even shares of `size`, which begin at multiples of `unit`. */
INLINE range share(long size, long unit, long part, long parts) {
    long units = (size + unit - 1) / unit;
    return (range){units * part / parts * unit, MIN(size, units * (part + 1) / parts * unit)};
}

INLINE range own_rows(long rows) {
    return share(rows, BLOCK, omp_get_thread_num(), omp_get_num_threads());
}

/* A row's last vector overlaps the one before it, so the lanes that were counted become 0. */
INLINE vector without_first(int lanes, vector v) {
    return (vector)((mask)v & ((mask){0, 1, 2, 3, 4, 5, 6, 7} >= lanes));
}

/* The sum of a in lane 0, and that of b in lane 1. */
INLINE vector totals(vector a, vector b) {
    vector v = __builtin_ia32_haddps256(a, b);
    v += __builtin_shuffle(v, (mask){4, 5, 6, 7, 0, 1, 2, 3});
    return __builtin_ia32_haddps256(v, v);
}

/* out [examples, rows] = x [examples, columns] * weight [rows, columns]^T + bias [rows] */
void linear(float *out, const float *x, const float *weight, const float *bias, long examples,
            long rows, long columns, long threads) {
#pragma omp parallel num_threads(threads)
    for (long block = own_rows(rows).first, end = own_rows(rows).end; block < end; block += BLOCK) {
        const float *ahead = weight + (block + BLOCK) * columns;
        for (long example = 0; example < examples; example += TALL)
            for (long row = block; row < MIN(rows, block + BLOCK); row += WIDE, ahead += columns) {
                /* A tile that sticks out repeats the last example or row. */
                long e[TALL], r[WIDE], k = 0, last = columns - LANES;
                UNROLLED(i, TALL) e[i] = MIN(example + i, examples - 1);
                UNROLLED(j, WIDE) r[j] = MIN(row + j, rows - 1);
                vector sums[TALL][WIDE] = {0};
                for (; k < last; k += LANES) {
                    __builtin_prefetch(ahead + k, 0, 2);
                    UNROLLED(i, TALL) UNROLLED(j, WIDE)
                        sums[i][j] += AT(x + e[i] * columns + k) * AT(weight + r[j] * columns + k);
                }
                UNROLLED(j, WIDE) {
                    vector rest = without_first(k - last, AT(weight + r[j] * columns + last));
                    UNROLLED(i, TALL) sums[i][j] += AT(x + e[i] * columns + last) * rest;
                }
                UNROLLED(i, TALL) {
                    vector total = totals(sums[i][0], sums[i][1]);
                    UNROLLED(j, WIDE) out[e[i] * rows + r[j]] = total[j] + bias[r[j]];
                }
            }
    }
}

/* Adds to 5 x 16 values of out, from column k on, but not to the first `skipped` columns. */
INLINE void add_tile(float *out, float a[][TALL], const float *b, const float *factors,
                     const long *row_starts, long depth, long columns, long k, int skipped) {
    vector sums[TALL][WIDE] = {0};
    for (long d = 0; d < depth; d++)
        UNROLLED(i, TALL) UNROLLED(j, WIDE)
            sums[i][j] += a[d][i] * AT(b + d * columns + k + j * LANES);
    UNROLLED(i, TALL) UNROLLED(j, WIDE) {
        long at = row_starts[i] + k + j * LANES;
        vector sum = factors ? sums[i][j] * AT(factors + at) : sums[i][j];
        AT(out + at) += skipped ? without_first(skipped - j * LANES, sum) : sum;
    }
}

/* out [rows, columns] += scale * a [rows, depth] * b [depth, columns], value by value times any
   factors [rows, columns]. Only a has strides.

   The large matrix is out in an update, and b in a backward pass. In a backward pass all threads
   add to the same values of out. To keep the order of the sums, they take turns at each strip of
   its columns, each thread one turn behind the thread before it. */
void add_product(float *out, const float *a, const float *b, const float *factors, float scale,
                 long row_stride, long depth_stride, long rows, long depth, long columns,
                 long threads) {
    const long width = WIDE * LANES, tiled = columns / width * width;
    const int is_update = rows > depth;
    /* The turns by which each thread trails the one before it: 1, or 0 if none need wait. */
    const long delay = !is_update && threads > 1, strips = delay ? STRIPS * threads : 1;
#pragma omp parallel num_threads(threads)
    for (long turn = 0; turn < strips + delay * (threads - 1); turn++) {
        if (turn) {
#pragma omp barrier
        }
        long strip = turn - delay * omp_get_thread_num();
        if (strip < 0 || strip >= strips) continue;
        range across = share(tiled, width, strip, strips);
        range down = is_update ? own_rows(rows) : (range){0, rows};
        range deep = is_update ? (range){0, depth} : own_rows(depth);
        for (long block = deep.first; block < deep.end; block += BLOCK)
            for (long row = down.first; row < down.end; row += TALL) {
                /* A tile that sticks out adds zeros to the last row. */
                long row_starts[TALL], part = MIN(BLOCK, depth - block);
                float scaled[BLOCK][TALL];
                UNROLLED(i, TALL) {
                    const float *values = a + (row + i) * row_stride + block * depth_stride;
                    row_starts[i] = MIN(row + i, rows - 1) * columns;
                    for (long d = 0; d < part; d++)
                        scaled[d][i] = row + i < rows ? scale * values[d * depth_stride] : 0;
                }
                const float *b_part = b + block * columns;
                const float *ahead = is_update ? out + (row + TALL) * columns
                                               : b_part + (BLOCK + 2 * row) * columns;
                for (long k = across.first; k < across.end; k += width) {
                    UNROLLED(i, TALL) __builtin_prefetch(ahead + i * columns + k, 0, 2);
                    if (!is_update)
                        UNROLLED(i, TALL) __builtin_prefetch(ahead + (TALL + i) * columns + k, 0, 2);
                    add_tile(out, scaled, b_part, factors, row_starts, part, columns, k, 0);
                }
                if (strip == strips - 1 && tiled < columns)
                    add_tile(out, scaled, b_part, factors, row_starts, part, columns,
                             columns - width, tiled + width - columns);
            }
    }
}
