cmake_minimum_required(VERSION 3.16)
project(upscale C)

set(D4R_EXPORT "" CACHE PATH "The folder that `d4r export --format c` wrote")
if(NOT EXISTS "${D4R_EXPORT}/d4r.c")
  message(FATAL_ERROR "Pass -DD4R_EXPORT=FOLDER, the folder that `d4r export --format c` wrote")
endif()

set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
find_package(Vulkan REQUIRED)

add_executable(upscale upscale.c gpu.c "${D4R_EXPORT}/d4r.c")
target_include_directories(upscale PRIVATE "${D4R_EXPORT}")
target_link_libraries(upscale PRIVATE Vulkan::Vulkan $<$<BOOL:${UNIX}>:m>)
