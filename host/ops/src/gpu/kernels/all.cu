// Every kernel. This is compiled twice: with REAL as float, and as bf16.
//
// No kernel uses atomics, so the same inputs always give the same bits.

#include "hardware.cuh"
#include "numbers.cuh"

#include "entry.cuh"
#include "random.cuh"

#include "activation.cu"
#include "attention.cu"
#include "convolution.cu"
#include "grouped.cu"
#include "loss.cu"
#include "nf4.cu"
#include "norm.cu"
#include "optimizer.cu"
#include "recurrence.cu"
#include "routing.cu"
#include "rows.cu"
#include "wide_attention.cu"
