// cuRAND's Philox generator: Philox4x32-10 of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
#pragma once
#include "arithmetic.h"

struct curandStatePhilox4_32_10_t {
  uint64_t seed, sequence, position;  // The last counts words.
  float spare_normal;
  bool has_spare;
};

inline void curand_init(uint64_t seed, uint64_t sequence, uint64_t offset, curandStatePhilox4_32_10_t* state) {
  *state = {seed, sequence, offset};
}

inline uint curand(curandStatePhilox4_32_10_t* state) {
  uint x = state->position / 4, y = state->position / 4 >> 32, z = state->sequence, w = state->sequence >> 32;
  for (uint round = 0; round < 10; ++round) {
    const uint64_t first = 0xD2511F53ul * x, second = 0xCD9E8D57ul * z;
    x = second >> 32 ^ y ^ (uint(state->seed) + round * 0x9E3779B9), y = second;
    z = first >> 32 ^ w ^ (uint(state->seed >> 32) + round * 0xBB67AE85), w = first;
  }
  const uint words[] = {x, y, z, w};
  return words[state->position++ % 4];
}

// Above 0, and up to 1.
template <class State> float curand_uniform(State* state) { return curand(state) * 0x1p-32f + 0x1p-33f; }

// By Box and Muller's method.
template <class State> float2 curand_normal2(State* state) {
  const float size = sqrtf(-2 * logf(curand_uniform(state))), angle = 2 * float(M_PI) * curand_uniform(state);
  return {size * sinf(angle), size * cosf(angle)};
}

template <class State> float curand_normal(State* state) {
  if (!(state->has_spare ^= 1)) return state->spare_normal;
  const float2 pair = curand_normal2(state);
  return state->spare_normal = pair.y, pair.x;
}

// Braces evaluate in order.
template <class State> uint4 curand4(State* s) { return {curand(s), curand(s), curand(s), curand(s)}; }
template <class State> float4 curand_uniform4(State* s) {
  return {curand_uniform(s), curand_uniform(s), curand_uniform(s), curand_uniform(s)};
}
template <class State> float4 curand_normal4(State* state) {
  const float2 first = curand_normal2(state), second = curand_normal2(state);
  return {first.x, first.y, second.x, second.y};
}
