// How the code in the .ipp files reaches a program. By default it is inline, so the include path is enough.
// zerocore::core holds it compiled, and defines ZEROCORE_DETAIL_COMPILED for the files that link it.
// zerocore::runtime does the same for the checkpoint code, which needs other libraries.
#pragma once

#if defined(ZEROCORE_DETAIL_COMPILED)
#define ZEROCORE_DETAIL_CORE
#else
#define ZEROCORE_DETAIL_CORE inline
#define ZEROCORE_DETAIL_DEFINES_CORE
#endif

#if defined(ZEROCORE_DETAIL_COMPILED_CHECKPOINTS)
#define ZEROCORE_DETAIL_CHECKPOINTS
#else
#define ZEROCORE_DETAIL_CHECKPOINTS inline
#define ZEROCORE_DETAIL_DEFINES_CHECKPOINTS
#endif

#if defined(ZEROCORE_DETAIL_DEFINES_CORE)
#define ZEROCORE_DETAIL_IN_CORE template
#else
#define ZEROCORE_DETAIL_IN_CORE extern template
#endif

/// Marks code that runs at most once in a step. Compilers keep it small and out of line, which they do much faster.
#define ZEROCORE_DETAIL_RARE __attribute__((cold, noinline))
#define ZEROCORE_DETAIL_RARE_CORE __attribute__((cold)) ZEROCORE_DETAIL_CORE
