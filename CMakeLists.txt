cmake_minimum_required(VERSION 3.25)
project(upslope VERSION 0.1.0 LANGUAGES CXX)

option(UPSLOPE_TESTS "Build the tests" ON)
option(UPSLOPE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(UPSLOPE_WERROR "Treat warnings as errors" OFF)

include(cmake/Settings.cmake)
include(cmake/Platforms.cmake)

add_subdirectory(src/upslope)
file(GLOB platforms CONFIGURE_DEPENDS platforms/*/CMakeLists.txt)
foreach(platform IN LISTS platforms)
  cmake_path(GET platform PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
add_subdirectory(apps/upslope)

if(UPSLOPE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
