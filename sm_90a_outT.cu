#if defined(_MSC_VER) && !defined(__clang__) && _MSC_VER < 1940
#define _tl_orig_alignas alignas
#define alignas(N) _tl_orig_alignas((N) <= 64 ? (N) : 64)
#include <cuda.h>
#undef alignas
#define alignas _tl_orig_alignas
#endif
#include <tl_templates/cuda/instruction/mma.h>
#include <tl_templates/cuda/reduce.h>
#include <tl_templates/cuda/scan.h>
#include <tl_templates/cuda/ldsm.h>
#include <tl_templates/cuda/threadblock_swizzle.h>
#include <tl_templates/cuda/debug.h>
#ifdef ENABLE_BF16
#include <tl_templates/cuda/cuda_bf16_fallbacks.cuh>
#endif

extern "C" __global__ void main_kernel(const half_t* __restrict__ A, const half_t* __restrict__ B, half_t* __restrict__ C);
extern "C" __global__ void __launch_bounds__(128, 1) main_kernel(const half_t* __restrict__ A, const half_t* __restrict__ B, half_t* __restrict__ C) {
  extern __shared__ __align__(1024) uchar buf_dyn_shmem[];
  void* sa = ((void*)((char*)buf_dyn_shmem + 0));
  void* sb = ((void*)((char*)buf_dyn_shmem + 4096));
  void* sc = ((void*)((char*)buf_dyn_shmem + 8192));
  float acc[32];
  half_t a[16];
  half_t b[16];
  float values[16];
  half_t converted[16];
  #pragma unroll
  for (int i = 0; i < 8; ++i) {
    float broadcast_var = 0x0p+0f/*0.000000e+00*/;
    *(float4*)(acc + (i * 4)) = make_float4(broadcast_var, broadcast_var, broadcast_var, broadcast_var);
  }
  #pragma unroll
  for (int i_1 = 0; i_1 < 2; ++i_1) {
    *(uint4*)(((half_t*)sa) + ((i_1 * 1024) + (((int)threadIdx.x) * 8))) = *(uint4*)(A + ((i_1 * 1024) + (((int)threadIdx.x) * 8)));
  }
  #pragma unroll
  for (int i_2 = 0; i_2 < 2; ++i_2) {
    *(uint4*)(((half_t*)sb) + ((i_2 * 1024) + (((int)threadIdx.x) * 8))) = *(uint4*)(B + ((i_2 * 1024) + (((int)threadIdx.x) * 8)));
  }
  __syncthreads();
  for (int step = 0; step < 2; ++step) {
    #pragma unroll
    for (int move = 0; move < 2; ++move) {
      tl::ptx_ldmatrix_x4((&(((half_t*)sa)[(((((((((int)threadIdx.x) & 63) >> 5) * 1024) + (move * 512)) + ((((int)threadIdx.x) & 15) * 32)) + (step * 16)) + (((((int)threadIdx.x) & 31) >> 4) * 8))])), (&(a[(move * 8)])));
    }
    #pragma unroll
    for (int move_1 = 0; move_1 < 2; ++move_1) {
      tl::ptx_ldmatrix_x4((&(((half_t*)sb)[(((((((((int)threadIdx.x) >> 6) * 1024) + (move_1 * 512)) + (((((int)threadIdx.x) & 31) >> 4) * 256)) + ((((int)threadIdx.x) & 7) * 32)) + (step * 16)) + (((((int)threadIdx.x) & 15) >> 3) * 8))])), (&(b[(move_1 * 8)])));
    }
    #pragma unroll
    for (int i_3 = 0; i_3 < 2; ++i_3) {
      #pragma unroll
      for (int j = 0; j < 4; ++j) {
        tl::mma_sync<tl::DataType::kFloat16, tl::DataType::kFloat16, tl::DataType::kFloat32, 16, 8, 16, false, true>(reinterpret_cast<float*>(acc + ((i_3 * 16) + (j * 4))), reinterpret_cast<const unsigned*>(a + (i_3 * 8)), reinterpret_cast<const unsigned*>(b + (j * 4)));
      }
    }
  }
  __syncthreads();
  #pragma unroll
  for (int piece = 0; piece < 2; ++piece) {
    #pragma unroll
    for (int r = 0; r < 16; ++r) {
      values[r] = acc[((piece * 16) + r)];
    }
    #pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      uint1 __1;
      float2 v_ = *(float2*)(values + (pair * 2));
      ((half2*)(&__1))[0] = __float22half2_rn(((float2*)(&v_))[0]);
      *(uint1*)(converted + (pair * 2)) = __1;
    }
    #pragma unroll
    for (int move_2 = 0; move_2 < 16; ++move_2) {
      ((half_t*)sc)[(((((((((((int)threadIdx.x) >> 6) * 2048) + ((move_2 >> 2) * 512)) + ((((int)threadIdx.x) & 3) * 128)) + ((move_2 & 1) * 64)) + (((((int)threadIdx.x) & 63) >> 5) * 32)) + (piece * 16)) + (((move_2 & 3) >> 1) * 8)) + ((((int)threadIdx.x) & 31) >> 2))] = converted[move_2];
    }
  }
  __syncthreads();
  #pragma unroll
  for (int i_4 = 0; i_4 < 32; ++i_4) {
    C[((i_4 * 128) + ((int)threadIdx.x))] = ((half_t*)sc)[((((((int)threadIdx.x) & 63) * 64) + (i_4 * 2)) + (((int)threadIdx.x) >> 6))];
  }
}

