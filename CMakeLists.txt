cmake_minimum_required(VERSION 3.18)
project(chimera LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
add_compile_options(-Wall -Wextra -Werror)

add_executable(chimera-launcher
  native/launcher/channel.c
  native/launcher/init.c
  native/launcher/keeper.c
  native/launcher/steps.c)
target_compile_definitions(chimera-launcher PRIVATE _GNU_SOURCE)

# A static launcher starts and forks faster. Not every distribution installs a static libc.
include(CheckCSourceCompiles)
set(CMAKE_REQUIRED_LINK_OPTIONS -static)
check_c_source_compiles("int main(void) { return 0; }" HAVE_STATIC_LIBC)
if(HAVE_STATIC_LIBC)
  target_link_options(chimera-launcher PRIVATE -static)
endif()

install(TARGETS chimera-launcher DESTINATION chimera/libexec)
