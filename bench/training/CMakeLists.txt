add_library(training_optimizer OBJECT optimizer.cu)
target_include_directories(training_optimizer PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(training_optimizer PUBLIC zerocore::cuda)

add_executable(torch_contender torch_contender.cpp)
find_package(nlohmann_json REQUIRED)
target_link_libraries(torch_contender PRIVATE training_optimizer zerocore::torch nlohmann_json::nlohmann_json)
