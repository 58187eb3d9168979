find_package(fmt 11 CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)
find_package(utf8proc CONFIG REQUIRED)
find_package(PNG REQUIRED)
find_package(JPEG REQUIRED)
find_package(WebP CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_path(PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_path(SENTENCEPIECE_INCLUDE_DIR sentencepiece_processor.h REQUIRED)
find_library(SENTENCEPIECE_LIBRARY sentencepiece REQUIRED)

# The build id is a digest of all that a plug-in is compiled against.
file(GLOB core_headers CONFIGURE_DEPENDS core/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${core_headers})
set(build_id "${PROJECT_VERSION} ${fmt_VERSION}")
foreach(header IN LISTS core_headers)
  file(SHA256 ${header} digest)
  string(SHA256 build_id "${build_id}${digest}")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/upslope/core/build_id.h CONTENT [[
#pragma once
#define UPSLOPE_VERSION "@PROJECT_VERSION@"
#define UPSLOPE_BUILD_ID "@build_id@"
]])

# Shared, so that the program and its plug-ins have one copy.
file(GLOB core_sources CONFIGURE_DEPENDS core/*.cpp)
add_library(upslope_core SHARED ${core_sources})
target_include_directories(upslope_core PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(upslope_core PUBLIC fmt::fmt Threads::Threads PRIVATE ${CMAKE_DL_LIBS} -fopenmp)
target_compile_options(upslope_core PRIVATE -fno-semantic-interposition -fopenmp)
upslope_compile_by_folder(upslope_core)
install(TARGETS upslope_core LIBRARY DESTINATION lib)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources ${core_sources})
add_library(upslope STATIC ${sources})
upslope_compile_by_folder(upslope)
target_include_directories(upslope SYSTEM PRIVATE ${PCRE2_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR} ${SENTENCEPIECE_INCLUDE_DIR})
target_link_libraries(upslope
  PUBLIC upslope_core nlohmann_json::nlohmann_json
  PRIVATE utf8proc::utf8proc PNG::PNG JPEG::JPEG WebP::webpdemux WebP::libwebpmux
          ${PCRE2_LIBRARY} ${SENTENCEPIECE_LIBRARY})

if(UPSLOPE_TORCH_FILES)
  find_package(miniz CONFIG REQUIRED)
  target_link_libraries(upslope PRIVATE miniz::miniz)
else()
  set_source_files_properties(io/formats/torch_zip.cpp io/formats/zip.cpp PROPERTIES HEADER_FILE_ONLY ON)
  set_source_files_properties(io/formats/tensor_file.cpp PROPERTIES COMPILE_DEFINITIONS UPSLOPE_NO_TORCH_FILES)
endif()
