// TileLang's atomics and the vendors'. Threads take turns, so a plain update is atomic.
#pragma once
#include "api.h"
#include "library.h"

namespace emu {

template <class T, class Change> T update(T* address, bool gives_value, Change change) {
  const Atomic atomic(gives_value);
  const T old = *address;
  *address = change(old);
  return old;
}

// The addends come by pointer, or as a vector: of their own type, or of words that hold the target's.
template <int N, class T, class U> portable::Vector<T, N> add_each(T* address, U* values, bool gives_value) {
  T old[N];
  for (int i = 0; i < N; ++i) {
    const T value = values[i];
    old[i] = update(address + i, gives_value, [&](T sum) { return sum + value; });
  }
  return portable::bit_cast<portable::Vector<T, N>>(old);
}
template <int N, class T, class U, int M> auto add_each(T* address, portable::Vector<U, M> values, bool gives_value) {
  if constexpr (M == N) return add_each<N>(address, reinterpret_cast<U*>(&values), gives_value);
  else return add_each<N>(address, reinterpret_cast<T*>(&values), gives_value);
}

}  // namespace emu

// The last argument is a memory order.
#define ATOMIC(name, vendors_name, result)                                                                     \
  template <class T, class U> T name##Ret(T* address, U given, int = 0, bool gives_value = true) {             \
    const T value = given;                                                                                     \
    return emu::update(address, gives_value, [&](T old) { return result; });                                   \
  }                                                                                                            \
  template <class T, class U> void name(T* address, U value, int = 0) { name##Ret(address, value, 0, false); } \
  template <class T, class U> T vendors_name(T* address, U value) { return name##Ret(address, value); }
ATOMIC(AtomicAdd, atomicAdd, old + value)
ATOMIC(AtomicMax, atomicMax, max(old, value))
ATOMIC(AtomicMin, atomicMin, min(old, value))
ATOMIC(AtomicOr, atomicOr, old | value)
ATOMIC(AtomicAnd, atomicAnd, old& value)
ATOMIC(AtomicXor, atomicXor, old ^ value)
ATOMIC(AtomicStore, atomicExch, value)

template <class T> T AtomicLoad(const T* address, int = 0) {
  emu::pause();
  const emu::Atomic atomic(true);
  return *address;
}

template <class T, class U, class V> T atomicCAS(T* address, U expected, V value) {
  emu::pause();  // Whoever holds a lock gets the chance to free it.
  return emu::update(address, true, [&](T old) { return old == T(expected) ? T(value) : old; });
}

template <class T, class U> void AtomicAddx2(T* address, U values, int = 0) {
  emu::add_each<2>(address, values, false);
}
template <class T, class U> void AtomicAddx4(T* address, U values, int = 0) {
  emu::add_each<4>(address, values, false);
}
template <class T, class U> auto AtomicAddx2Ret(T* address, U values, int = 0) {
  return emu::add_each<2>(address, values, true);
}
template <class T, class U> auto AtomicAddx4Ret(T* address, U values, int = 0) {
  if constexpr (sizeof(T) == 2) return portable::bit_cast<uint2>(emu::add_each<4>(address, values, true));
  else return emu::add_each<4>(address, values, true);
}

// Scopes are not modelled, and every atomic orders what came before it.
inline void __threadfence_block() {}
inline void __threadfence() {}
inline void __threadfence_system() {}
