"""Writes the CMake file that makes a library target of an exported model."""

_TEMPLATE = """\
# Written by Lanewise. {platform}
#     include(path/to/{name}.cmake)
#     target_link_libraries(app PRIVATE lanewise::{name})
if(NOT TARGET lanewise::{name})
    add_library(lanewise::{name} INTERFACE IMPORTED)
    target_include_directories(lanewise::{name} INTERFACE "${{CMAKE_CURRENT_LIST_DIR}}")
    target_link_libraries(lanewise::{name} INTERFACE "${{CMAKE_CURRENT_LIST_DIR}}/{file}")
    target_compile_options(lanewise::{name} INTERFACE {flags})
    target_link_options(lanewise::{name} INTERFACE {flags})
endif()
"""


def cmake(name: str, file: str, platform: str, flags: str) -> str:
    return _TEMPLATE.format(name=name, file=file, platform=platform, flags=flags)
