upslope_add_hardware(npu)

# CANN is opened at run time, so this builds anywhere.
upslope_add_platform(npu ORDER 20)
target_link_libraries(upslope_npu PRIVATE ${CMAKE_DL_LIBS})
upslope_compile_by_folder(upslope_npu)
