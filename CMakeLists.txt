cmake_minimum_required(VERSION 3.18)
project(chimera LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
add_compile_options(-Wall -Wextra -Werror)

add_executable(chimera-launcher
  native/launcher/channel.c
  native/launcher/init.c
  native/launcher/keeper.c
  native/launcher/orphans.c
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

# As source, so that building needs no clang. The guard compiles it when it first starts.
install(DIRECTORY native/bpf DESTINATION chimera/libexec)

# The runtime lives inside guest processes: no libc, no vector registers, and any address.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  enable_language(ASM)
  file(GLOB SHARED_SOURCES CONFIGURE_DEPENDS native/runtime/*.[cS] native/runtime/overlay/*.c)
  foreach(interceptor dispatch translate)
    file(GLOB OWN_SOURCES CONFIGURE_DEPENDS native/runtime/${interceptor}/*.[cS])
    add_executable(chimera-${interceptor} ${SHARED_SOURCES} ${OWN_SOURCES})
    target_include_directories(chimera-${interceptor} PRIVATE native/runtime/${interceptor})
    target_compile_definitions(chimera-${interceptor} PRIVATE _GNU_SOURCE)
    target_compile_options(chimera-${interceptor} PRIVATE
      -O2 -ffreestanding -mgeneral-regs-only -fPIE -fvisibility=hidden -fno-strict-aliasing
      -fno-stack-protector -fcf-protection=none -fno-asynchronous-unwind-tables -U_FORTIFY_SOURCE
      -Wno-missing-field-initializers)
    target_link_options(chimera-${interceptor} PRIVATE
      -nostdlib -static-pie -Wl,-z,noseparate-code,-z,norelro)
    install(TARGETS chimera-${interceptor} DESTINATION chimera/libexec)
  endforeach()
endif()
