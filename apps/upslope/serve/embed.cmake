# Writes OUTPUT, a source file that defines embedded_file() for the text files in the list FILES.
set(entries "")
foreach(name IN LISTS FILES)
  file(READ ${name} text)
  string(APPEND entries "  if (name == \"${name}\") return R\"embedded(${text})embedded\";\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"serve/embedded.h\"

#pragma GCC diagnostic ignored \"-Woverlength-strings\"

std::string_view upslope::serve::embedded_file(std::string_view name) {
${entries}  return {};
}
")
