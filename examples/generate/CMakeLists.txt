cmake_minimum_required(VERSION 3.25)
project(two_clips LANGUAGES CXX)

find_package(upslope 0.1 REQUIRED)

add_executable(two_clips two_clips.cpp)
target_link_libraries(two_clips PRIVATE upslope::upslope)
