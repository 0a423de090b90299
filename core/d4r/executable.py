"""The plain value between the compiler and the runtime."""

from d4r_shaders import Kernel

Shader = Kernel
