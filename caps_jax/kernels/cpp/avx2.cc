#ifdef __x86_64__
#define CAPS_NAME kAvx2
#define CAPS_TARGET "avx2,fma"
#define CAPS_LANES 8
#define CAPS_REGISTERS 16
#include "instantiate.h"
#endif
