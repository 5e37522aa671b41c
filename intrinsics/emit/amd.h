#ifndef TL_EXT_AMD_H
#define TL_EXT_AMD_H
// What nvidia.h has for both vendors, by clang's builtins.
namespace tl_ext {

TL_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
TL_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

}  // namespace tl_ext
#endif  // TL_EXT_AMD_H
