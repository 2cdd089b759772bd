#define CAPS_NAME kBaseline
#define CAPS_LANES 4
#ifdef __aarch64__
#define CAPS_REGISTERS 32
#else
#define CAPS_REGISTERS 16
#endif
#include "instantiate.h"
