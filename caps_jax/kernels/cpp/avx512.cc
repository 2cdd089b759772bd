#ifdef __x86_64__
#define CAPS_NAME kAvx512
#define CAPS_TARGET "avx512f,avx512dq,avx2,fma"
#define CAPS_LANES 16
#define CAPS_REGISTERS 32
#include "instantiate.h"
#endif
