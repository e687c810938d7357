#pragma once

// The target zerocore::runtime holds the engine and the checkpoint code, compiled once. It defines
// ZEROCORE_DETAIL_COMPILED for the files that link it, which then see only the declarations of those entry points.
#if defined(ZEROCORE_DETAIL_COMPILED)
#define ZEROCORE_DETAIL_ENTRY
#else
#define ZEROCORE_DETAIL_ENTRY inline
#endif
