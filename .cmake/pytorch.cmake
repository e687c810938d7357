# The target `torch`, from the package in ZEROCORE_PYTORCH. The package's own TorchConfig.cmake would replace the project's
# CUDA architectures and flags, and asks for parts of the Toolkit that nothing here uses.
add_library(torch INTERFACE IMPORTED GLOBAL)
target_include_directories(torch INTERFACE ${ZEROCORE_PYTORCH}/include ${ZEROCORE_PYTORCH}/include/torch/csrc/api/include)
# Nothing calls libtorch_cuda: it registers its kernels when it is loaded.
target_link_libraries(torch INTERFACE -Wl,--push-state,--no-as-needed ${ZEROCORE_PYTORCH}/lib/libtorch_cuda.so
                      -Wl,--pop-state ${ZEROCORE_PYTORCH}/lib/libtorch_cpu.so ${ZEROCORE_PYTORCH}/lib/libc10.so)
